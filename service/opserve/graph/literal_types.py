"""Chooses the datatype of each literal among a node's inputs, such as the 2 in `x * 2`.

Runs in a worker or the user's process.
"""

from collections import defaultdict
from collections.abc import Sequence

from onnx import TensorProto

from opserve.graph.constants import FLOAT_TYPES, INTEGER_TYPES
from opserve.graph.operators import Operator, ParameterSchema
from opserve.graph.value_types import element_type, tensor_code
from opserve.graph.values import Value

FP32, FP64 = TensorProto.FLOAT, TensorProto.DOUBLE
_PREFERRED = (TensorProto.INT64, TensorProto.INT32, FP32, FP64)
# Schemas give no ranks, so only its name marks an input that must be a list.
_LISTS = frozenset({"axes", "shape", "K", "starts", "ends", "steps", "repeats"})


def takes_list(operator: Operator, position: int) -> bool:
    return not operator.domain and operator.input_at(position).name in _LISTS


def literal_datatypes(operator: Operator, inputs: Sequence[Value | None]) -> dict[int, int]:
    """By position. A literal follows the typed inputs of its group, or else its other literals."""
    typed: dict[str, int] = {}
    literals: dict[str, dict[int, int]] = defaultdict(dict)
    for position, value in enumerate(inputs):
        group = operator.input_at(position).group(position)
        if value and value.literal:
            literals[group][position] = value.literal.natural
        elif value and (code := element_type(value.type)):
            typed.setdefault(group, code)
    chosen: dict[int, int] = {}
    others = set(typed.values())
    for group, naturals in literals.items():
        first = next(iter(naturals))
        natural = FP32 if FP32 in naturals.values() else naturals[first]
        datatype = typed.get(group) or _undecided(operator, operator.input_at(first), natural, others)
        chosen.update(dict.fromkeys(naturals, datatype))
    return chosen


def _undecided(operator: Operator, parameter: ParameterSchema, natural: int, others: set[int]) -> int:
    """`others` are the datatypes of the node's typed inputs."""
    allowed = {tensor_code(text) for text in parameter.types} - {0}
    decides_result = parameter.variadic or parameter.type_name == operator.output_at(0).type_name
    if operator.name == "Pow" and decides_result:  # 2 ** x is not whole unless x is
        exponent = min(others & allowed, default=natural)
        return exponent if exponent in FLOAT_TYPES or natural in INTEGER_TYPES else natural
    if natural == FP32 and not decides_result and FP64 in allowed & others:
        return FP64  # an exponent or a scale must not be less precise than the data
    if natural in allowed or not allowed:
        return natural
    family = FLOAT_TYPES if natural == FP32 else INTEGER_TYPES
    candidates = allowed & family or allowed
    return next((code for code in _PREFERRED if code in candidates), min(candidates))
