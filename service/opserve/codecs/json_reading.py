"""JSON text to tensors.

A body is split into its outline, which is small, and the spans of its arrays, which are read straight into
NumPy once their type is known. No Python object is made for a number.
"""

import codecs
import itertools
import json
import math
from typing import Any

import numpy as np
import orjson

from opserve.codecs._json_tensors import cut_arrays, read_numbers
from opserve.errors import BadRequest, TooLarge
from opserve.values import Array, Shape
from opserve_ops.datatypes import Datatype

Spans = list[tuple[int, int]]

# Parsed JSON and Python strings take tens of times the memory of their text.
MAX_OUTLINE_BYTES = 8 << 20
MAX_STRINGS = 2_000_000
MAX_MEMBERS = 100_000
MAX_EMPTY_LISTS = 100_000
MAX_RANK = 32
_SPAN_KEY = "\0"


def split_json(body: bytes, keep_until: int = 0) -> tuple[bytes, Spans]:
    try:
        return cut_arrays(body, keep_until, MAX_OUTLINE_BYTES)
    except OverflowError:
        raise TooLarge(
            f"The JSON has more than {MAX_OUTLINE_BYTES >> 20} MiB outside its tensors' lists; "
            "send each tensor as one list, or split the request."
        ) from None
    except ValueError as error:
        raise BadRequest(f"The body is not usable JSON: {error}.", code="invalid_json") from None


def parse_outline(outline: bytes) -> Any:
    try:
        return orjson.loads(outline.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        near = error.doc[error.pos : error.pos + 20].partition('{"\\u0000"')[0]
        where = f" near {near!r}" if near else ""
        raise BadRequest(
            f"The body is not valid JSON in UTF-8: {error.msg}{where}.", code="invalid_json"
        ) from None


def parse_object(outline: bytes, example: str) -> dict[str, Any]:
    parsed: Any = parse_outline(outline) if outline.strip() else None
    if not is_object(parsed):
        raise BadRequest(f"The body must be a JSON object such as {example}.", code="invalid_json")
    return dict(parsed)


def is_object(value: Any) -> bool:
    """Whether the sender wrote an object here, and not a list that was cut out."""
    return isinstance(value, dict) and _SPAN_KEY not in value


def _text_of(value: Any, body: bytes, spans: Spans) -> tuple[bytes, int, int]:
    if type(value) is dict:
        index = value.get(_SPAN_KEY)
        if type(index) is int and 0 <= index < len(spans):
            return body, *spans[index]
    text = orjson.dumps(value)
    return text, 0, len(text)


def read_items(name: str, value: Any, body: bytes, spans: Spans) -> tuple[list[Any], bytes, Spans]:
    """The members of a list, each still to be read, with the body and spans that they refer to."""
    if not isinstance(value, list):
        text, start, stop = _text_of(value, body, spans)
        body = text[start:stop]
        outline, spans = split_json(body, keep_until=1)
        value = parse_outline(outline)
    if not isinstance(value, list):
        raise BadRequest(f"Input {name!r} is a sequence, so it must be a list.", code="invalid_tensor")
    check_member_count(name, len(value))
    return value, body, spans


def read_tensor(name: str, datatype: Datatype, value: Any, body: bytes, spans: Spans) -> Array:
    """The tensor at `value`, a part of the outline, shaped as it is nested."""
    text, start, stop = _text_of(value, body, spans)
    try:
        if datatype.name == "BYTES":
            return _read_strings(name, text[start:stop])
        array = read_numbers(text, start, stop, datatype.onnx)
        return _narrow(array, datatype) if datatype.name in ("FP16", "BF16") else array
    except ValueError as error:
        fault = "must be a value or nested lists, but an object arrived" if is_object(value) else error
        raise BadRequest(f"Input {name!r} ({datatype.name}) {fault}.", code="invalid_tensor") from None


def names_as_written(outline: bytes, key: str) -> list[str]:
    """The names in the object at `key`, with the repeats that parsing into a dict loses."""
    members = json.loads(outline, object_pairs_hook=tuple)
    return [name for outer, inner in members if outer == key and type(inner) is tuple for name, _ in inner]


def check_empty_shape(what: str, shape: Shape) -> None:
    """An empty tensor counts as no bytes against any other limit, though each of its rows costs time."""
    if math.prod(shape[: shape.index(0)]) > MAX_EMPTY_LISTS:
        raise TooLarge(
            f"{what} of shape {list(shape)} is more than {MAX_EMPTY_LISTS:,} empty lists; split the request."
        )


def check_member_count(name: str, count: int) -> None:
    if count > MAX_MEMBERS:
        raise TooLarge(
            f"Input {name!r} is a sequence of more than {MAX_MEMBERS:,} members; split the request."
        )


def check_string_count(name: str, count: int) -> None:
    if count > MAX_STRINGS:
        raise TooLarge(f"Input {name!r} has more than {MAX_STRINGS:,} strings; split the request.")


def _narrow(wide: Array, datatype: Datatype) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = wide.astype(datatype.numpy)
    overflowed = np.isinf(narrow) & np.isfinite(wide)
    if overflowed.any():
        raise ValueError(f"holds {wide[overflowed][0]:g}, which is out of range")
    return narrow


def _read_strings(name: str, text: bytes) -> Array:
    check_string_count(name, max((text.count(b'"') - text.count(b'\\"')) // 2, text.count(b"[")))
    try:
        parsed = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"is not valid JSON in UTF-8: {error.msg}") from None
    shape: list[int] = []
    level = [parsed]
    while level and type(level[0]) is list and len(shape) < MAX_RANK:
        shape.append(len(level[0]))
        if any(type(item) is not list or len(item) != shape[-1] for item in level):
            raise ValueError("is ragged: its lists differ in length or depth")
        level = list(itertools.chain.from_iterable(level))
    for item in level:
        if type(item) is not str:
            raise ValueError(
                f"holds {orjson.dumps(item)[:32].decode(errors='replace')}, which is not a string"
            )
    return np.array(level, dtype=object).reshape(shape)
