"""Batching rules for ops that read or write at indices, such as Gather. They run in a worker.

Such an op keeps rows apart if each row's indices stay within that row.
"""

from typing import Any

import numpy as np

from opserve.batching.sizes import ROWS, Kind, Mixing, Size, fresh, has, is_nonnegative
from opserve.batching.step import MICROSOFT, Step, axis_in, replaced, rule_for
from opserve.batching.values import (
    LED_BY_ROW_NUMBERS,
    ROW_NUMBERS,
    AbstractValue,
    Positions,
    Shape,
    check_same_rows,
)


def _gather(step: Step) -> AbstractValue:
    value, indices = step.raw(0), step.raw(1)
    axis = step.axis(value.rank, 0)
    size, shape = value.dims[axis], replaced(value.dims, axis, *indices.dims)
    if not _stays_in_row(indices, size):
        indices.as_data()
        if has(size, Kind.ROWS) or not _skips_padding(indices, size):
            step.across([size], "picks")
    if indices.contents is not None and all(isinstance(i, int) for i in indices.contents.flat):
        places = indices.contents.astype(np.int64)
        return value.rearranged(shape, lambda array: np.take(array, places, axis))
    value.as_data()
    return AbstractValue(shape)


def _stays_in_row(indices: AbstractValue, size: Size) -> bool:
    """Whether these are `row number * length + offset` on an axis of N*length, the offset below length."""
    if indices.positions is None or not indices.leak:
        return False
    stride, below = indices.positions
    return size == ROWS * stride and below is not None and (below == 1 or is_nonnegative(stride - below))


def _skips_padding(indices: AbstractValue, size: Size) -> bool:
    """The first position is never padding, and a Range over the axis keeps each position what it is."""
    if indices.contents is not None:
        return not any(indices.contents.flat)
    return indices.positions == Positions(0, size)


def _gather_quantised(step: Step) -> AbstractValue:
    shape = step.fixed(0).dims
    axis = axis_in(len(shape), step.attribute("gather_axis", 0))
    # Weights may be packed on the last axis, so their shape does not give the width.
    return AbstractValue(replaced((*shape[:-1], fresh()), axis, *step.data(1).dims))


def _check_elementwise_indices(step: Step, value: AbstractValue, indices: AbstractValue) -> None:
    """Off the chosen axis, an index applies at its own coordinates."""
    axis = step.axis(value.rank, 0)
    step.across([value.dims[axis]], "picks")
    check_same_rows(replaced(value.dims, axis), replaced(indices.dims, axis))


def _gather_elements(step: Step) -> AbstractValue:
    _check_elementwise_indices(step, step.data(0), step.data(1))
    return AbstractValue(step.data(1).dims)


def _scatter_elements(step: Step) -> AbstractValue:
    value, indices, updates = step.data(0), step.data(1), step.data(2)
    _check_elementwise_indices(step, value, indices)
    step.across([indices.dims[step.axis(value.rank, 0)]], "writes")
    check_same_rows(indices.dims, updates.dims)
    return AbstractValue(value.dims)


def _picked_shape(step: Step, verb: str) -> Shape:
    """The shape of what coordinates on the last axis of the second input select from the first."""
    value, indices = step.data(0), step.raw(1)
    shared = step.attribute("batch_dims", 0)
    depth: Any = indices.dims[-1]
    check_same_rows(value.dims[:shared], indices.dims[:shared])
    indexed = value.dims[shared : shared + depth]
    own_row = indices.positions == LED_BY_ROW_NUMBERS or (indices.positions == ROW_NUMBERS and depth == 1)
    if own_row and indexed[0] == ROWS:
        # Exporters spread a mask over the attention scores in this way.
        step.across(indexed[1:], verb, maskable=True)
    else:
        indices.as_data()
        step.across(indexed, verb)
    return (*indices.dims[:-1], *value.dims[shared + depth :])


def _gather_nd(step: Step) -> AbstractValue:
    return AbstractValue(_picked_shape(step, "picks"))


def _scatter_nd(step: Step) -> AbstractValue:
    value = step.data(0)
    picked = AbstractValue(_picked_shape(step, "writes"))
    check_same_rows(picked.dims, step.data(2).dims)
    if value.axis is None and picked.axis is not None:
        raise Mixing("writes all rows into one tensor")
    return AbstractValue(value.dims)


def _update_cache(step: Step) -> AbstractValue:
    cache, update = step.data(0).dims, step.data(1).dims
    axis = step.axis(len(cache), -2)
    step.across((cache[axis], update[axis]), "writes")
    check_same_rows(replaced(cache, axis), replaced(update, axis))
    step.aligned([2], cache[0])
    return AbstractValue(cache)


def _select_by_value(step: Step) -> list[AbstractValue]:
    if step.varies:
        raise Mixing("makes the number of results depend on the data")
    return [AbstractValue((step.data(0).rank, fresh()))] if step.op == "NonZero" else []


def _compress(step: Step) -> AbstractValue | list[AbstractValue]:
    value = step.data(0)
    if "axis" not in step.attributes or step.data(1).varies:
        return _select_by_value(step)
    axis = step.axis(value.rank, 0)
    step.across([value.dims[axis]], "picks")
    return AbstractValue(replaced(value.dims, axis, fresh()))


RULES = {
    **rule_for("Gather", _gather),
    **rule_for("GatherBlockQuantized", _gather_quantised, MICROSOFT),
    **rule_for("GatherElements", _gather_elements),
    **rule_for("Scatter ScatterElements", _scatter_elements),
    **rule_for("GatherND", _gather_nd),
    **rule_for("GatherND", _gather_nd, MICROSOFT),
    **rule_for("ScatterND", _scatter_nd),
    **rule_for("TensorScatter", _update_cache),
    **rule_for("NonMaxSuppression NonZero Unique", _select_by_value),
    **rule_for("Compress", _compress),
}
