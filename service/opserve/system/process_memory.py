"""Reads how much memory a process holds, for the server's total. A process that has ended holds none."""

import re
from pathlib import Path
from typing import NamedTuple

_STATUS = re.compile(rb"\n(VmHWM|VmRSS|RssAnon|RssShmem):\s*(\d+)")
_SHARED = re.compile(rb"\nShared_(?:Clean|Dirty):\s*(\d+)")


class Usage(NamedTuple):
    """In bytes. All but `buffers` include the pages that it shares with the process that forked it."""

    resident: int  # without the buffers
    anonymous: int
    buffers: int  # shared memory, which the server and a worker both map
    peak: int


def usage_of(pid: int) -> Usage:
    """The kernel keeps these counts, so reading them takes microseconds."""
    sizes = {name: int(kib) << 10 for name, kib in _STATUS.findall(_read(pid, "status"))}
    buffers = sizes.get(b"RssShmem", 0)
    return Usage(sizes.get(b"VmRSS", 0) - buffers, sizes.get(b"RssAnon", 0), buffers, sizes.get(b"VmHWM", 0))


def shared_bytes(pid: int) -> int:
    """What other processes hold too. The kernel visits every page for it, so ask on another thread."""
    return sum(int(kib) << 10 for kib in _SHARED.findall(_read(pid, "smaps_rollup")))


def _read(pid: int, name: str) -> bytes:
    try:
        with Path(f"/proc/{pid}/{name}").open("rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""
