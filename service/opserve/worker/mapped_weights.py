"""Moves the weights that the runtime has mapped from files into the worker's own memory.

The runtime maps external data, so a file that is later overwritten changes the answers, and one that is cut
short gives zeros or SIGBUS. A private mapping is no protection, even where it has been written to.
"""

import ctypes
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

_MAP_FIXED = 0x10
_PIECE_BYTES = 2 << 20  # the most that exists twice at any moment

_mmap = ctypes.CDLL(None).mmap
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_mmap.restype = ctypes.c_void_p


def detach_weights(files: Iterable[Path]) -> None:
    """Puts ordinary memory with the same bytes in place of each mapping of these files. No run may be active.

    Only what the session still maps is copied, and not the weights that it has repacked or folded. Giving it
    a private copy of the files instead would keep all of those twice where TMPDIR is in memory.
    """
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE | _MAP_FIXED
    for start, end in _mappings(files):
        for address in range(start, end, _PIECE_BYTES):
            piece = ctypes.string_at(address, min(_PIECE_BYTES, end - address))
            if _mmap(address, len(piece), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != address:
                raise MemoryError
            ctypes.memmove(address, piece, len(piece))


def _mappings(files: Iterable[Path]) -> Iterator[tuple[int, int]]:
    names = {os.fsencode(file.resolve()).replace(b"\n", rb"\012") for file in files}  # as the kernel writes
    for line in Path("/proc/self/maps").read_bytes().split(b"\n"):
        fields = line.split(maxsplit=5)
        if len(fields) == 6 and (fields[5] in names or fields[5].removesuffix(b" (deleted)") in names):
            start, end = fields[0].split(b"-")
            yield int(start, 16), int(end, 16)
