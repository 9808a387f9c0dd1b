"""Copies a run's outputs into the server, because the instance's next run will overwrite them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from opserve.codecs.values import Allocate, Array, Values, empty_array
from opserve.inference.batches import Batch

_COPIED_ON_THE_LOOP = 2 << 20
_COPIERS = ThreadPoolExecutor(thread_name_prefix="copy")  # the loop's own threads may all wait for the store


def keep_small(outputs: Values) -> Values:
    return {name: value.copy() if type(value) is np.ndarray else value for name, value in outputs.items()}


def keep_large(batch: Batch, outputs: Values, allocate: Allocate, then: Callable[[Values], None]) -> None:
    """Into memory that is reused, and for a part of a request straight to its place in the whole."""
    part, kept, copies = batch.requests[0], dict(outputs), []
    split = part.whole and part.whole.split
    for name, value in outputs.items():
        if type(value) is np.ndarray and not value.dtype.hasobject:
            place = split.place_for(part, name, value) if split else None
            kept[name] = empty_array(value.shape, value.dtype, allocate) if place is None else place
            copies.append((kept[name], value))
    if batch.run.output_bytes <= _COPIED_ON_THE_LOOP:
        then(_copy(copies, kept))
    else:
        copying = asyncio.get_running_loop().run_in_executor(_COPIERS, _copy, copies, kept)
        copying.add_done_callback(lambda copied: then(copied.result()))


def _copy(pairs: list[tuple[Array, Array]], kept: Values) -> Values:
    for place, value in pairs:
        place[...] = value
    return kept
