"""Ops that move, pick or resample elements."""

import numpy as np

from batching.generators.elementwise import SCALE, ZERO
from opserve.batching.step import MICROSOFT, rule_for


def _at(dims, axis, *others):
    axis %= len(dims)
    return [*dims[:axis], *others, *dims[axis + 1 :]]


def _reshape(g):
    dims = g.dims()
    x = g.real(*dims)
    sizes = [g.length(x, int(axis)) for axis in g.either(range(len(dims)), g.rng.permutation(len(dims)))]
    start = g.rng.integers(len(sizes))
    sizes[start : start + g.either(0, 1, 2)] = [g.either([-1], [-1], [0], [1])]
    return g.call(x, g.add("Concat", *sizes, axis=0))


def _squeeze(g):
    dims = g.dims()
    axis = g.axis(dims, 1)
    if g.op == "Squeeze":
        dims.insert(axis % (len(dims) + 1), 1)
    return g.call_with(13, g.real(*dims), axes=[axis])


def _expand(g):
    dims = g.dims()
    shape = g.add("Shape", g.real(*dims))
    return g.call(g.real(*g.broadcastable(dims)), shape)


def _blocks(g):
    if g.op == "SpaceToDepth":
        return g.call(g.real("a", "b", 4, 6), blocksize=2)
    return g.call(g.real("a", 8, "c", "d"), blocksize=2, mode=g.since(11, g.either("DCR", "CRD")))


def _slice(g):
    dims = g.dims()
    axes = g.axes(dims)
    starts = g.each(axes, 0, 0, 0, 1, -1, -(10**9))
    ends = g.each(axes, 1, 2, -1, 10**7, 10**9, 2**31 - 1, 2**63 - 1, -(2**63))
    if g.op == "DynamicSlice":
        return g.call(g.real(*dims), starts, ends, axes)
    steps = {"steps": g.each(axes, 1, 1, 1, 2, -1)} if g.opset >= 10 else {}
    return g.call_with(10, g.real(*dims), starts=starts, ends=ends, axes=axes, **steps)


def _split(g):
    dims = g.dims()
    axis = g.axis(dims)
    x, sizes = g.real(*g.either(dims, _at(dims, axis, 6))), g.maybe([2, 4])
    attributes = {"axis": axis, "num_outputs": None if sizes else g.since(18, 2)}
    return g.call_with(13, x, split=sizes, outputs=2, attributes=attributes)


def _concat(g):
    dims = g.dims()
    axis = g.axis(dims)
    shapes = [dims, *(g.either(dims, _at(dims, axis, "m")) for _ in range(g.either(0, 1, 2)))]
    if g.domain:
        return g.call(SCALE, ZERO, *(v for s in shapes for v in (g.codes(*s), SCALE * 2, ZERO)), axis=axis)
    return g.call(*(g.real(*shape) for shape in shapes), axis=axis)


def _pad(g):
    dims = g.dims()
    axes = g.since(18, g.maybe(g.axes(dims)))
    pads = g.each((axes or dims) * 2, 0, 0, 0, 0, 1, 2, -1)
    mode = g.either("constant", "reflect", "edge", g.since(19, "wrap"))
    if g.opset < 11:
        return g.call(g.real(*dims), pads=pads, mode=mode)
    return g.call(g.real(*dims), pads, g.maybe(g.float(7)), axes, mode=mode)


_COORDINATES = """
    half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_half_pixel_for_nn
    tf_crop_and_resize
"""


