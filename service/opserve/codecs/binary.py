"""The protocol's binary tensors: little-endian and row-major, each string after its 4-byte length."""

import math
import struct

import numpy as np

from opserve.codecs.json_reading import check_string_count
from opserve.errors import BadRequest
from opserve.values import Array, Shape
from opserve_ops.datatypes import Datatype

_LENGTH = struct.Struct("<I")


def read_binary(name: str, datatype: Datatype, shape: Shape, data: memoryview) -> Array:
    count = math.prod(shape)
    if datatype.name == "BYTES":
        check_string_count(name, count)
        return np.array(_read_strings(name, count, data), dtype=object).reshape(shape)
    if len(data) != (needed := count * datatype.numpy.itemsize):
        raise BadRequest(
            f"Input {name!r} of shape {list(shape)} and type {datatype.name} takes {needed} bytes, "
            f"but {len(data)} arrived.",
            code="invalid_tensor",
        )
    if datatype.name == "BOOL":
        return np.frombuffer(data, np.uint8).astype(np.bool_).reshape(shape)
    return np.frombuffer(data, datatype.numpy).reshape(shape)


def write_binary(array: Array) -> bytes:
    if not array.dtype.hasobject:
        return array.tobytes()
    encoded = (item if isinstance(item, bytes) else item.encode() for item in array.flat)
    return b"".join(_LENGTH.pack(len(item)) + item for item in encoded)


def _read_strings(name: str, count: int, data: memoryview) -> list[str]:
    strings: list[str] = []
    at = 0
    while len(strings) < count and at + _LENGTH.size <= len(data):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        try:
            strings.append(str(data[start:at], "utf-8"))
        except UnicodeDecodeError:
            raise BadRequest(
                f"Element {len(strings)} of input {name!r} is not UTF-8; ONNX strings are text, "
                "so send other bytes as base64.",
                code="invalid_tensor",
            ) from None
    if len(strings) != count or at != len(data):
        raise BadRequest(
            f"The {len(data)} bytes of input {name!r} are not the {count} strings of its shape, "
            "each after its 4-byte length.",
            code="invalid_tensor",
        )
    return strings
