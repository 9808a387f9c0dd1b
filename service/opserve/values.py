"""What flows into and out of a model."""

from typing import Any

import numpy.typing as npt

Array = npt.NDArray[Any]
Shape = tuple[int, ...]
# By name: an array; a list for a sequence; a dict for a map; None for an optional value that is absent.
Values = dict[str, Any]

_STRING_OVERHEAD = 56  # what Python spends on a str besides its characters


def size_in_bytes(value: Any) -> int:
    """Roughly the memory that one value holds."""
    if isinstance(value, list | dict):
        return sum(map(size_in_bytes, value)) + _STRING_OVERHEAD * len(value)
    if not hasattr(value, "dtype"):
        return _STRING_OVERHEAD
    if value.dtype.hasobject:
        return int(sum(map(len, value.flat)) + _STRING_OVERHEAD * value.size)
    return int(value.nbytes)
