from typing import Any

import numpy.typing as npt

def cut_arrays(body: bytes, keep_until: int, outline_limit: int, /) -> tuple[bytes, list[tuple[int, int]]]:
    """The JSON without its arrays, and their spans. Raises OverflowError past the limit, or ValueError."""

def read_numbers(body: bytes, start: int, stop: int, onnx_type: int, /) -> npt.NDArray[Any]:
    """A JSON number or nested array; FP16 and BF16 come back as FP64. Raises ValueError."""
