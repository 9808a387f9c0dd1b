"""Converts a node's attributes between ONNX's protos and the values of a spec or a builder call.

Runs in a worker or the user's process.
"""

import base64
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, TensorProto, helper

from opserve.graph.choices import choices_for
from opserve.graph.constants import Literal, as_tensor, decode_base64, read_constant, write_floats
from opserve.graph.operators import KIND_NAMES, Operator
from opserve.graph.problems import GraphError, Problems, show, suggest
from opserve.graph.spec.format import checked_constant, checked_fields, is_subgraph
from opserve.graph.value_types import DATATYPE_NAMES, read_datatype, read_type, write_type

# Takes a subgraph as written, its place, and the node's other attributes.
GraphMaker = Callable[[Any, Problems, Mapping[str, AttributeProto]], GraphProto]

_KIND_CODES = {name: code for code, name in KIND_NAMES.items()}
# Schemas call a datatype a plain integer, so only its name marks it.
_HOLDS_DATATYPE = re.compile(r"to|.*(type|precision)")


def read_attributes(
    operator: Operator, given: Mapping[str, Any], problems: Problems, make_graph: GraphMaker, *, strict: bool
) -> dict[str, AttributeProto] | None:
    """Returns None if an attribute is wrong, after adding why to `problems`, whose place is the node."""
    before, known = len(problems.found), operator.attributes
    given = {name: value for name, value in given.items() if value is not None}
    for name, declared in (known or {}).items():
        if declared.required and name not in given:
            kind = KIND_NAMES[declared.kind]
            message = f"{operator.label} needs the attribute {name!r} ({kind}): add it."
            (problems.at("attributes") if given else problems).error("missing_attribute", message)
    attributes: dict[str, AttributeProto] = {}
    # Subgraphs come last, because the other attributes say what their inputs are.
    for name, value in sorted(given.items(), key=lambda item: (is_subgraph(item[1]), item[0])):
        place = problems.at("attributes", name)
        with place.catching():
            kind, value = _kind_of(operator, name, value, strict)
            try:
                read = _read(name, kind, value, place, lambda g, at: make_graph(g, at, attributes))
            except GraphError as error:
                fault = f"Attribute {name!r} of {operator.label}: {error}"
                if kind == AttributeProto.STRING and (
                    values := choices_for(operator.domain, operator.name, name)
                ):
                    fault += f" It is one of {', '.join(values)}."
                raise GraphError(error.code, fault) from None
            attributes[name] = helper.make_attribute(name, read, attr_type=kind)
    return attributes if len(problems.found) == before else None


def _kind_of(operator: Operator, name: str, value: Any, strict: bool) -> tuple[Any, Any]:
    known = operator.attributes
    # The runtime's own schemas may allow attributes that they do not list.
    if (strict or operator.schema or operator.declaration) and known is not None and name not in known:
        raise GraphError(
            "unknown_attribute", f"{operator.label} has no attribute {show(name)}: {_hint(operator, name)}"
        )
    if isinstance(value, Mapping) and value.keys() == {"type", "value"}:
        stated, value = str(value["type"]), value["value"]
        if stated not in _KIND_CODES:
            raise GraphError(
                "bad_attribute", f"No attribute has type {show(stated)}: {suggest(stated, _KIND_CODES)}"
            )
        if name not in (known or {}):
            return _KIND_CODES[stated], value
    return (known[name].kind if known and name in known else _guess_kind(value)), value


def _hint(operator: Operator, name: str) -> str:
    """Later opsets turned many attributes into inputs, such as the axes of ReduceSum."""
    inputs = [parameter.name for parameter in operator.inputs]
    if name.lower() in map(str.lower, inputs):
        return f"give it among the inputs, which are ({', '.join(inputs)})."
    return suggest(name, operator.attributes or ())


def _guess_kind(value: Any) -> int:
    if is_subgraph(value) or isinstance(value, GraphProto):
        return AttributeProto.GRAPH
    if isinstance(value, Mapping | np.ndarray):
        return AttributeProto.TENSOR
    literal = Literal(value)
    word = {TensorProto.FLOAT: "float", TensorProto.STRING: "string"}.get(literal.natural, "int")  # type: ignore[call-overload]
    return _KIND_CODES[word + "s" * bool(literal.array.ndim)]


