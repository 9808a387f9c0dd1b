"""Batching rules for ops that keep every element and change the shape. They run in a worker."""

from typing import Any

import numpy as np

from opserve.batching.sizes import (
    Kind,
    Mixing,
    Size,
    as_number,
    floor_divide,
    fresh,
    has,
    is_nonnegative,
    outer_of,
    per_row,
    product,
    quotient,
    varies,
    with_outer,
)
from opserve.batching.step import MICROSOFT, Step, replaced, rule_for
from opserve.batching.values import AbstractValue, Shape, broadcast

_CROSSES_ROWS = "regroups elements in a way that may cross from one row into the next"


def _reshape(step: Step) -> AbstractValue:
    value = step.raw(0)
    target = step.numbers(1, "shape") or []
    if not value.varies and value.shape is None and not any(map(varies, target)):
        return AbstractValue(
            tuple(size if size != 0 and is_nonnegative(size) else fresh() for size in target)
        )
    copies_zero = not step.attribute("allowzero", 0)
    sizes = [as_number(value.dims[i]) if size == 0 and copies_zero else size for i, size in enumerate(target)]
    sizes = [size if size == -1 or is_nonnegative(size) else _maybe_special(size) for size in sizes]
    if -1 in sizes:
        sizes[sizes.index(-1)] = _remainder(value.dims, [size for size in sizes if size != -1])
    return reshaped(value, tuple(sizes))


def _maybe_special(size: Size) -> Size:
    """A computed size could be 0 or -1, which Reshape reads as instructions."""
    return size if varies(size) else fresh()


def _remainder(shape: Shape, others: list[Size]) -> Size:
    total, taken = product(map(as_number, shape)), product(others)
    if has(total, Kind.ROWS) and has(taken, Kind.ROWS):
        return floor_divide(per_row(total), per_row(taken))
    if has(total, Kind.ROWS) and quotient(total, taken) is None:
        raise Mixing(_CROSSES_ROWS)
    return floor_divide(total, taken)


def reshaped(value: AbstractValue, target: Shape) -> AbstractValue:
    """Finds the batch axis' new layout, given that the elements keep their order."""
    axis = AbstractValue(target).axis
    if (value.axis is None) != (axis is None):
        raise Mixing("reshapes to a size that fits only one batch size")
    if value.axis is not None and axis is not None:
        outer = _new_outer(value.dims, value.axis, target, axis)
        target = replaced(target, axis, with_outer(target[axis], outer))
    if _after_padding(value.dims) != _after_padding(target):
        raise Mixing("regroups an axis that is padded to the batch's longest row")
    sizes: Any = target
    return value.rearranged(target, lambda array: array.reshape(sizes))


def _new_outer(source: Shape, source_axis: int, target: Shape, axis: int) -> Size:
    """Either what comes before the row number or what comes after it settles the layout."""
    source_outer, share = outer_of(source[source_axis]), per_row(target[axis])
    outer = quotient(product(source[:source_axis]) * source_outer, product(target[:axis]))
    if outer is None:
        after = per_row(product(source[source_axis:]))
        inner = quotient(after, source_outer * product(target[axis + 1 :]))
        outer = None if inner is None else quotient(share, inner)
    if outer is None or quotient(share, outer) is None:
        raise Mixing(_CROSSES_ROWS)
    return outer


def _after_padding(shape: Shape) -> Size | None:
    """The number of elements at each position of the last padded axis."""
    axes = [axis for axis, size in enumerate(shape) if has(size, Kind.PADDED)]
    return product(map(as_number, shape[axes[-1] + 1 :])) if axes else None


def _flatten(step: Step) -> AbstractValue:
    value = step.raw(0)
    sizes, axis = tuple(map(as_number, value.dims)), step.attribute("axis", 1)
    return reshaped(value, (product(sizes[:axis]), product(sizes[axis:])))


def _squeeze(step: Step) -> AbstractValue:
    value = step.raw(0)
    axes = step.axes(1, value.rank)
    if not axes:
        step.across(value.dims, "drops axes of size 1")
        if not all(isinstance(size, int) for size in value.dims):
            return AbstractValue()
        axes = [axis for axis, size in enumerate(value.dims) if size == 1]
    step.across((value.dims[axis] for axis in axes), "squeezes")
    shape = (size for axis, size in enumerate(value.dims) if axis not in axes)
    return value.rearranged(shape, lambda array: array.squeeze(tuple(axes)))


def _unsqueeze(step: Step) -> AbstractValue:
    value = step.raw(0)
    rank = value.rank + len(step.numbers(1, "axes") or ())
    axes = step.axes(1, rank) or []
    sizes = iter(value.dims)
    shape = [1 if axis in axes else next(sizes) for axis in range(rank)]
    return value.rearranged(shape, lambda array: np.expand_dims(array, axes))


def _transpose(step: Step) -> AbstractValue:
    value = step.raw(0)
    order = step.attribute("perm", range(value.rank)[::-1])
    if sorted(order) != list(range(value.rank)):
        raise Mixing("has a permutation that does not fit its input")
    return value.rearranged((value.dims[axis] for axis in order), lambda array: array.transpose(order))


def _expand(step: Step) -> AbstractValue:
    value = step.raw(0)
    target = list(step.numbers(1) or ())
    if value.axis is not None:  # the target gives the batch axis' size, and the input its layout
        place = value.axis - value.rank
        if -place <= len(target) and target[place] == as_number(value.dims[place]):
            target[place] = 1
    shape: Any = broadcast(value.dims, tuple(target))
    return value.rearranged(shape, lambda array: np.broadcast_to(array, shape))


def _tile(step: Step) -> AbstractValue:
    value = step.raw(0)
    repeats = step.numbers(1) or []
    shape = []
    for size, count in zip(value.dims, repeats, strict=True):
        if count != 1 and has(size, Kind.PADDED):
            step.across([size], "repeats")
        shape.append((with_outer(size, outer_of(size) * count) if has(size, Kind.ROWS) else size) * count)
    return value.rearranged(shape, lambda array: np.tile(array, repeats))


def _blocks(step: Step) -> AbstractValue:
    rows, channels, height, width = step.data(0).dims
    step.across((channels, height, width), "moves blocks")
    side = step.attribute("blocksize")
    if step.op == "DepthToSpace":
        return AbstractValue((rows, floor_divide(channels, side * side), height * side, width * side))
    return AbstractValue(
        (rows, channels * side * side, floor_divide(height, side), floor_divide(width, side))
    )


RULES = {
    **rule_for("Reshape", _reshape),
    **rule_for("Flatten", _flatten),
    **rule_for("Squeeze", _squeeze),
    **rule_for("Unsqueeze", _unsqueeze),
    **rule_for("ExpandDims", _unsqueeze, MICROSOFT),
    **rule_for("Transpose", _transpose),
    **rule_for("Expand", _expand),
    **rule_for("Tile", _tile),
    **rule_for("DepthToSpace SpaceToDepth", _blocks),
}
