"""What flows into and out of a model."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Shape = tuple[int, ...]
# By name: an array; a list for a sequence; a dict for a map; None for an optional value that is absent.
Values = dict[str, Any]

_OBJECT_OVERHEAD = 56  # what Python spends on a string or a number, besides its content


def size_in_bytes(values: Iterable[Any]) -> int:
    """Roughly the memory that these values hold."""
    total = 0
    for value in values:
        if type(value) is np.ndarray:
            total += value.nbytes
            if value.dtype.hasobject:
                total += sum(map(len, value.flat)) + _OBJECT_OVERHEAD * value.size
        elif isinstance(value, list | dict):
            total += size_in_bytes(value)
        else:
            total += _OBJECT_OVERHEAD
    return total
