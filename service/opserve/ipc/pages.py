"""Creates the memory that the server shares with a worker, and gives back the pages that are not in use.

It is a sparse memfd, which does not count against a container's /dev/shm. Written pages stay for the
next run, since faulting them in again costs more than copying a tensor does.
"""

import mmap
import os
import resource

from opserve.system.libc import memory_file

_KEPT_BYTES = 4 << 20
_STEP_BYTES = 2 << 20  # given back at once, in well under a millisecond


def create_memory(name: str, size: int, parts: int = 1) -> int:
    """A descriptor for that many equal parts of `size` bytes, or of fewer if a limit on files demands it."""
    file_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if file_limit != resource.RLIM_INFINITY:
        size = min(size, file_limit // parts)
    memory = memory_file(name)
    os.ftruncate(memory, parts * (size - size % mmap.PAGESIZE))
    return memory


class Pages:
    """Knows how far each part has been used, and gives back what two periods in a row did not need."""

    def __init__(self, memory: mmap.mmap, parts: int = 1) -> None:
        self.used = 0  # in this period; the owner raises it
        self._used_before = 0
        self._resident = 0
        self._memory = memory
        self._starts = range(0, len(memory), len(memory) // parts)

    def start_period(self) -> None:
        self._resident = max(self._resident, self.used)
        self._used_before, self.used = self.used, 0

    def trim(self) -> bool:
        """Gives back a few pages, and tells whether there were any. Nothing beyond `used` may be in use."""
        if self._resident <= _KEPT_BYTES:
            return False
        start = max(self.used, self._used_before, _KEPT_BYTES, self._resident - _STEP_BYTES)
        start += -start % mmap.PAGESIZE
        if (length := self._resident - start) <= 0:
            return False
        for part in self._starts:
            self._memory.madvise(mmap.MADV_REMOVE, part + start, length + -length % mmap.PAGESIZE)
        self._resident = start
        return True
