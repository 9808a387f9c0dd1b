"""How batches and their outputs cross between the server and one lane of a worker.

Tensors go through shared memory, and a socket says when they are there. The memory is a sparse memfd, so it
costs only what is used and does not count against a container's /dev/shm. Each side writes in its own half.
"""

import math
import mmap
import os
import pickle
import resource
import socket
import struct
from typing import Any, Self

import numpy as np

from opserve.errors import TooLarge
from opserve.values import Array, Values
from opserve_ops.datatypes import BY_NUMPY, DATATYPES

_RING = struct.Struct("<QQ")
_ALIGNMENT = 64
_KEPT_BYTES = 8 << 20  # of each half, between runs


class _Rows:
    def __init__(self, arrays: list[Array]) -> None:
        self.arrays, self.dtype = arrays, arrays[0].dtype
        self.shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize


def join_on_sending(arrays: list[Array]) -> _Rows | Array:
    """As np.concatenate, but `send` joins numbers straight into shared memory, which saves a copy."""
    return np.concatenate(arrays) if arrays[0].dtype.hasobject else _Rows(arrays)


class Mailbox:
    def __init__(self, bell: socket.socket, memory: int, *, in_worker: bool) -> None:
        self.bell = bell
        self._memory = mmap.mmap(memory, 0)
        self.capacity = len(self._memory) // 2  # of each half
        self._start = self.capacity if in_worker else 0
        self._most_used = 0

    @classmethod
    def create(cls, capacity: int) -> tuple[Self, list[int]]:
        """The server's end, and the two descriptors that make the worker's."""
        file_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]  # it holds for a memfd too
        if file_limit != resource.RLIM_INFINITY:
            capacity = min(capacity, file_limit // 2)
        ours, theirs = socket.socketpair()
        memory = os.memfd_create("opserve-lane")
        os.ftruncate(memory, 2 * (capacity - capacity % mmap.PAGESIZE))
        return cls(ours, memory, in_worker=False), [theirs.detach(), memory]

    def send(self, note: Any, values: Values) -> None:
        memory, at = self._memory, self._start
        placed, others = [], {}
        for name, value in values.items():
            if type(value) in (np.ndarray, _Rows) and not value.dtype.hasobject:
                self._check_room(at + value.nbytes)
                room = np.ndarray(value.shape, value.dtype, memory, at)
                if type(value) is _Rows:
                    np.concatenate(value.arrays, out=room)
                else:
                    room[...] = value
                placed.append((name, BY_NUMPY[value.dtype].name, value.shape, at))
                at += value.nbytes + -value.nbytes % _ALIGNMENT
            else:
                others[name] = value
        letter = pickle.dumps((note, placed, others))
        self._check_room(end := at + len(letter))
        memory[at:end] = letter
        self.bell.send(_RING.pack(at, end))

    def receive(self) -> tuple[Any, Values]:
        """The arrays are views, valid until this side sends again. Raises EOFError when the other is gone."""
        try:
            start, end = _RING.unpack(self.bell.recv(_RING.size))
        except (struct.error, ConnectionError):
            raise EOFError from None
        self._most_used = max(self._most_used, (end - 1) % self.capacity)
        note, placed, values = pickle.loads(self._memory[start:end])
        for name, datatype, shape, at in placed:
            values[name] = np.ndarray(shape, DATATYPES[datatype].numpy, self._memory, at)
        return note, values

    def trim(self) -> None:
        """Gives back the memory of an unusually large run. Only between runs."""
        if self._most_used > _KEPT_BYTES:
            self._most_used = 0
            for start in (0, self.capacity):
                self._memory.madvise(mmap.MADV_REMOVE, start + _KEPT_BYTES, self.capacity - _KEPT_BYTES)

    def _check_room(self, end: int) -> None:
        if end - self._start > self.capacity:
            side = "outputs" if self._start else "inputs"
            raise TooLarge(
                f"The {side} of one run may take {self.capacity >> 20} MiB; "
                "split the request or raise --max-body-mb."
            )
        self._most_used = max(self._most_used, end - self._start)