def _read(
    name: str, kind: int, value: Any, problems: Problems, make_graph: Callable[[Any, Problems], Any]
) -> Any:
    match kind:
        case AttributeProto.INT if _HOLDS_DATATYPE.fullmatch(name) and isinstance(
            value, str | type | np.dtype
        ):
            return read_datatype(value)
        case AttributeProto.INT if isinstance(value, bool | np.bool_):
            return int(value)
        case AttributeProto.INT | AttributeProto.FLOAT | AttributeProto.INTS | AttributeProto.FLOATS:
            return _numbers(kind, value)
        case AttributeProto.STRING:
            return _string(value)
        case AttributeProto.TENSOR:
            return _tensor(value, problems)
        case AttributeProto.SPARSE_TENSOR:
            return _sparse_tensor(value, problems)
        case AttributeProto.TYPE_PROTO:
            return read_type(checked_fields(value, "type", problems))
        case AttributeProto.GRAPH:
            return make_graph(value, problems)
    single = _KIND_CODES[KIND_NAMES[kind].removesuffix("s")]
    items = value if isinstance(value, list | tuple | np.ndarray) else [value]
    return [_read(name, single, item, problems.at(index), make_graph) for index, item in enumerate(items)]


def _numbers(kind: int, value: Any) -> Any:
    """A list may be one number, or nested, as a matrix of coefficients is."""
    whole = kind in (AttributeProto.INT, AttributeProto.INTS)
    if isinstance(value, Mapping):
        raise GraphError("bad_attribute", f"{show(value)} is an object: give {KIND_NAMES[kind]} values.")
    array = Literal(value).to_array(TensorProto.INT64 if whole else TensorProto.FLOAT)
    if kind in (AttributeProto.INTS, AttributeProto.FLOATS):
        return array.ravel().tolist()
    if array.ndim:
        raise GraphError("bad_attribute", f"{show(value)} is a list: give one {KIND_NAMES[kind]}.")
    return array.item()


def _string(value: Any) -> str | bytes:
    if isinstance(value, Mapping) and value.keys() == {"base64"}:
        return decode_base64(str(value["base64"]))
    if not isinstance(value, str | bytes):
        raise GraphError("bad_attribute", f"{show(value)} is not a string: put it in quotes.")
    return value


def _tensor(value: Any, problems: Problems) -> TensorProto:
    if isinstance(value, np.ndarray | np.generic):
        return Literal(np.asarray(value)).to_tensor(read_datatype(value.dtype))
    return as_tensor(read_constant(checked_constant(value, problems)))


def _sparse_tensor(value: Any, problems: Problems) -> Any:
    fields = checked_fields(value, "sparse_tensor", problems)
    if len(fields) < 3:
        raise GraphError(
            "bad_attribute", "A sparse tensor has 'shape', 'indices' and 'values': give all three."
        )
    values, indices = (_tensor(fields[part], problems.at(part)) for part in ("values", "indices"))
    return helper.make_sparse_tensor(values, indices, _numbers(AttributeProto.INTS, fields["shape"]))


def write_attribute(attribute: AttributeProto, write_graph: Callable[[GraphProto], Any]) -> Any:
    """The inverse of reading. Tensors stay protos, for whoever writes the JSON."""
    value, kind = helper.get_attribute_value(attribute), KIND_NAMES[attribute.type]
    if kind in ("float", "floats"):
        return write_floats(np.array(value, np.float32))
    if kind == "int" and attribute.name in ("to", "dtype", "output_dtype", "output_datatype"):
        return DATATYPE_NAMES.get(value, value)
    write: Callable[[Any], Any] = {
        "string": _write_string,
        "sparse_tensor": lambda s: {"shape": list(s.dims), "indices": s.indices, "values": s.values},
        "type_proto": write_type,
        "graph": write_graph,
    }.get(kind.removesuffix("s"), lambda plain: plain)
    return [write(item) for item in value] if kind.endswith("s") else write(value)


def _write_string(raw: bytes) -> Any:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(raw).decode()}
