"""Names the types of a model's input and output values, and allocates their arrays, in every process."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Bytes = bytes | memoryview
Shape = tuple[int, ...]
# By name: an array; a list for a sequence; a dict for a map; None for an optional value that is absent.
Values = dict[str, Any]
Allocate = Callable[[int], Array]  # gives that many bytes, for a large tensor

LARGE_BYTES = 256 << 10  # what takes the event loop about a millisecond to convert


def private_bytes(size: int) -> Array:
    return np.empty(size, np.uint8)


def empty_array(shape: Shape, dtype: np.dtype[Any], allocate: Allocate) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or size < LARGE_BYTES:
        return np.empty(shape, dtype)
    return allocate(size).view(dtype).reshape(shape)
