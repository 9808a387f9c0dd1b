"""Keeps an input valid when a Python op holds on to it after the call.

A large input is a view of a buffer that the runtime reuses. NumPy makes that view the base of every
slice of it, so its reference count tells whether anything is still looking. If so, every such array is
pointed at a copy, and the node gets copies from then on.
"""

import gc
import logging
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opserve_ops import _bridge

_PATIENCE_SECONDS = 2.0

_log = logging.getLogger(__name__)


def detach(box: list[NDArray[Any]]) -> None:
    """`box` holds the caller's only reference to the input."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not _try_to_detach(box):
        if time.monotonic() > deadline:
            _log.critical(
                "A Python op left its input with native code or a running thread, which would go on to read "
                "other requests' data, so this process is ending. Give it x.copy() instead."
            )
            os.abort()
        time.sleep(0.01)  # a pool's thread may be about to let go
        gc.collect()


def _try_to_detach(box: list[NDArray[Any]]) -> bool:
    """Does nothing unless every reference to the input, and to its views, is one that can be seen."""
    found: dict[int, tuple[NDArray[Any], int]] = {}
    for array in _references_to(box[0]):
        if array is None:
            return False
        found[id(array)] = (array, found.get(id(array), (array, 0))[1] + 1)
    del array
    # Beyond those counted, `found` holds each array and so does the argument of getrefcount.
    if any(sys.getrefcount(entry[0]) > entry[1] + 2 for entry in found.values()):
        return False
    address, copy = _bridge.address(box[0]), box[0].copy()
    for view, _ in found.values():
        _bridge.move_view(view, address, copy)
    _bridge.set_base(box[0], copy)
    return True


def _references_to(original: NDArray[Any]) -> Iterator[NDArray[Any] | None]:
    """The input or a view of it, once for each reference; None for a memoryview, which cannot move."""
    holders: list[Any] = gc.get_objects()
    seen = set(map(id, holders))
    while holders:
        holder = holders.pop()
        for held in _contents(holder):
            if issubclass(type(held), np.ndarray) and _is_view(held, original):
                yield None if type(holder).__name__ == "managedbuffer" else held
            # The collector does not track arrays, or containers that hold nothing it tracks.
            if issubclass(type(held), np.ndarray | tuple | dict) and id(held) not in seen:
                seen.add(id(held))
                holders.append(held)


def _contents(holder: Any) -> list[Any]:
    contents = gc.get_referents(holder)
    if issubclass(type(holder), np.ndarray):
        contents.append(holder.base)
        if holder.dtype == object and holder.flags.owndata:
            contents.extend(holder.flat)
    return contents


def _is_view(array: Any, original: NDArray[Any]) -> bool:
    while array is not None and array is not original:
        array = getattr(array, "base", None)
    return array is original
