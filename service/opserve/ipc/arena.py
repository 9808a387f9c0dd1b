"""Allocates shared memory in the server for large bodies, which then reach a worker without a copy."""

import mmap
import threading
import weakref
from collections import deque

import numpy as np

from opserve.codecs.values import Array, private_bytes
from opserve.ipc.pages import Pages

ALIGNMENT = 64


class Arena:
    """The server's end. Any thread may allocate, and a block is free once nothing refers to it."""

    def __init__(self, memory: int) -> None:
        self._memory = mmap.mmap(memory, 0)
        self._address = np.frombuffer(self._memory, np.uint8).ctypes.data
        self._pages = Pages(self._memory)
        self._blocks: list[tuple[int, int]] = []  # the start and end of each, in order
        self._dropped: deque[tuple[int, int]] = deque()  # a finalizer may run while the lock is held
        self._lock = threading.Lock()

    def allocate(self, size: int) -> Array:
        """Bytes with any content. They are private memory if the arena is full."""
        with self._lock:
            self._collect()
            start = index = 0
            while index < len(self._blocks) and self._blocks[index][0] - start < size:
                start, index = self._blocks[index][1], index + 1
            end = start + size + -size % ALIGNMENT
            if not size or end > len(self._memory):
                return private_bytes(size)
            self._blocks.insert(index, (start, end))
            self._pages.used = max(self._pages.used, end)
        block: Array = np.ndarray(size, np.uint8, self._memory, start)
        weakref.finalize(block, self._dropped.append, (start, end))
        return block

    def offset_of(self, array: Array) -> int | None:
        """Where the worker can read this array as it lies, if it can."""
        offset = array.ctypes.data - self._address
        is_usable = array.flags.c_contiguous and array.flags.aligned
        return offset if is_usable and 0 <= offset < len(self._memory) else None

    def start_period(self) -> None:
        with self._lock:
            self._collect()
            self._pages.start_period()
            self._pages.used = self._blocks[-1][1] if self._blocks else 0

    def trim(self) -> bool:
        with self._lock:
            return self._pages.trim()

    def _collect(self) -> None:
        while self._dropped:
            self._blocks.remove(self._dropped.popleft())
