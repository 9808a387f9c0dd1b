"""Converts tensors between ONNX's protos and what people write: scalars, nested arrays and base64.

Runs in a worker or the user's process.
"""

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from opserve.graph.problems import GraphError, count, show
from opserve.graph.value_types import DATATYPE_NAMES, read_datatype, read_shape

MAX_LISTED_VALUES = 256  # an export gives larger tensors in base64
MAX_RANK = 64  # NumPy's
_TOO_MANY_DIMENSIONS = f"NumPy holds no tensor of more than {MAX_RANK} dimensions: merge some of them."
NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}

INTEGER_TYPES = frozenset(code for code, name in DATATYPE_NAMES.items() if "INT" in name)
FLOAT_TYPES = frozenset(code for code, name in DATATYPE_NAMES.items() if name.startswith(("F", "BF")))
_PACKED_BITS = {
    code: bits
    for code, name in DATATYPE_NAMES.items()
    for bits in (2, 4, 6)
    if name in (f"INT{bits}", f"UINT{bits}") or name.startswith(f"FLOAT{bits}E")
}


class Literal:
    """A scalar or nested array that has no datatype yet. `natural` is its type where nothing decides."""

    def __init__(self, data: Any) -> None:
        self.array = _rectangular(data)
        if self.array.dtype == object:
            self._kinds = {_kind(found) for found in set(map(type, self.array.ravel()))}
        else:
            self._kinds = {_kind(self.array.dtype.type)}
        if list in self._kinds and self.array.ndim == MAX_RANK:  # NumPy leaves deeper lists as elements
            raise GraphError("bad_constant", _TOO_MANY_DIMENSIONS)
        if not self._kinds <= {bool, int, float, str, type(None)}:
            raise GraphError("bad_constant", f"{show(data)} is not a tensor: give rows of equal length.")
        natural = {bool: TensorProto.BOOL, int: TensorProto.INT64, str: TensorProto.STRING}
        only = next(iter(self._kinds)) if len(self._kinds) == 1 else float
        self.natural: int = natural.get(only, TensorProto.FLOAT)

    @property
    def has_words(self) -> bool:
        return bool(self._kinds & {str, type(None)})

    def to_tensor(self, datatype: int) -> TensorProto:
        return numpy_helper.from_array(self.to_array(datatype))

    def to_array(self, datatype: int) -> NDArray[Any]:
        dtype = helper.tensor_dtype_to_np_dtype(datatype)
        if datatype == TensorProto.STRING:
            self._require(datatype, {str})
            return self.array.astype(object)
        if datatype == TensorProto.BOOL:
            self._require(datatype, {bool, int})
            return self._integers(datatype, 0, 1).astype(dtype)
        if datatype in INTEGER_TYPES:
            self._require(datatype, {int, float})
            limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
            wide = np.int64 if limits.min else np.uint64
            return self._integers(datatype, int(limits.min), int(limits.max)).astype(wide).astype(dtype)
        return self._floats(datatype, dtype)

    def _require(self, datatype: int, kinds: set[type], words: Sequence[str | None] = ()) -> None:
        if self._kinds <= kinds:
            return
        for value in self.array.ravel():
            if _kind(type(value)) not in kinds and value not in words:
                raise _misfit(value, datatype)

    def _integers(self, datatype: int, lowest: int, highest: int) -> NDArray[Any]:
        # Python compares integers with floats exactly, which NumPy does not.
        for value in self.array.ravel().tolist():
            if not lowest <= value <= highest or value != int(value):
                raise _misfit(value, datatype)
        return self.array

    def _floats(self, datatype: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        self._require(datatype, {int, float}, [*NOT_FINITE.values(), None])
        try:
            doubles = self.array.astype(np.float64)
        except OverflowError:
            raise _misfit(next(v for v in self.array.ravel() if _is_huge(v)), datatype) from None
        with np.errstate(all="ignore"):
            narrowed = doubles.astype(dtype)
            overflowed = np.isfinite(doubles) & ~np.isfinite(narrowed)
        if overflowed.any():
            raise _misfit(self.array[overflowed].tolist()[0], datatype)
        return narrowed


def _is_huge(value: Any) -> bool:
    return isinstance(value, int) and value.bit_length() >= 1024


def _rectangular(data: Any) -> NDArray[Any]:
    if isinstance(data, np.ndarray):
        return data
    try:
        return np.array(data, dtype=object)
    except ValueError:
        raise GraphError(
            "bad_constant", f"{show(data)} is not a tensor: give rows of equal length."
        ) from None


def _kind(found: type) -> type:
    for kind, family in ((bool, np.bool_), (int, np.integer), (float, np.floating), (str, np.str_)):
        if issubclass(found, kind | family):
            return kind
    return float if found is ml_dtypes.bfloat16 else found


def _misfit(value: Any, datatype: int) -> GraphError:
    name = DATATYPE_NAMES[datatype]
    return GraphError(
        "value_does_not_fit", f"{show(value)} does not fit {name}: change the value or the type."
    )


def read_constant(written: Any) -> TensorProto | Literal:
    """A constant of a spec: bare, or an object with a datatype. Models being imported give protos."""
    if isinstance(written, TensorProto):
        return written
    if not isinstance(written, Mapping):
        return _bare(written)
    if ("data" in written) == ("base64" in written):
        raise GraphError("bad_constant", "A constant needs either 'data' or 'base64': give one of them.")
    shape = _fixed_shape(written["shape"]) if written.get("shape") is not None else None
    if "datatype" not in written:
        if "base64" in written:
            raise GraphError("missing_field", "A constant in base64 needs the field 'datatype': add it.")
        return _shaped(_bare(written["data"]), shape)
    datatype = read_datatype(written["datatype"])
    if "data" in written:
        return _shaped(Literal(written["data"]), shape).to_tensor(datatype)
    return _unpack(decode_base64(written["base64"]), datatype, shape)


def as_tensor(constant: TensorProto | Literal) -> TensorProto:
    return constant.to_tensor(constant.natural) if isinstance(constant, Literal) else constant


def _bare(data: Any) -> Literal:
    literal = Literal(data)
    if literal.has_words:
        example = '{"datatype": "BYTES", "data": ["a"]}'
        raise GraphError(
            "bad_constant", f"{show(data)} holds strings or null: give it a datatype, as in {example}."
        )
    return literal


def _fixed_shape(sizes: Sequence[Any]) -> list[int]:
    shape = [size for size in read_shape(sizes) if isinstance(size, int)]
    if len(shape) > MAX_RANK:
        raise GraphError("bad_shape", _TOO_MANY_DIMENSIONS)
    if len(shape) != len(sizes) or math.prod(filter(None, shape)) >= 2**56:
        raise GraphError("bad_shape", f"{show(sizes)} is not the shape of a constant: give its real sizes.")
    return shape


def _shaped(literal: Literal, shape: list[int] | None) -> Literal:
    if shape is None:
        return literal
    found = list(literal.array.shape)
    if literal.array.size != math.prod(shape) or (len(found) > 1 and literal.array.size and found != shape):
        raise GraphError(
            "bad_constant", f"The shape is {shape} but the data has shape {found}: make them agree."
        )
    literal.array = literal.array.reshape(shape)
    return literal


def decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)  # the base64 command wraps lines
    except ValueError as error:
        raise GraphError("bad_constant", f"This is not base64 ({error}): encode it again.") from None


