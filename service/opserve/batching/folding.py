"""Computes nodes whose inputs are all small tensors of known numbers. Runs in a worker.

Exporters compute sizes and the conditions of If with floats too. The rules' own arithmetic, which follows
sizes that are not known, covers only integers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opserve.batching.step import Step
from opserve.batching.values import AbstractValue, is_small, known

_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Ceil": np.ceil,
    "Div": np.divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Sub": np.subtract,
}
_ON_BOOLEANS: dict[str, Callable[..., Any]] = {"And": np.logical_and, "Or": np.logical_or}
_REDUCTIONS: dict[str, Callable[..., Any]] = {"ReduceMax": np.max, "ReduceMin": np.min, "ReduceSum": np.sum}
_EXACT_BELOW = 2**24


def folded(step: Step, output: AbstractValue) -> AbstractValue:
    """The node's output, with its contents if they can be computed."""
    function = _ON_FLOATS.get(step.op) or _ON_BOOLEANS.get(step.op) or _REDUCTIONS.get(step.op)
    if function is None or step.varies or output.contents is not None or not is_small(output.shape):
        return output
    arrays = [_numbers(value) for value in step.inputs[: 1 if step.op in _REDUCTIONS else 2]]
    if any(array is None for array in arrays):
        return output
    sizes: Any = output.shape
    if step.op in _REDUCTIONS and any(size != 1 for size in sizes):
        return output
    with np.errstate(all="ignore"):
        result = np.asarray(function(*arrays))
    # The width of the floats is not known, so only a result that FP32 holds without rounding is certain.
    if (np.abs(result) < _EXACT_BELOW).all() and (result == result.astype(np.float32)).all():
        return known(result.reshape(sizes).astype(object))
    return output


def _numbers(value: AbstractValue | None) -> Any:
    if value is None or value.contents is None or not value.contents.size:
        return None
    plain = all(isinstance(element, int | float) for element in value.contents.flat)
    return np.array(value.contents.tolist()) if plain else None
