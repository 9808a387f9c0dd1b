"""Tells the server and its workers how many cores and how much memory they may really use.

ONNX Runtime's own defaults ignore a container's limits on both.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from opserve.system.libc import allowed_cpus

PROC = Path("/proc/self")
CGROUPS = Path("/sys/fs/cgroup")


def usable_cores(proc: Path = PROC, cgroups: Path = CGROUPS) -> int:
    return math.ceil(cpu_allowance(proc, cgroups))


def cpu_allowance(proc: Path = PROC, cgroups: Path = CGROUPS) -> float:
    """The number of cores that this process may use. Under a quota it may be a fraction."""
    quotas: list[float] = [allowed_cpus()]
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
    """The resident memory of a process, or 0 if it has ended."""
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


def _cgroup_folders(controller: str, proc: Path, cgroups: Path) -> Iterator[Path]:
    """The folders of this process's cgroup (v1 or v2) and of those above it, which all limit it."""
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