def _unpack(raw: bytes, datatype: int, shape: list[int] | None) -> TensorProto:
    if datatype == TensorProto.STRING:
        strings = _split_strings(raw)
        tensor, held, needed = TensorProto(string_data=strings), len(strings), "string"
        shape = [held] if shape is None else shape
        expected = math.prod(shape)
    else:
        bits = _PACKED_BITS.get(datatype) or 8 * helper.tensor_dtype_to_np_dtype(datatype).itemsize
        tensor, held, needed = TensorProto(raw_data=raw), len(raw), "byte"
        shape = [held * 8 // bits] if shape is None else shape
        expected = (math.prod(shape) * bits + 7) // 8
    if held != expected:
        takes = f"{DATATYPE_NAMES[datatype]} {shape} takes {count(expected, needed)}"
        raise GraphError("bad_constant", f"{takes} but the base64 holds {held}: make them agree.")
    tensor.data_type = datatype
    tensor.dims.extend(shape)
    return tensor


def _split_strings(raw: bytes) -> list[bytes]:
    strings, start = [], 0
    while start < len(raw):
        end = start + 4 + int.from_bytes(raw[start : start + 4], "little")
        if end > len(raw):
            raise GraphError(
                "bad_constant", "The BYTES are cut short: put a 4-byte length before each string."
            )
        strings.append(raw[start + 4 : end])
        start = end
    return strings


def write_constant(tensor: TensorProto) -> dict[str, Any]:
    """The inverse of `read_constant`, exact for every value."""
    described = {"datatype": DATATYPE_NAMES[tensor.data_type], "shape": list(tensor.dims)}
    data = _listed(tensor)
    if data is not None:
        return {**described, "data": data}
    if tensor.data_type == TensorProto.STRING:
        raw = b"".join(len(string).to_bytes(4, "little") + string for string in tensor.string_data)
    else:
        raw = tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    return {**described, "base64": base64.b64encode(raw).decode()}


def _listed(tensor: TensorProto) -> Any:
    """The values as JSON, or None where base64 serves better."""
    if tensor.data_type == TensorProto.STRING:
        try:
            return numpy_helper.to_array(tensor).tolist()
        except UnicodeDecodeError:
            return None
    if math.prod(tensor.dims) > MAX_LISTED_VALUES or DATATYPE_NAMES[tensor.data_type].startswith("COMPLEX"):
        return None
    array = numpy_helper.to_array(tensor)
    return write_floats(array) if tensor.data_type in FLOAT_TYPES else array.tolist()


def write_floats(array: NDArray[Any]) -> Any:
    """Nested lists with the fewest digits that read back exactly, and words for what JSON lacks."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        doubles = array.astype(np.float64)
    if array.dtype in (np.float16, np.float32):
        short = array.astype(str).astype(np.float64)
        doubles = np.where(short.astype(array.dtype) == array, short, doubles)
    values = doubles.astype(object)
    unusual = ~np.isfinite(doubles)
    values[unusual] = [NOT_FINITE[str(value)] for value in doubles[unusual].tolist()]
    return values.tolist()
