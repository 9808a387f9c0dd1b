"""Checks a node's inputs against its operator, and infers the types and shapes of its outputs.

Runs in a worker or the user's process.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from opserve.graph.operators import UNBOUNDED, Operator
from opserve.graph.problems import GraphError, Problems, count
from opserve.graph.value_types import (
    DATATYPE_NAMES,
    element_type,
    name_type,
    read_datatype,
    shape_of,
    show_type,
    tensor_code,
    type_string,
)
from opserve.graph.values import Value
from opserve_ops.declarations import Declaration, OpError, TensorInfo


def check_counts(
    operator: Operator, inputs: Sequence[Value | None], outputs: Sequence[str], problems: Problems
) -> None:
    for side, given, counts, parameters in (
        ("input", inputs, operator.input_counts, operator.inputs),
        ("output", outputs, operator.output_counts, operator.outputs),
    ):
        if len(given) not in counts:
            names = ", ".join(parameter.name + "..." * parameter.variadic for parameter in parameters)
            wanted = _show_counts(counts, side) + (f" ({names})" if names else "")
            message = f"{operator.label} has {wanted}, but is given {len(given)}: correct the list."
            problems.at(f"{side}s").error(f"wrong_{side}_count", message)
    for position, value in enumerate(inputs if len(inputs) in operator.input_counts else ()):
        parameter = operator.input_at(position)
        if value is None and not parameter.optional and (parameter.homogeneous or not parameter.variadic):
            message = f"The input {parameter.name} of {operator.label} is not optional: give it."
            problems.at("inputs", position).error("missing_input", message)


def _show_counts(counts: range, noun: str) -> str:
    if len(counts) == 1:
        return count(counts[0], noun)
    if counts[-1] >= UNBOUNDED:
        return f"at least {count(counts[0], noun)}"
    return f"{counts[0]} to {counts[-1]} {noun}s"


def check_types(operator: Operator, inputs: Sequence[Value | None], problems: Problems) -> None:
    first_of: dict[str, Value] = {}
    for position, value in enumerate(inputs):
        if value is None or (text := type_string(value.type)) is None:
            continue
        parameter, place = operator.input_at(position), problems.at("inputs", position)
        if parameter.types and text not in parameter.types:
            allowed = ", ".join(sorted(map(name_type, parameter.types)))
            takes = f"The input {parameter.name} of {operator.label} takes {allowed}"
            remedy = "convert it with Cast" if element_type(value.type) else "give it a tensor"
            place.error("type_mismatch", f"{takes}, but is given {value}: {value.remedy or remedy}.")
        elif type_string((first := first_of.setdefault(parameter.group(position), value)).type) != text:
            message = f"{operator.label} needs one type for {first} and {value}: convert one with Cast."
            place.error("type_mismatch", message)


def infer_outputs(
    operator: Operator, node: NodeProto, inputs: Sequence[Value | None], opsets: Mapping[str, int]
) -> list[TypeProto]:
    """The type of each output, as far as it can be known. Raises GraphError when the inputs cannot work."""
    try:
        if operator.declaration:
            return _infer_declared(operator.declaration, node, inputs)
        if operator.schema and (inferred := _infer_standard(operator.schema, node, inputs, opsets)):
            return inferred
    except (OpError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        reason = re.sub(r"\[\w+Error\] |\s*==> Context:.*", "", str(error), flags=re.DOTALL).strip(" .\n")
        given = " and ".join(_show_given(node, inputs)) or "these attributes"
        code = "type_mismatch" if "TypeInferenceError" in str(error) else "shape_mismatch"
        raise GraphError(code, f"{operator.label} cannot take {given}: {reason}.") from None
    return constrained_outputs(operator, inputs, len(node.output))


def _show_given(node: NodeProto, inputs: Sequence[Value | None]) -> Iterator[str]:
    yield from (str(value) for value in inputs[:8] if value)
    for attribute in node.attribute:
        if attribute.HasField("g"):
            takes, gives = (
                ", ".join(show_type(p.type) for p in side) for side in (attribute.g.input, attribute.g.output)
            )
            yield f"{attribute.name} ({takes}) -> ({gives})"


def _infer_declared(
    declaration: Declaration, node: NodeProto, inputs: Sequence[Value | None]
) -> list[TypeProto]:
    infos = [
        TensorInfo(DATATYPE_NAMES.get(element_type(v.type)), shape_of(v.type)) if v else None for v in inputs
    ]
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return [
        helper.make_tensor_type_proto(read_datatype(info.datatype), info.shape)
        if info.datatype
        else TypeProto()
        for info in declaration.infer(infos, attributes)[: len(node.output)]
    ]


def _infer_standard(
    schema: onnx.defs.OpSchema, node: NodeProto, inputs: Sequence[Value | None], opsets: Mapping[str, int]
) -> list[TypeProto] | None:
    types = {value.name: value.type for value in inputs if value}
    data = {value.name: value.data for value in inputs if value and value.data is not None}
    subgraphs = [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]
    imports = [helper.make_opsetid(*opset) for opset in opsets.items()] if subgraphs else None
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, _without_bodies(node) if subgraphs else node, types, data, opset_imports=imports
        )
    except onnx.shape_inference.InferenceError:
        ports = [port.type for graph in subgraphs for port in (*graph.input, *graph.output)]
        if all(map(type_string, [*types.values(), *ports])):
            raise
        return None  # ONNX also fails on what is merely unknown
    return [inferred.get(name, TypeProto()) for name in node.output]


def _without_bodies(node: NodeProto) -> NodeProto:
    """A subgraph's nodes were checked as they were added, so only its inputs and outputs matter here."""
    light = NodeProto(op_type=node.op_type, domain=node.domain, input=node.input, output=node.output)
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            ports = GraphProto(name="body", input=attribute.g.input, output=attribute.g.output)
            attribute = helper.make_attribute(attribute.name, ports)
        light.attribute.append(attribute)
    return light


