"""Batching rules for ops that work element by element, such as Add and Relu. They run in a worker."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from opserve.batching.sizes import (
    Formula,
    Kind,
    Mixing,
    Size,
    bounded,
    derive,
    fresh,
    is_nonnegative,
    quotient,
    varies,
)
from opserve.batching.step import MICROSOFT, ML, Step, rule_for
from opserve.batching.values import (
    LED_BY_ROW_NUMBERS,
    AbstractValue,
    Positions,
    Real,
    broadcast,
    is_small,
    known,
)

_LIMITS = {TensorProto.INT32: 2**31, TensorProto.INT64: 2**63}


def _mapped(step: Step) -> AbstractValue:
    """The first input's shape; the other inputs are parameters."""
    return step.data(0).same_shape()


def _broadcast(values: Sequence[AbstractValue]) -> AbstractValue:
    shaped = [value for value in values if value.shape != ()]
    if len(shaped) == 1:
        return shaped[0].same_shape()
    return AbstractValue(broadcast(*(value.dims for value in values)))


def _broadcasting(step: Step) -> AbstractValue:
    return _broadcast([step.data(index) for index in step.given()])


def _quantised(operands: Sequence[int], step: Step) -> AbstractValue:
    return _broadcast([step.data(index) for index in operands])


def _arithmetic(step: Step) -> AbstractValue:
    """Follows integer arithmetic, which is how graphs compute shapes and indices."""
    values = [step.raw(index) for index in step.given()]
    if any(value.contents is not None for value in values) and all(is_small(v.shape) for v in values):
        arrays: Any = [value.elements() for value in values]
        if step.op == "Where" or all(isinstance(e, int | Formula) for array in arrays for e in array.flat):
            fold = np.frompyfunc(_FOLDS[step.op], len(values), 1)
            return known(fold(*arrays))
    if positions := _combined_positions(step.op, values):
        return AbstractValue(broadcast(*(value.dims for value in values)), positions=positions)
    return _broadcasting(step)


def _combined_positions(op: str, values: Sequence[AbstractValue]) -> Positions | None:
    """Follows `row number * length + offset`, which indexes a tensor whose first axes were flattened."""
    # Exporters also take the Max of index tensors, only to read the shape that they broadcast to.
    if op not in ("Add", "Mul", "Max") or len(values) != 2:
        return None
    rows, other = values if values[0].leak and values[0].positions else values[::-1]
    if not (rows.leak and rows.positions) or rows.positions == LED_BY_ROW_NUMBERS:
        return None
    stride, below = rows.positions
    numbers: list[Any] = [] if other.contents is None else list(other.contents.flat)
    if op == "Mul" and below == 1 and len(numbers) == 1 and isinstance(numbers[0], int | Formula):
        return Positions(bounded(stride * numbers[0]), 1)
    bound = other.positions.below if other.positions and not other.leak else None
    if numbers and all(isinstance(number, int) and number >= 0 for number in numbers):
        bound = max(numbers) + 1
    if op == "Add" and below is not None and bound is not None:
        return Positions(stride, below + bound - 1)
    return Positions(stride, None)


