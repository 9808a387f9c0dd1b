"""Calls the C library for what `os` may lack, in the server and its workers.

`os` has only the functions of the machine that Python was built on. conda-forge and uv build on old ones.
"""

import ctypes
import os

_MFD_CLOEXEC = 1
_MOST_CPUS = 8192  # that Linux can be built for

_libc = ctypes.CDLL(None, use_errno=True)


def memory_file(name: str) -> int:
    """The descriptor of an empty file that lives in memory, as from os.memfd_create."""
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def allowed_cpus() -> int:
    """How many CPUs this process may run on."""
    mask = ctypes.create_string_buffer(_MOST_CPUS // 8)
    _checked(_libc.sched_getaffinity(0, ctypes.c_size_t(len(mask)), mask))
    return int.from_bytes(mask.raw).bit_count()


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
