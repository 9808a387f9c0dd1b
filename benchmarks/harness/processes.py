"""What a process uses, together with everything that it has started."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

MB = 1e6


def family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def total(pid: int, read: Callable[[psutil.Process], float]) -> float:
    result = 0.0
    for process in family(pid):
        with suppress(psutil.NoSuchProcess):
            result += read(process)
    return result


def pss_mb(pid: int) -> float:
    return total(pid, lambda process: process.memory_full_info().pss) / MB


def busy_cores(pid: int, seconds: float) -> float:
    def used() -> float:
        return total(pid, lambda process: process.cpu_times().user + process.cpu_times().system)

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def settle(pid: int) -> None:
    """Waits, for 10 s at most, until a server has worked off what the last sample left in its queue."""
    for _ in range(100):
        if busy_cores(pid, 0.1) < 0.05:
            return


@contextmanager
def suspended(pid: int) -> Iterator[None]:
    processes = family(pid)
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in processes:
            process.resume()


def peak_growth_mb(processes: list[psutil.Process], action: Callable[[], object]) -> float:
    """How far the processes' resident memory rises during `action`. The kernel keeps each one's peak."""

    def peaks() -> float:
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
        return sum(int(kib) for status in statuses for kib in re.findall(r"VmHWM:\s*(\d+)", status)) * 1024

    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # lowers the peak to the present size
    before = peaks()
    action()
    return (peaks() - before) / MB