def constrained_outputs(operator: Operator, inputs: Sequence[Value | None], number: int) -> list[TypeProto]:
    """The datatypes that follow from the schema's type constraints alone."""
    bound = {
        operator.input_at(i).group(i): element_type(value.type) for i, value in enumerate(inputs) if value
    }
    outputs = []
    for position in range(number):
        parameter = operator.output_at(position)
        only = tensor_code(next(iter(parameter.types))) if len(parameter.types) == 1 else 0
        code = only or bound.get(parameter.group(-1))
        outputs.append(helper.make_tensor_type_proto(code, None) if code else TypeProto())
    return outputs


def subgraph_input_types(
    operator: Operator, inputs: Sequence[Value | None], attributes: Mapping[str, AttributeProto]
) -> list[TypeProto]:
    """What a standard operator passes to its subgraph, so that a spec need only name those inputs."""
    types = [value.type if value else TypeProto() for value in inputs]
    if operator.name == "Loop":
        counters = [helper.make_tensor_type_proto(code, []) for code in (TensorProto.INT64, TensorProto.BOOL)]
        return counters + [_reshaped(found, None) for found in types[2:]]  # a loop may change their shapes
    if operator.name == "SequenceMap":
        return [
            found.sequence_type.elem_type if found.HasField("sequence_type") else found for found in types
        ]
    if operator.name == "Scan" and operator.since >= 9 and "num_scan_inputs" in attributes:
        states = max(len(types) - attributes["num_scan_inputs"].i, 0)
        axes = dict(enumerate(attributes.get("scan_input_axes", AttributeProto()).ints))
        return types[:states] + [_slice_of(found, axes.get(i, 0)) for i, found in enumerate(types[states:])]
    return []


def _reshaped(found: TypeProto, shape: Sequence[int | str | None] | None) -> TypeProto:
    return helper.make_tensor_type_proto(element_type(found), shape) if element_type(found) else found


def _slice_of(found: TypeProto, axis: int) -> TypeProto:
    shape = shape_of(found)
    return _reshaped(found, [s for i, s in enumerate(shape) if i != axis % len(shape)] if shape else None)


def constant_data(node: NodeProto) -> TensorProto | None:
    """The value of a Constant node, where it could be a shape or an axis."""
    value = helper.get_attribute_value(node.attribute[0]) if node.attribute else None
    if node.attribute and node.attribute[0].name in ("value_int", "value_ints"):
        value = numpy_helper.from_array(np.array(value, np.int64))
    return Value.of_constant("", value).data if isinstance(value, TensorProto) else None
