"""Batching rules for ops that resample or crop images. They run in a worker."""

import math
from typing import Any

import numpy as np

from opserve.batching.sizes import ROWS, Mixing, Size, as_number, fresh, varies
from opserve.batching.step import MICROSOFT, Step, axis_in, rule_for
from opserve.batching.values import ROW_NUMBERS, AbstractValue, Real


def _resize(step: Step) -> AbstractValue:
    source = step.data(0).dims
    shape, rank = list(source), len(source)
    axes = [axis_in(rank, axis) for axis in step.attribute("axes", range(rank))]
    scales_at = 2 if step.op == "Resize" and step.opset >= 11 else 1
    scales, sizes = step.numbers(scales_at, "scales"), step.numbers(3)
    stretches = step.attribute("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    cropped = _cropped_axes(step, axes)
    for axis, wanted in zip(axes, sizes or scales or (), strict=True):
        if wanted == (as_number(shape[axis]) if sizes else 1) and stretches and axis not in cropped:
            continue
        step.across([shape[axis]], "interpolates")
        if varies(wanted.size if isinstance(wanted, Real) else wanted):
            raise Mixing("resizes to a size that depends on the batch")
        if sizes:
            shape[axis] = wanted if stretches else fresh()
        else:
            shape[axis] = fresh() if axis in cropped else _scaled(shape[axis], wanted)
    if step.attribute("mode", b"nearest") != b"nearest":
        # The runtime blends neighbours even on an axis whose scale is 1, and a weight of 0 passes a NaN on.
        # Only the first axis of four or more is spared in every layout that its optimiser may choose.
        step.across(source[1:] if rank > 3 else source, "can carry a NaN or an infinity")
    return AbstractValue(tuple(shape))


def _cropped_axes(step: Step, axes: list[int]) -> set[int]:
    if step.attribute("coordinate_transformation_mode") != b"tf_crop_and_resize":
        return set()
    region = step.numbers(1) or []
    limits = zip(axes, region[: len(axes)], region[len(axes) :], strict=True)
    return {axis for axis, start, end in limits if (start, end) != (0, 1)}


def _scaled(size: Size, scale: object) -> Size:
    if isinstance(scale, float) and scale.is_integer():
        return size * int(scale)
    if isinstance(scale, float) and isinstance(size, int):
        return math.floor(np.float32(size) * np.float32(scale))
    return fresh()


def _fixed_sizes(sizes: list[Any]) -> list[Size]:
    if any(map(varies, sizes)):
        raise Mixing("resizes to a size that depends on the batch")
    return sizes


def _crop_or_pad(step: Step) -> AbstractValue:
    shape = list(step.data(0).dims)
    axes = step.attribute("axes", range(len(shape)))
    for axis, wanted in zip(axes, step.numbers(1) or (), strict=True):
        if wanted != as_number(shape[axis]):
            step.across([shape[axis]], "crops or pads")
            [shape[axis]] = _fixed_sizes([wanted])
    return AbstractValue(tuple(shape))


def _crop_borders(step: Step) -> AbstractValue:
    samples, channels, *spatial = step.data(0).dims
    step.across(spatial, "crops")
    return AbstractValue((samples, channels, fresh(), fresh()))


def _affine_grid(step: Step) -> AbstractValue:
    samples, *matrix = step.data(0).dims
    step.across(matrix, "transforms")
    count, _, *spatial = step.numbers(1) or []
    if count != as_number(samples):
        raise Mixing("makes a number of grids that is not the batch size")
    return AbstractValue((samples, *_fixed_sizes(spatial), len(spatial)))


def _crop_regions(step: Step) -> AbstractValue:
    """Each region names the image that it is cut from, which must be that of its own row."""
    samples, channels, *spatial = step.data(0).dims
    step.across((channels, *spatial), "crops")
    regions, corners = step.data(1).dims
    step.across([corners], "crops")
    if not (samples == regions == ROWS and step.raw(2).positions == ROW_NUMBERS):
        step.across([samples], "picks images")
        step.aligned([2], regions)
    if step.op == "CropAndResize":
        return AbstractValue((regions, channels, *_fixed_sizes(step.numbers(3) or [])))
    return AbstractValue(
        (regions, channels, *(step.attribute(f"output_{n}", 1) for n in ("height", "width")))
    )


RULES = {
    **rule_for("Resize Upsample", _resize),
    **rule_for("CenterCropPad", _crop_or_pad),
    **rule_for("Crop", _crop_borders),
    **rule_for("AffineGrid", _affine_grid),
    **rule_for("RoiAlign", _crop_regions),
    **rule_for("CropAndResize", _crop_regions, MICROSOFT),
}
