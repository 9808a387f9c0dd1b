"""Carries batches and their outputs between the server and one instance of a worker.

Tensors go through shared memory, and a socket says when they are there. Each side writes in its own half.
"""

import mmap
import pickle
import socket
import struct
from typing import TypeVar

import numpy as np

from opserve.codecs._compiled import copy_rows
from opserve.codecs.values import Array, Values
from opserve.errors import TooLarge
from opserve.ipc.arena import ALIGNMENT, Arena
from opserve.ipc.messages import RunBatch, RunResult
from opserve.ipc.pages import Pages
from opserve_ops.datatypes import BY_NUMPY, DATATYPES

_Header = TypeVar("_Header", RunBatch, RunResult)
_SPAN = struct.Struct("<QQ")
_COPIED_BYTES = 32 << 10  # less is quicker to copy than to look for in the arena


class _Rows:
    def __init__(self, arrays: list[Array]) -> None:
        first, rows = arrays[0], sum(map(len, arrays))
        self.arrays, self.dtype = arrays, first.dtype
        self.shape = (rows, *first.shape[1:])
        self.nbytes = first.nbytes // len(first) * rows


def join_on_sending(arrays: list[Array]) -> _Rows | Array:
    """As np.concatenate, but `send` joins numbers straight into shared memory, which saves a copy."""
    return np.concatenate(arrays) if arrays[0].dtype.hasobject else _Rows(arrays)


class Mailbox:
    def __init__(self, connection: socket.socket, memory: int, arena: Arena | mmap.mmap) -> None:
        """The server's end gets the worker's Arena, and the worker's end a mapping of the same memory."""
        self.socket = connection
        self._memory = mmap.mmap(memory, 0)
        self.capacity = len(self._memory) // 2  # of each half
        self.pages = Pages(self._memory, 2)  # to be trimmed only between runs
        self._arena = arena if isinstance(arena, Arena) else None
        self._mapped_arena = None if isinstance(arena, Arena) else arena
        self._start = 0 if self._arena else self.capacity

    def send(self, header: RunBatch | RunResult, values: Values) -> None:
        """An array that lies in the arena stays there, so it must live until the answer has come."""
        memory, at = self._memory, self._start
        placed, others, copies = [], {}, []
        for name, value in values.items():
            kind = type(value)
            if (kind is not np.ndarray and kind is not _Rows) or value.dtype.hasobject:
                others[name] = value
                continue
            size, datatype = value.nbytes, BY_NUMPY[value.dtype].name
            may_stay = size > _COPIED_BYTES and kind is np.ndarray
            if may_stay and self._arena and (offset := self._arena.offset_of(value)) is not None:
                placed.append((name, datatype, value.shape, True, offset))
                continue
            copies.append((value.arrays if kind is _Rows else [value], at))
            placed.append((name, datatype, value.shape, False, at))
            at += size + -size % ALIGNMENT
        pickled = pickle.dumps((tuple(header), placed, others))  # a class would cost microseconds
        self._check_room(end := at + len(pickled))  # first, since nobody would trim the pages of a refusal
        for arrays, start in copies:
            copy_rows(arrays, memory, start)
        memory[at:end] = pickled
        self.socket.send(_SPAN.pack(at, end))

    def receive(self, kind: type[_Header]) -> tuple[_Header, Values]:
        """The arrays are views, valid until this side sends again. Raises EOFError when the other is gone."""
        try:
            start, end = _SPAN.unpack(self.socket.recv(_SPAN.size))
        except (struct.error, ConnectionError):
            raise EOFError from None
        if (used := (end - 1) % self.capacity + 1) > self.pages.used:
            self.pages.used = used
        header, placed, values = pickle.loads(self._memory[start:end])
        for name, datatype, shape, in_arena, at in placed:
            memory = self._mapped_arena if in_arena else self._memory
            values[name] = np.ndarray(shape, DATATYPES[datatype].numpy, memory, at)
        return tuple.__new__(kind, header), values

    def _check_room(self, end: int) -> None:
        if (used := end - self._start) > self.capacity:
            side = "outputs" if self._start else "inputs"
            raise TooLarge(
                f"The {side} of one run may take {self.capacity >> 20} MiB; "
                "split the request or raise --max-body-mb."
            )
        if used > self.pages.used:
            self.pages.used = used
