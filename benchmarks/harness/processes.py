"""What a process uses, together with everything that it has started."""

import mmap
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

MB = 1e6
QUIET_CORES = 0.2
PRESENT_AND_NOT_PRIVATE = np.uint64(1 << 63 | 1 << 61)  # bits of an entry in /proc/PID/pagemap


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


def file_pages(pid: int) -> set[tuple[str, str, int]]:
    """The device, inode and position of each page of a file, or of shared memory, that a process holds."""
    pages: set[tuple[str, str, int]] = set()
    with Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            addresses, _, offset, device, inode = line.split()[:5]
            if inode != "0":
                start, end, first = (
                    int(text, 16) // mmap.PAGESIZE for text in (*addresses.split("-"), offset)
                )
                entries = np.frombuffer(os.pread(pagemap.fileno(), 8 * (end - start), 8 * start), np.uint64)
                held = np.flatnonzero(entries & PRESENT_AND_NOT_PRIVATE == PRESENT_AND_NOT_PRIVATE)
                pages.update((device, inode, first + position) for position in held.tolist())
    return pages


def unshared_mb(pid: int) -> float:
    """What the PSS would be if no other process had the same libraries loaded, as the benchmark has."""

    def anonymous(process: psutil.Process) -> float:
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        return 1024 * int(re.findall(r"Pss_Anon:\s*(\d+)", rollup)[0])

    pages = set().union(*(file_pages(process.pid) for process in family(pid)))
    return (total(pid, anonymous) + len(pages) * mmap.PAGESIZE) / MB


def busy_cores(pid: int, seconds: float) -> float:
    def used() -> float:
        return total(pid, lambda process: process.cpu_times().user + process.cpu_times().system)

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


class Neighbours:
    """Watches, from its creation, the CPU that goes to anything but this benchmark and what it starts."""

    def __init__(self) -> None:
        self._began, self._before = time.monotonic(), self._used()

    @staticmethod
    def _used() -> float:
        times = psutil.cpu_times()
        ours = total(os.getpid(), lambda process: sum(process.cpu_times()[:4]))  # with its ended children
        return times.user + times.nice + times.system + times.steal - ours

    def cores(self) -> float:
        return max(0, self._used() - self._before) / (time.monotonic() - self._began)

    def remark(self) -> str:
        """For the end of a line of results; empty if the machine was quiet."""
        return (
            f" (DISTURBED: other work took {cores:.1f} cores)"
            if (cores := self.cores()) > QUIET_CORES
            else ""
        )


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
