"""Adds to ONNX's shape inference the shapes and the checks of sizes that it leaves to the first run.

Runs in a worker or the user's process.
"""

import math
from collections.abc import Callable, Sequence

from onnx import NodeProto, TypeProto, helper, numpy_helper

from opserve.graph.classical import classical_shapes
from opserve.graph.operators import ML_DOMAIN, Operator
from opserve.graph.problems import GraphError
from opserve.graph.type_inference import constrained_outputs
from opserve.graph.value_types import element_type, shape_of
from opserve.graph.values import Value


def with_sizes(
    operator: Operator,
    node: NodeProto,
    inputs: Sequence[Value | None],
    inferred: list[TypeProto],
    *,
    checks_attributes: bool = True,
) -> list[TypeProto]:
    """The `inferred` types of a node's outputs, completed. Raises GraphError for sizes that do not fit."""
    if operator.domain == "" and (check := _CHECKS.get(operator.name)):
        given = [value for value in inputs if value]
        if len(given) > 1 and (fault := check(node, given, inferred[0])):
            sizes = " and ".join(map(str, given))
            raise GraphError("shape_mismatch", f"{operator.label} cannot take {sizes}: {fault}.")
    if operator.domain != ML_DOMAIN:
        return inferred
    completed, constrained = list(inferred), constrained_outputs(operator, inputs, len(inferred))
    for position, shape in enumerate(classical_shapes(node, inputs, checks_attributes)[: len(inferred)]):
        datatype = element_type(inferred[position]) or element_type(constrained[position])
        if datatype and shape is not None:
            completed[position] = helper.make_tensor_type_proto(datatype, shape)
    return completed


def _number(node: NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _broadcasts(value: Value, target: TypeProto) -> bool:
    pairs = zip(reversed(shape_of(value.type) or ()), reversed(shape_of(target) or ()), strict=False)
    return all(size in (1, wanted) for size, wanted in pairs if type(size) is type(wanted) is int)


def _gemm(_: NodeProto, inputs: list[Value], output: TypeProto) -> str | None:
    fits = all(_broadcasts(bias, output) for bias in inputs[2:])
    return None if fits else "the bias needs one value for each column of the product"


def _scaled(_: NodeProto, inputs: list[Value], output: TypeProto) -> str | None:
    fits = all(_broadcasts(weights, inputs[0].type) for weights in inputs[1:])
    return None if fits else "the weights need the size of the input's last axes"


def _conv(node: NodeProto, inputs: list[Value], _: TypeProto) -> str | None:
    data, weights = (shape_of(value.type) or () for value in inputs[:2])
    match data[1:2] + weights[1:2]:
        case (int(channels), int(each)) if channels != (wanted := each * _number(node, "group", 1)):
            return f"the weights are for {wanted} channels, and the input has {channels}"
    return None


def _einsum(node: NodeProto, inputs: list[Value], _: TypeProto) -> str | None:
    equation = next((each.s for each in node.attribute if each.name == "equation"), b"")
    terms = equation.decode(errors="replace").replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str, int] = {}
    for term, value in zip(terms, inputs, strict=False):
        (first, _dots, last), shape = term.partition("..."), shape_of(value.type) or ()
        for letter, size in (*zip(first, shape, strict=False), *zip(last[::-1], shape[::-1], strict=False)):
            if isinstance(size, int) and size != 1 and sizes.setdefault(letter, size) != size:
                return f"the axis {letter} is both {sizes[letter]} and {size}"
    return None


def _gather(node: NodeProto, inputs: list[Value], _: TypeProto) -> str | None:
    shape, indices = shape_of(inputs[0].type), inputs[1].data
    size = shape[_number(node, "axis", 0) % len(shape)] if shape else None
    if indices is None or not isinstance(size, int):
        return None
    outside = (index for index in numpy_helper.to_array(indices).flat if not -size <= index < size)
    return next((f"the index {index} is outside an axis of size {size}" for index in outside), None)


def _reshape(_: NodeProto, inputs: list[Value], output: TypeProto) -> str | None:
    """Only where both sides have the same free sizes, which then cancel out."""
    before, after = shape_of(inputs[0].type), shape_of(output)
    if before is None or after is None or None in before + after:
        return None
    free = [sorted(size for size in shape if isinstance(size, str)) for shape in (before, after)]
    has, wanted = (math.prod(size for size in shape if isinstance(size, int)) for shape in (before, after))
    return f"{has} values cannot become {wanted}" if free[0] == free[1] and has != wanted else None


_CHECKS: dict[str, Callable[[NodeProto, list[Value], TypeProto], str | None]] = {
    "Conv": _conv,
    "Einsum": _einsum,
    "Gather": _gather,
    "Gemm": _gemm,
    "LayerNormalization": _scaled,
    "PRelu": _scaled,
    "Reshape": _reshape,
}
