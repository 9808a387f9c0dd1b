"""Writes a caller's Python values as JSON, in the user's process or a worker."""

import json
from typing import Any

import numpy as np

from opserve.errors import BadRequest


def to_json(value: Any, what: str) -> bytes:
    """Arrays become lists, and NaN and the infinities bare words, which the server reads."""
    try:
        return json.dumps(value, default=_plain).encode()
    except (TypeError, ValueError) as error:
        raise BadRequest(f"{what} cannot be sent ({error}); give arrays, lists, numbers or text.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if not hasattr(value, "__array__"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return np.asarray(value).tolist()
