"""Follows what a mask leaves in the padding of a tensor, to tell if an op will ignore it. Runs in a worker.

Multiplying by a mask suits a sum, but the zeros may win a maximum, and 0 times infinity is NaN. So a
tensor with one padded axis has bounds on its real and on its padded positions. Attention scores have two
such axes, and for them it is only known that a mask was applied.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from opserve.batching.sizes import Kind, has
from opserve.batching.step import Step
from opserve.batching.values import AbstractValue, Bounds, Span, from_tensor

_HUGE = 1e30
_FAR = 1e3  # models take -10,000 or so for minus infinity
_FINITE: Span = (-_HUGE, _HUGE)
_UNDEFINED: Span = (math.nan, math.nan)
_ZERO: Span = (0, 0)

MASK = Bounds(real=(1, 1), padded=_ZERO)
SHARES = Bounds(real=(0, 1), padded=_ZERO)

# Each takes its extremes at the ends of its arguments' spans, or where one is zero.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Div": np.divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": lambda *numbers: np.max(numbers),
    "Min": lambda *numbers: np.min(numbers),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Where": np.where,
}
_MOVING = {"CastLike", "Expand", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_KEEPING_ZEROS = {"ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"}
_REAL_TYPES = {TensorProto.BFLOAT16, TensorProto.DOUBLE, TensorProto.FLOAT, TensorProto.FLOAT16}


def adds_nothing(factors: Iterable[AbstractValue | None]) -> bool:
    """Whether the padding is absent from a sum over the product of these tensors."""
    padded = [value for value in factors if value and _padded_axes(value)]
    if any(_padded_axes(value) > 1 for value in padded):
        return True
    return has_finite_padding(padded) and any(_bounds_of(value).padded == _ZERO for value in padded)


def can_be_masked(inputs: Iterable[AbstractValue]) -> bool:
    """Whether an op that does its own masking has a mask beside its data, and no NaN in the padding."""
    padded = [value for value in inputs if _padded_axes(value)]
    return has_finite_padding(padded) and len(padded) > 1 and any(value.masked for value in padded)


def has_finite_padding(values: Iterable[AbstractValue | None]) -> bool:
    return all(_is_finite(_bounds_of(value).padded) for value in values if value)


def may_outweigh_a_mask(value: AbstractValue) -> bool:
    """Some attention ops mask by adding -10,000 to a score, which is too little beside padding that large."""
    low, high = _bounds_of(value).padded
    return _padded_axes(value) > 0 and (high <= -_FAR or low >= _FAR)


def never_largest(value: AbstractValue) -> bool:
    bounds = _bounds_of(value)
    return has_no_share(value) or bounds.padded[1] <= bounds.real[0]


def never_smallest(value: AbstractValue) -> bool:
    bounds = _bounds_of(value)
    return _padded_axes(value) > 1 or bounds.padded[0] >= min(_FAR, bounds.real[1])


def has_no_share(value: AbstractValue) -> bool:
    """Whether a softmax gives the padding a weight of zero."""
    return _padded_axes(value) > 1 or _bounds_of(value).padded[1] <= -_FAR


def bounds_after(step: Step, output: AbstractValue) -> Bounds | None:
    """The bounds of one of a node's outputs, where its rule has not given them."""
    if _padded_axes(output) != 1:
        return None
    if output.bounds:
        return output.bounds
    inputs = [_bounds_of(value) for value in step.inputs if value]
    if step.op == "ConstantOfShape":
        fill = step.attribute("value")
        return Bounds(_ZERO, _ZERO) if fill is None else _bounds_of(from_tensor(fill))
    if step.op in _MOVING or (step.op == "Cast" and step.attribute("to") in _REAL_TYPES):
        return inputs[0]
    if step.op in _FUNCTIONS or step.op == "Cast":
        function = _FUNCTIONS.get(step.op, np.bool_ if step.attribute("to") == TensorProto.BOOL else np.trunc)
        return Bounds(*(_apply(step.op, function, spans) for spans in zip(*inputs, strict=True)))
    if step.op in _KEEPING_ZEROS and inputs[0].padded == _ZERO:
        return Bounds(_FINITE, _ZERO)
    return None if all(_is_finite(bounds.padded) for bounds in inputs) else Bounds(_FINITE, _UNDEFINED)


def _apply(op: str, function: Callable[..., Any], spans: Sequence[Span]) -> Span:
    with np.errstate(all="ignore"):
        corners = [(low, high, 0) if low < 0 < high else (low, high) for low, high in spans]
        results = np.array([function(*np.array(c, float)) for c in itertools.product(*corners)], float)
    low, high = float(results.min()), float(results.max())
    if op == "Where" or all(start == end for start, end in spans):
        return low, high
    if op == "Equal":
        return 0, 1
    if op in ("Div", "Reciprocal") and spans[-1][0] <= 0 <= spans[-1][1]:
        return _UNDEFINED if spans[-1] == _ZERO else _ZERO if spans[0] == _ZERO else _FINITE
    if not all(map(_is_finite, spans)):
        return low, high
    if op in ("Add", "Sub") and (far := _outweighing(op, *spans)):
        return far
    return _FINITE if math.isnan(low) else (min(max(low, -_HUGE), _HUGE), min(max(high, -_HUGE), _HUGE))


def _outweighing(op: str, first: Span, second: Span) -> Span | None:
    """A mask that is added is meant to outweigh the data, of which nothing is known."""
    second = (-second[1], -second[0]) if op == "Sub" else second
    for mask, data in ((first, second), (second, first)):
        if (mask[1] <= -_FAR or mask[0] >= _FAR) and data[1] - data[0] >= _FAR:
            return mask
    return None


def _bounds_of(value: AbstractValue) -> Bounds:
    if value.bounds:
        return value.bounds
    numbers: list[Any] = [] if value.contents is None else list(value.contents.flat)
    if numbers and all(isinstance(number, int | float) for number in numbers):
        span = float(np.min(numbers)), float(np.max(numbers))
        return Bounds(span, span)
    return Bounds(_FINITE, _FINITE)


def _padded_axes(value: AbstractValue) -> int:
    return sum(has(size, Kind.PADDED) for size in value.shape or ())


def _is_finite(span: Span) -> bool:
    return all(map(math.isfinite, span))
