"""Tensors to JSON text. NaN and the infinities become strings, which every client tried reads correctly."""

from typing import Any

import numpy as np
import orjson

from opserve.codecs.json_reading import check_empty_shape
from opserve.values import Array

_CHUNK = 1 << 16  # elements written in one call, and so between chances for other threads to run
_SPELLINGS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_N = ord("n")  # of null
_NUMPY = orjson.OPT_SERIALIZE_NUMPY


def write_value(value: Any) -> bytes:
    """A tensor nested by its shape, a sequence, a map or an absent value."""
    if isinstance(value, np.ndarray):
        return write_tensor(value)
    if isinstance(value, list):
        return b"[%b]" % b",".join(map(write_value, value))
    text = orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS)
    if isinstance(value, dict) and b"null" in text:
        return orjson.dumps({str(key): _spelt(item) for key, item in value.items()})
    return text


def write_tensor(array: Array) -> bytes:
    size = array.size
    if size > _CHUNK:
        return _write_in_chunks(array)
    kind = array.dtype.kind
    if kind == "O" or not size:
        if not size:
            check_empty_shape("An output", array.shape)
        return orjson.dumps(array.tolist())
    if not array.ndim:
        return write_tensor(array.reshape(1))[1:-1]
    if kind == "V":  # BF16
        array = array.astype(np.float32)
    text = orjson.dumps(np.ascontiguousarray(array), option=_NUMPY)
    return _spell_nulls(text, array) if _N in text else text


def _write_in_chunks(array: Array) -> bytes:
    step = _CHUNK // (array.size // len(array))
    if not step:
        return b"[%b]" % b",".join(map(write_tensor, array))
    return b"[%b]" % b",".join(write_tensor(array[i : i + step])[1:-1] for i in range(0, len(array), step))


def _spell_nulls(text: bytes, array: Array) -> bytes:
    """orjson wrote null for each value that is not finite."""
    words = (orjson.dumps(_spelt(number)) for number in array[~np.isfinite(array)].tolist())
    return text.replace(b"null", b"%b") % tuple(words)


def _spelt(item: Any) -> Any:
    return _SPELLINGS.get(repr(item), item) if isinstance(item, float) else item