def _resize(g):
    dims = g.dims(1, 5)
    x, mode = g.single(*dims), g.either("nearest", "linear", g.since(11, "cubic") or "linear")
    axes = g.since(18, g.maybe(g.axes(dims)))
    # The runtime interpolates only some patterns of axes.
    usual = g.either([-1], [-1, -2], [-2, -3], [-1, -2, -3], range(-5, 0))
    listed = [axis % len(dims) for axis in axes or range(len(dims))]
    scales = [g.either(1, 2, 2, 1.5, g.since(10, 0.5) or 3) if a - len(dims) in usual else 1 for a in listed]
    if g.opset < 11:
        return g.call_with(9, x, scales=np.float32(scales), attributes={"mode": mode})
    coordinates = g.pick(_COORDINATES.split())
    region = np.float32([*g.each(listed, 0, 0, 0, 0.2), *g.each(listed, 1, 1, 1, 0.7, 1.5)])
    attributes = {
        "mode": mode,
        "axes": axes,
        "coordinate_transformation_mode": coordinates,
        "nearest_mode": g.either("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "exclude_outside": g.either(0, 1) if mode == "cubic" else None,
        "antialias": g.since(18, g.either(0, 1)) if mode != "nearest" else None,
    }
    if g.either(True, False):
        return g.call(x, region, np.float32(scales), **attributes)
    sizes = [
        g.length(x, a) if scale == 1 else [int(scale * 4)] for a, scale in zip(listed, scales, strict=True)
    ]
    policy = g.since(18, g.either("stretch", "stretch", "not_larger", "not_smaller"))
    no_scales = None if g.opset >= 13 else np.float32([])
    sizes = g.add("Concat", *sizes, axis=0)
    return g.call(x, region, no_scales, sizes, keep_aspect_ratio_policy=policy, **attributes)


def _crop_or_pad(g):
    dims = g.dims()
    axes = g.axes(dims)
    return g.call(g.single(*dims), g.each(axes, 1, 3, 6), axes=axes)


def _affine_grid(g):
    rank = g.either(2, 3)
    theta = g.single("a", rank, rank + 1)
    size = g.add("Concat", g.length(theta, 0), [2, *g.each(range(rank), 2, 3)], axis=0)
    return g.call(theta, size, align_corners=g.either(0, 1))


def _row_numbers(g, tensor, axis=0):
    return g.add("Range", 0, g.add("Gather", g.add("Shape", tensor), axis), 1)


def _crop_regions(g):
    own = g.opset >= 11 and g.either(True, False)
    x, regions = g.single(*"abcd"), g.single("a" if own else "r", 4, low=0, high=1 if g.domain else 3)
    images = _row_numbers(g, x) if own else g.ints("r", high=g.size("a"), poisonable=False)
    if g.domain:
        return g.call(x, regions, g.add("Cast", images, to=6), np.int32([2, 3]))
    return g.call(x, regions, images, output_height=2, sampling_ratio=2, mode=g.either("avg", "max"))


def _gather(g):
    dims = g.dims()
    x, axis = g.real(*dims), g.axis(dims)
    indices = g.ints(*g.either([], ["m"], ["m", "n"], dims[:1]), high=g.size(dims[axis]))
    own = g.since(11, True) and g.either(False, False, True)
    return g.call(x, _row_numbers(g, x, axis) if own else g.either(indices, indices, 0, -1), axis=axis)


def _gather_quantised(g):
    indices = g.ints(*g.dims(1, 2), high=6)
    return g.call(g.codes(6, 32), indices, g.single(6, 1), bits=8, block_size=32, quantize_axis=1)


def _by_elements(g):
    dims = g.dims()
    axis = g.axis(dims)
    x, shape = g.real(*dims), g.either(dims, _at(dims, axis, "m"))
    indices = g.ints(*shape, high=g.size(dims[axis]))
    if g.op == "GatherElements":
        return g.call(x, indices, axis=axis)
    reduction = g.since(16, g.either("none", "add", "mul", g.since(18, "max")))
    return g.call(x, indices, g.real(*shape), axis=axis, reduction=reduction)


def _coordinates(g, x, dims):
    """Those that stay in their row are led by its number."""
    if g.either(True, False):
        return g.ints("m", 1, high=g.size("a")), ["m", *dims[1:]]
    column = g.add("Reshape", _row_numbers(g, x), [-1, 1])
    return g.add("Concat", column, g.ints("a", 1, high=g.size("b")), axis=1), ["a", *dims[2:]]


def _gather_nd(g):
    dims = g.dims(2, 4)
    x = g.real(*dims)
    if not g.domain and g.since(12, g.either(True, False)):
        return g.call(x, g.ints("a", *g.either([], ["m"]), 1, high=g.size("b")), batch_dims=1)
    return g.call(x, _coordinates(g, x, dims)[0])


def _scatter_nd(g):
    dims = g.dims(2, 4)
    x = g.real(*dims)
    indices, shape = _coordinates(g, x, dims)
    return g.call(x, indices, g.real(*shape), reduction=g.since(16, g.either("none", "add", "mul")))


def _update_cache(g):
    cache, update = g.single("a", "b", 6, "d"), g.single("a", "b", 2, "d")
    return g.call(cache, update, g.maybe(g.ints("a")), mode=g.either("linear", "circular"))


def _compress(g):
    dims = g.dims()
    x, axis = g.real(*dims), g.axis(dims)
    return g.call(x, g.either(g.flags(dims[axis]), [True]), axis=g.either(axis, axis, None))


def _for_any_rank(arguments):
    return lambda g: arguments(g, g.dims())


GENERATORS = {
    **rule_for("Reshape", _reshape),
    **rule_for("Flatten", _for_any_rank(lambda g, dims: g.call(g.real(*dims), axis=g.axis(dims)))),
    **rule_for("Squeeze Unsqueeze", _squeeze),
    **rule_for(
        "Transpose",
        _for_any_rank(lambda g, dims: g.call(g.real(*dims), perm=g.maybe(g.rng.permutation(len(dims))))),
    ),
    **rule_for("Expand", _expand),
    **rule_for("Tile", _for_any_rank(lambda g, dims: g.call(g.real(*dims), g.each(dims, 1, 1, 2, 3)))),
    **rule_for("DepthToSpace SpaceToDepth", _blocks),
    **rule_for("DynamicSlice Slice", _slice),
    **rule_for("Split", _split),
    **rule_for("Concat", _concat),
    **rule_for("QLinearConcat", _concat, MICROSOFT),
    **rule_for("Pad", _pad),
    **rule_for(
        "Pad", _for_any_rank(lambda g, dims: g.call(g.single(*dims), g.each(dims * 2, 0, 0, 1))), MICROSOFT
    ),
    **rule_for(
        "ExpandDims",
        _for_any_rank(lambda g, dims: g.call(g.real(*dims), np.int32(g.axis(dims, 1)))),
        MICROSOFT,
    ),
    **rule_for("Resize Upsample", _resize),
    **rule_for("CenterCropPad", _crop_or_pad),
    **rule_for("Crop", lambda g: g.call(g.single(*"abcd"), border=g.each("ltrb", 0, 1))),
    **rule_for("AffineGrid", _affine_grid),
    **rule_for("RoiAlign", _crop_regions),
    **rule_for("CropAndResize", _crop_regions, MICROSOFT),
    **rule_for("Gather", _gather),
    **rule_for("GatherBlockQuantized", _gather_quantised, MICROSOFT),
    **rule_for("GatherElements Scatter ScatterElements", _by_elements),
    **rule_for("GatherND", _gather_nd),
    **rule_for("GatherND", _gather_nd, MICROSOFT),
    **rule_for("ScatterND", _scatter_nd),
    **rule_for("TensorScatter", _update_cache),
    **rule_for("Compress", _compress),
}