def _divide(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return abs(dividend) // abs(divisor) * (-1 if dividend * divisor < 0 else 1)
    exact = quotient(dividend, divisor)
    return _opaque("divide", dividend, divisor) if exact is None else exact


def _opaque(operation: str, *sizes: Size) -> Size:
    return derive(operation, *sizes, signed=not all(map(is_nonnegative, sizes)))


def _modulo(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int) and min(dividend, divisor) >= 0:
        return dividend % divisor
    return _opaque("modulo", dividend, divisor)


def _at_least(first: Size, second: Size) -> Size:
    if is_nonnegative(first - second):
        return True
    return False if is_nonnegative(second - first - 1) else _unknown(first, second)


def _equal(first: Size, second: Size) -> Size:
    if first == second:
        return True
    differ = is_nonnegative(first - second - 1) or is_nonnegative(second - first - 1)
    return False if differ else _unknown(first, second)


def _extreme(largest: bool, *sizes: Size) -> Size:
    def choose(first: Size, second: Size) -> Size:
        for high, low in ((first, second), (second, first)):
            if is_nonnegative(high - low):
                return high if largest else low
        return _opaque("maximum" if largest else "least", first, second)

    return reduce(choose, sizes)


def _where(condition: object, chosen: object, otherwise: object) -> object:
    if isinstance(condition, int):
        return chosen if condition else otherwise
    return chosen if chosen == otherwise else _unknown(chosen, otherwise)


def _unknown(*operands: object) -> Size:
    if any(varies(operand.size if isinstance(operand, Real) else operand) for operand in operands):
        raise Mixing("makes a choice that depends on the size of the batch")
    return fresh(Kind.NUMBER)


_FOLDS: dict[str, Callable[..., object]] = {
    "Add": lambda a, b: bounded(a + b),
    "Sub": lambda a, b: bounded(a - b),
    "Mul": lambda a, b: bounded(a * b),
    "Div": _divide,
    "Mod": _modulo,
    "Neg": lambda a: a * -1,
    "Abs": lambda a: _extreme(True, a, a * -1),
    "Max": partial(_extreme, True),
    "Min": partial(_extreme, False),
    "Equal": _equal,
    "GreaterOrEqual": _at_least,
    "LessOrEqual": lambda a, b: _at_least(b, a),
    "Greater": lambda a, b: _at_least(a, b + 1),
    "Less": lambda a, b: _at_least(b, a + 1),
    "Not": lambda a: not a if isinstance(a, int) else _unknown(a),
    "Where": _where,
}


def _cast(step: Step) -> AbstractValue:
    value, target = step.raw(0), step.attribute("to")
    if value.contents is not None and target in (*_LIMITS, TensorProto.FLOAT, TensorProto.DOUBLE):
        convert = partial(_to_integer, _LIMITS[target]) if target in _LIMITS else _to_real
        return known(np.frompyfunc(convert, 1, 1)(value.contents))
    if value.contents is not None and target == TensorProto.BOOL:
        return known(np.frompyfunc(_to_boolean, 1, 1)(value.contents))
    return value if value.positions and target in _LIMITS else _mapped(step)


def _to_integer(limit: int, element: Any) -> Size:
    if isinstance(element, Real | Formula):
        return element.size if isinstance(element, Real) else element
    return int(element) if -limit <= element < limit else fresh(Kind.NUMBER)


def _to_real(element: Any) -> Real | float:
    if isinstance(element, Real | Formula):
        return element if isinstance(element, Real) else Real(element)
    return float(element)


def _to_boolean(element: Any) -> Size:
    return bool(element) if isinstance(element, int | float) else _unknown(element)


def _cast_like(step: Step) -> AbstractValue:
    step.raw(1)  # only its type is used
    return _mapped(step)


def _scale_channels(step: Step) -> AbstractValue:
    step.across(step.data(0).dims[1:2], "varies its bias")
    return _mapped(step)


def _quantise(step: Step) -> AbstractValue:
    """With a scale for the whole tensor, or one for each position or block on an axis."""
    value, scale = step.data(0), step.data(1)
    if scale.axis == 0 and scale.rank == 1 and not step.attribute("block_size", 0):
        step.aligned([1, 2], value.dims[step.axis(value.rank, 1)])  # each row has scales of its own
    elif step.fixed(1).shape not in ((), (1,)):
        by_block = step.attribute("block_size", 0)
        step.across(value.dims if by_block else [value.dims[step.axis(value.rank, 1)]], "varies its scale")
    return value.same_shape()


def _quantise_dynamically(step: Step) -> list[AbstractValue]:
    value = step.data(0)
    if step.varies:
        raise Mixing("takes its quantisation scale from the whole batch")
    return (
        [value.same_shape(), AbstractValue(()), AbstractValue(())]
        if step.op == "DynamicQuantizeLinear"
        else []
    )


def _one_hot(step: Step) -> AbstractValue:
    sizes = list(step.data(0).dims)
    step.fixed(1)
    depth = step.number(1)
    sizes.insert(step.axis(len(sizes) + 1, -1), depth if isinstance(depth, int) else fresh())
    return AbstractValue(tuple(sizes))


_MAPPED = """
    Acos Acosh Affine Asin Asinh Atan Atanh BitCast BitwiseNot Ceil Celu Clip Cos Cosh Elu Erf Exp Floor
    Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish ParametricSoftplus Reciprocal
    RegexFullMatch Relu Round Scale ScaledTanh Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Swish Tan Tanh ThresholdedRelu
"""
_BROADCASTING = "And BitShift BitwiseAnd BitwiseOr BitwiseXor Mean Or PRelu Pow StringConcat Sum Xor"

RULES = {
    **rule_for(_MAPPED, _mapped),
    **rule_for("Binarizer CategoryMapper LabelEncoder", _mapped, ML),
    **rule_for("Gelu MurmurHash3 QLinearLeakyRelu QLinearSigmoid QuickGelu", _mapped, MICROSOFT),
    **rule_for(_BROADCASTING, _broadcasting),
    **rule_for("BiasGelu FastGelu", _broadcasting, MICROSOFT),
    **rule_for("QLinearAdd QLinearMul", partial(_quantised, (0, 3)), MICROSOFT),
    **rule_for("QLinearWhere", partial(_quantised, (0, 1, 4)), MICROSOFT),
    **rule_for("ImageScaler", _scale_channels),
    **rule_for(" ".join(_FOLDS), _arithmetic),
    **rule_for("Identity", lambda step: step.raw(0)),
    **rule_for("Cast", _cast),
    **rule_for("CastLike", _cast_like),
    **rule_for("QuantizeLinear DequantizeLinear", _quantise),
    **rule_for("QuantizeLinear DequantizeLinear", _quantise, MICROSOFT),
    **rule_for("DynamicQuantizeLinear", _quantise_dynamically),
    **rule_for("DynamicQuantizeMatMul DynamicQuantizeLSTM", _quantise_dynamically, MICROSOFT),
    **rule_for("OneHot", _one_hot),
}
