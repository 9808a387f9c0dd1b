"""Converts datatypes and shapes between ONNX's protos and the way a spec writes them.

Runs in a worker or the user's process.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto, helper

from opserve.codecs.signature import Dimension
from opserve.graph.problems import GraphError, show, suggest
from opserve_ops.datatypes import BY_ONNX

INT64_MAX = 2**63 - 1
KINDS = ("tensor", "sequence", "map", "sequence_of_maps", "sparse_tensor")

_ONNX_NAMES = {code: name for name, code in TensorProto.DataType.items() if code}
# The protocol's name where there is one, and ONNX's own otherwise.
DATATYPE_NAMES = {code: BY_ONNX[code].name if code in BY_ONNX else name for code, name in _ONNX_NAMES.items()}
_SPELLINGS = {
    **{name: code for names in (_ONNX_NAMES, DATATYPE_NAMES) for code, name in names.items()},
    "HALF": TensorProto.FLOAT16,
    "FLOAT32": TensorProto.FLOAT,
    "FLOAT64": TensorProto.DOUBLE,
    "STR": TensorProto.STRING,
}


def read_datatype(spelling: Any) -> int:
    """ONNX's code for the protocol's, ONNX's or NumPy's name of a type, or for a NumPy type."""
    if isinstance(spelling, type | np.dtype):
        dtype = np.dtype(spelling)
        spelling = "BYTES" if dtype.kind in "OSU" else dtype.name
    name = str(spelling).strip().upper().removeprefix("TENSOR(").removesuffix(")")
    if name not in _SPELLINGS:
        hint = suggest(name, [datatype.name for datatype in BY_ONNX.values()])
        raise GraphError("unknown_datatype", f"There is no datatype {show(spelling)}: {hint}")
    return _SPELLINGS[name]


def read_shape(sizes: Sequence[Any]) -> list[Dimension]:
    if isinstance(sizes, str | int):
        raise GraphError("bad_shape", f"{show(sizes)} is not a shape: give a list, such as [{show(sizes)}].")
    return [_read_dimension(size) for size in sizes]


def _read_dimension(size: Any) -> Dimension:
    if isinstance(size, np.integer) or (isinstance(size, float) and size.is_integer()):
        size = int(size)
    if size in (None, -1, "", "?"):
        return None
    if isinstance(size, str) or (type(size) is int and 0 <= size <= INT64_MAX):
        return size
    raise GraphError(
        "bad_shape", f"{show(size)} is not a dimension: give a size, a name, or -1 for any size."
    )


def read_type(port: Mapping[str, Any]) -> TypeProto:
    """The type of an input or output, from the fields that `GET /models` also uses."""
    if port.get("datatype") is None:
        raise GraphError("missing_field", "The field 'datatype' is missing: add one, such as \"FP32\".")
    kind = port.get("kind", "tensor")
    if kind not in KINDS:
        raise GraphError("bad_field", f"There is no kind {show(kind)}: {suggest(kind, KINDS)}")
    shape = None if port.get("shape") is None else read_shape(port["shape"])
    make = helper.make_sparse_tensor_type_proto if kind == "sparse_tensor" else helper.make_tensor_type_proto
    found = make(read_datatype(port["datatype"]), shape)
    if kind in ("map", "sequence_of_maps"):
        if "key_datatype" not in port:
            raise GraphError("missing_field", "A map needs the field 'key_datatype': add BYTES or INT64.")
        found = helper.make_map_type_proto(read_datatype(port["key_datatype"]), found)
    if kind in ("sequence", "sequence_of_maps"):
        found = helper.make_sequence_type_proto(found)
    # An input with a default may be left out too, but is a plain tensor inside the graph.
    if port.get("optional") and "default" not in port:
        found = helper.make_optional_type_proto(found)
    return found


def write_type(found: TypeProto) -> dict[str, Any]:
    """The inverse of `read_type`. It is empty for a type that is unknown or that a spec cannot hold."""
    wrappers: dict[str, Any] = {}
    if found.HasField("optional_type"):
        found, wrappers["optional"] = found.optional_type.elem_type, True
    if found.HasField("sequence_type"):
        found, wrappers["kind"] = found.sequence_type.elem_type, "sequence"
    if found.HasField("map_type"):
        wrappers["kind"] = "sequence_of_maps" if "kind" in wrappers else "map"
        found, wrappers["key_datatype"] = found.map_type.value_type, DATATYPE_NAMES[found.map_type.key_type]
    if found.HasField("sparse_tensor_type"):
        wrappers["kind"] = "sparse_tensor"
    if not element_type(found):
        return {}
    shape = shape_of(found)
    sizes = {} if shape is None else {"shape": [-1 if size is None else size for size in shape]}
    return {"datatype": DATATYPE_NAMES[element_type(found)], **sizes, **wrappers}


def _tensor(found: TypeProto) -> TypeProto.Tensor | TypeProto.SparseTensor:
    return found.sparse_tensor_type if found.HasField("sparse_tensor_type") else found.tensor_type


def element_type(found: TypeProto) -> int:
    """0 for anything but a tensor of known type."""
    return _tensor(found).elem_type


def shape_of(found: TypeProto) -> tuple[Dimension, ...] | None:
    if not _tensor(found).HasField("shape"):
        return None
    return tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or None
        for size in _tensor(found).shape.dim
    )


def type_string(found: TypeProto) -> str | None:
    """The type as operator schemas spell it, such as `seq(tensor(float))`. None when it is unknown."""
    match found.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as field:
            wrapper, inner = field.removesuffix("_type"), _ONNX_NAMES.get(element_type(found), "").lower()
        case "sequence_type":
            wrapper, inner = "seq", type_string(found.sequence_type.elem_type) or ""
        case "optional_type":
            wrapper, inner = "optional", type_string(found.optional_type.elem_type) or ""
        case "map_type":
            key, value = _ONNX_NAMES.get(found.map_type.key_type), type_string(found.map_type.value_type)
            wrapper, inner = "map", f"{key.lower()},{value}" if key and value else ""
        case _:
            return None
    return f"{wrapper}({inner})" if inner else None


def tensor_code(text: str) -> int:
    """The element type of `tensor(...)`, and 0 for any other type string."""
    return _SPELLINGS.get(text[len("tensor(") : -1].upper(), 0) if text.startswith("tensor(") else 0


def name_type(text: str) -> str:
    """A schema's type string in a spec's words, where it has them."""
    return DATATYPE_NAMES.get(tensor_code(text), text)


def show_type(found: TypeProto) -> str:
    """Such as `FP32 [N, 3]`."""
    text, shape = type_string(found), shape_of(found)
    if text is None:
        return "unknown type"
    if shape is None:
        return name_type(text)
    return f"{name_type(text)} [{', '.join('?' if size is None else str(size) for size in shape)}]"


def reconcile(declared: TypeProto, inferred: TypeProto) -> TypeProto | None:
    """What is known from both, preferring the declared names of dimensions. None if they disagree."""
    if type_string(inferred) is None:
        return declared
    if type_string(declared) != type_string(inferred):
        return None
    stated, found = shape_of(declared), shape_of(inferred)
    if stated is None or found is None:
        return declared if stated is not None else inferred
    if len(stated) != len(found):
        return None
    pairs = list(zip(stated, found, strict=True))
    if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        return None
    return helper.make_tensor_type_proto(element_type(declared), [b if a is None else a for a, b in pairs])
