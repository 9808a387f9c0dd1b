"""Batching rules for ops that cut, join or extend tensors along an axis. They run in a worker."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve.batching.sizes import (
    ROWS,
    Kind,
    Mixing,
    Size,
    as_number,
    derive,
    floor_divide,
    has,
    is_nonnegative,
    pads_only_at_end,
    quotient,
    varies,
)
from opserve.batching.step import MICROSOFT, Step, replaced, rule_for
from opserve.batching.values import (
    LED_BY_ROW_NUMBERS,
    ROW_NUMBERS,
    AbstractValue,
    Shape,
    broadcast,
    check_same_rows,
    is_small,
    known,
)

_LARGEST = (2**31 - 1, 2**63 - 1)
# Exporters write "to the end" as any huge number, such as 1,000,000,000. An axis of that length would
# take gigabytes, and a batch has at most 4 MiB of input, so its rows are fewer still.
_BEYOND_ANY_AXIS = 2**29
_BEYOND_ANY_BATCH = 9_000_000


def _slice(step: Step) -> AbstractValue:
    value = step.raw(0)
    starts, ends = step.numbers(1, "starts") or [], step.numbers(2, "ends") or []
    axes = step.axes(3, value.rank) or range(len(starts))
    strides = step.numbers(4) or [1] * len(starts)
    shape, cuts = list(value.dims), [slice(None)] * value.rank
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        size = shape[axis]
        if isinstance(size, int) and all(isinstance(number, int) for number in (start, end, stride)):
            # Going backwards, the runtime clamps the start and takes the largest integer for the front.
            cuts[axis] = slice(max(start, -size), None if end in _LARGEST else end, stride)
            shape[axis] = len(range(size)[cuts[axis]])
        else:
            shape[axis] = _cut_size(step, size, start, end, stride)
            if value.contents is not None:
                value = value.as_data().same_shape()
    return value.rearranged(shape, lambda array: array[tuple(cuts)])


def _cut_size(step: Step, size: Size, start: Size, end: Size, stride: Size) -> Size:
    beyond = _BEYOND_ANY_BATCH if size == ROWS else _BEYOND_ANY_AXIS
    to_the_end = end == as_number(size) or (isinstance(end, int) and end >= beyond)
    if stride == 1 and isinstance(start, int) and start <= -beyond:
        start = 0
    if start == 0 and stride == 1 and to_the_end:
        return size
    # Padding comes last, so it does not move what is counted from the front.
    from_front = isinstance(start, int) and start >= 0 and stride == 1 and is_nonnegative(end)
    if not pads_only_at_end(size) or not (from_front and (to_the_end or end == 1 or varies(end))):
        step.across([size], "slices")
    if has(end, Kind.ROWS) or varies(start) or varies(stride) or (varies(end) and not from_front):
        raise Mixing("slices at a place that depends on the batch")
    if stride == 1 and ((start, end) == (0, 1) or (start == -1 and to_the_end)):
        return 1
    if start == 0 and stride == 1 and is_nonnegative(end):
        return end if is_nonnegative(size - end) else derive("minimum", size, end)
    return derive("slice", size, start, end, stride)


def _split(step: Step) -> list[AbstractValue]:
    value = step.raw(0)
    axis = step.axis(value.rank, 0)
    step.across([value.dims[axis]], "splits")
    sizes = step.numbers(1, "split") or _even_parts(value.dims[axis], step.output_count)
    if any(map(varies, sizes)):
        raise Mixing("splits at a place that depends on the batch")
    if value.contents is not None and all(isinstance(size, int) for size in sizes):
        return [known(part) for part in np.split(value.contents, np.cumsum(sizes)[:-1], axis)]
    return [AbstractValue(replaced(value.as_data().dims, axis, size)) for size in sizes]


def _even_parts(size: Size, count: int) -> list[Any]:
    if (part := quotient(size, count)) is not None:
        return [part] * count
    part = floor_divide(size + count - 1, count)
    return [part] * (count - 1) + [size - part * (count - 1)]


def _concat(step: Step) -> AbstractValue:
    values = [step.raw(index) for index in step.given()]
    axis = step.axis(values[0].rank, 0)
    shape = joined_shape(step, values, axis)
    if is_small(shape) and any(value.contents is not None for value in values):
        parts: Any = [value.elements() for value in values]
        return known(np.concatenate(parts, axis))
    first = values[0]
    leads = first.positions == ROW_NUMBERS and axis == first.rank - 1 and first.dims[axis] == 1
    for value in values[leads:]:
        value.as_data()
    return AbstractValue(shape, positions=LED_BY_ROW_NUMBERS if leads else None)


def joined_shape(step: Step, values: Sequence[AbstractValue], axis: int) -> Shape:
    lengths = [value.dims[axis] for value in values]
    step.across(lengths if len(lengths) > 1 else (), "joins")
    others = [replaced(value.dims, axis, 1) for value in values]
    check_same_rows(*others)
    return replaced(broadcast(*others), axis, sum(lengths))


def _quantised_concat(step: Step) -> AbstractValue:
    values = [step.data(index) for index in range(2, step.input_count, 3)]
    return AbstractValue(joined_shape(step, values, step.axis(values[0].rank, 0)))


def _pad(step: Step) -> AbstractValue:
    shape = list(step.data(0).dims)
    pads = step.numbers(1, "pads") or []
    axes = step.axes(3, len(shape)) or range(len(shape))
    if any(map(varies, pads)):
        raise Mixing("pads by an amount that depends on the batch")
    # The optimiser moves such a Pad past a Transpose as if its axes were in order, and so pads other ones.
    if step.varies and any(pads) and len(axes) == len(shape) and list(axes) != sorted(axes):
        raise Mixing("lists all of its axes out of order, so the runtime may pad the batch axis")
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if (before, after) != (0, 0):
            step.across([shape[axis]], "pads")
            shape[axis] += before + after
    return AbstractValue(tuple(shape))


RULES = {
    **rule_for("DynamicSlice Slice", _slice),
    **rule_for("Split", _split),
    **rule_for("Concat", _concat),
    **rule_for("QLinearConcat", _quantised_concat, MICROSOFT),
    **rule_for("Pad", _pad),
    **rule_for("Pad", _pad, MICROSOFT),
}
