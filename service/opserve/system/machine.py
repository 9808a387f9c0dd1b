"""The cores and memory that this process may really use. The runtime's own defaults ignore both limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc/self")
CGROUPS = Path("/sys/fs/cgroup")


def usable_cores(proc: Path = PROC, cgroups: Path = CGROUPS) -> int:
    return math.ceil(cpu_allowance(proc, cgroups))


def cpu_allowance(proc: Path = PROC, cgroups: Path = CGROUPS) -> float:
    """In cores, of which a quota may allow a fraction."""
    quotas: list[float] = [len(os.sched_getaffinity(0))]
    for folder in _cgroup_folders("cpu", proc, cgroups):
        numbers = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(numbers) == 2:
            quotas.append(numbers[0] / numbers[1])
    return min(quotas)


def usable_memory(proc: Path = PROC, cgroups: Path = CGROUPS) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders("memory", proc, cgroups):
        limits += _numbers(folder, "memory.max", "memory.limit_in_bytes")
    return min(limits)


def resident_bytes(pid: int) -> int:
    """0 for a process that has ended."""
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


def _cgroup_folders(controller: str, proc: Path, cgroups: Path) -> Iterator[Path]:
    """This process's group and those above it, in version 1 or 2: the tightest limit holds."""
    for line in (proc / "cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = cgroups / controller if controllers else cgroups
            relative = Path(group.lstrip("/"))
            yield from (root / part for part in (relative, *relative.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """`max` and -1 stand for no limit, and are left out."""
    texts = (file.read_text() for name in names if (file := folder / name).is_file())
    return [int(word) for text in texts for word in text.split() if word.isdigit()]
