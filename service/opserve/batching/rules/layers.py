"""Batching rules for convolutions, pools, recurrent layers and attention. They run in a worker.

These ops define which of their axes is the batch.
"""

from collections.abc import Sequence
from functools import partial

from opserve.batching.masks import has_finite_padding, may_outweigh_a_mask
from opserve.batching.sizes import Mixing, Size, derive, floor_divide, fresh, product, varies
from opserve.batching.step import MICROSOFT, Step, rule_for
from opserve.batching.values import AbstractValue, Shape, broadcast


def _has_channels_last(step: Step) -> bool:
    return step.op == "NhwcMaxPool" or bool(step.attribute("channels_last", 0))


def _image(step: Step, verb: str) -> tuple[Size, Size, Shape]:
    """The first input's samples, channels and spatial sizes."""
    samples, *rest = step.data(0).dims
    step.across(rest, verb)
    if _has_channels_last(step):
        return samples, rest[-1], tuple(rest[:-1])
    return samples, rest[0], tuple(rest[1:])


def _as_image(step: Step, samples: Size, channels: Size, spatial: Sequence[Size]) -> AbstractValue:
    last = _has_channels_last(step)
    return AbstractValue((samples, *spatial, channels) if last else (samples, channels, *spatial))


def _windows(step: Step, spatial: Shape, kernel: Sequence[Size]) -> list[Size]:
    """The output's spatial sizes."""
    rank, mode = len(spatial), step.attribute("auto_pad", b"NOTSET")
    strides, dilations = (step.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (mode == b"NOTSET" and step.attribute("pads")) or [0] * 2 * rank
    sizes: list[Size] = []
    for axis, (size, stride) in enumerate(zip(spatial, strides, strict=True)):
        reach, padding = (kernel[axis] - 1) * dilations[axis] + 1, pads[axis] + pads[axis + rank]
        if step.op == "ConvTranspose":
            extra = (step.attribute("output_padding") or [0] * rank)[axis]
            sizes.append(fresh() if b"SAME" in mode else (size - 1) * stride + extra + reach - padding)
        elif b"SAME" in mode:
            sizes.append(floor_divide(size + stride - 1, stride) if reach == kernel[axis] else fresh())
        else:
            sizes.append(_window_count(step, size, reach, stride, (pads[axis], padding)))
    return sizes


def _window_count(step: Step, size: Size, reach: Size, stride: int, pads: tuple[int, int]) -> Size:
    before, total = pads
    span = size + total - reach
    if not isinstance(span, int) or not isinstance(size, int):
        unchanged = stride == 1 and span + 1 == size
        return size if unchanged else derive("windows", span, stride, before, step.attribute("ceil_mode", 0))
    if not step.attribute("ceil_mode", 0):
        return span // stride + 1 if span >= 0 else fresh()
    count = -(-span // stride) + 1
    return count - 1 if (count - 1) * stride >= size + before else count


def _convolve(step: Step, weights: int = 1) -> AbstractValue:
    samples, _, spatial = _image(step, "convolves")
    filters, per_group, *kernel = step.fixed(weights).dims
    if step.op == "ConvTranspose":
        sizes = step.attribute("output_shape", [])[-len(spatial) :] or _windows(step, spatial, kernel)
        return AbstractValue((samples, per_group * step.attribute("group", 1), *sizes))
    result = _as_image(step, samples, filters, _windows(step, spatial, kernel))
    return (
        AbstractValue(broadcast(result.dims, step.data(3).dims))
        if step.op == "FusedConv" and step.has(3)
        else result
    )


def _convolve_at_offsets(step: Step) -> AbstractValue:
    samples, _, _ = _image(step, "convolves")
    step.aligned([2, 4], samples)
    step.across(step.data(2).dims[1:], "convolves")
    return AbstractValue((samples, step.fixed(1).dims[0], *step.data(2).dims[2:]))


def _fold_blocks(step: Step) -> AbstractValue:
    samples, columns, _ = _image(step, "adds blocks up")
    image, block = step.numbers(1) or [], step.numbers(2) or []
    if any(map(varies, image + block)):
        raise Mixing("makes an image whose size depends on the batch")
    return AbstractValue((samples, floor_divide(columns, product(block)), *image))


def _pool(step: Step) -> AbstractValue:
    """MaxPool's second output has no rule, because its indices count from the start of the batch."""
    samples, channels, spatial = _image(step, "pools")
    kernel = step.attribute("kernel_shape")
    return _as_image(
        step, samples, channels, _windows(step, spatial, kernel) if kernel else [1] * len(spatial)
    )


def _grid_sample(step: Step) -> AbstractValue:
    samples, channels, _ = _image(step, "samples")
    step.aligned([1], samples)
    return AbstractValue((samples, channels, *step.data(1).dims[1:-1]))


def _recur(step: Step) -> list[AbstractValue]:
    batch_first = step.attribute("layout", 0)
    first, second, features = step.data(0).dims
    samples, length = (first, second) if batch_first else (second, first)
    step.across((length, features), "carries state")
    step.aligned([4], samples)
    step.aligned([5, 6], samples, 0 if batch_first else 1)
    directions, width = 2 if step.attribute("direction") == b"bidirectional" else 1, step.fixed(2).dims[-1]
    state = AbstractValue((samples, directions, width) if batch_first else (directions, samples, width))
    states = (samples, length, directions, width) if batch_first else (length, directions, samples, width)
    return [AbstractValue(states), state, state]


def _attend(step: Step, per_sample: Sequence[int], bias: int, mask: int) -> Shape:
    """Checks an attention op's inputs, and returns the query's shape."""
    samples, *rest = step.data(0).dims
    masked = any(step.has(index) and step.data(index).masked for index in (bias, mask))
    others = [value for index, value in enumerate(step.inputs) if value and index != bias]
    masked &= has_finite_padding(others) and not any(map(may_outweigh_a_mask, others))
    step.across(rest, "attends", maskable=masked)
    for index in filter(step.has, per_sample):
        step.across(step.data(index).dims[1:], "attends", maskable=masked)
    step.aligned(per_sample, samples)
    if step.has(bias):
        step.aligned([bias] if step.data(bias).rank == 4 else [], samples, or_one=True)
        step.across(step.data(bias).dims[-3:], "attends", maskable=True)
    return (samples, *rest)


def _caches(samples: Size) -> list[AbstractValue]:
    """The keys, values and scores that an attention op can also give."""
    return [AbstractValue((samples, fresh(), fresh(), fresh())) for _ in range(3)]


def _attention(step: Step) -> list[AbstractValue]:
    query = _attend(step, (1, 2, 4, 5, 6), bias=3, mask=6)
    if step.attribute("is_causal") and step.has(6):  # the last query is then lined up with the last key
        step.across(query[1:], "counts positions from the end")
    width = step.data(2).dims[-1]
    if len(query) == 3:
        width = floor_divide(width * step.attribute("q_num_heads"), step.attribute("kv_num_heads"))
    return [AbstractValue((*query[:-1], width)), *_caches(query[0])]


def _projecting_attention(step: Step) -> AbstractValue:
    query = _attend(step, [3], bias=5, mask=3)
    widths = step.attribute("qkv_hidden_sizes") or [floor_divide(step.fixed(1).dims[1], 3)]
    return AbstractValue((*query[:2], widths[-1]))


def _multi_head_attention(step: Step) -> list[AbstractValue]:
    query = _attend(step, (1, 2, 4, 6, 7), bias=5, mask=4)
    width = step.data(2).dims[-1] if step.has(2) and step.data(2).rank == 3 else fresh()
    return [AbstractValue((*query[:2], width)), *_caches(query[0])]


def _group_query_attention(step: Step) -> list[AbstractValue]:
    query = _attend(step, (1, 2, 3, 4, 5, 9), bias=10, mask=5)
    heads, shared_heads = step.attribute("num_heads"), step.attribute("kv_num_heads")
    width = query[2] if step.has(1) else floor_divide(query[2] * heads, heads + 2 * shared_heads)
    return [AbstractValue((*query[:2], width)), *_caches(query[0])]


def _rotate(step: Step, positions: int) -> AbstractValue:
    shape = step.data(0).dims
    step.across(shape[-1:], "rotates")
    if AbstractValue(shape).axis:
        step.across(shape, "rotates")
    if not step.has(positions):
        step.aligned([1, 2], shape[0])
    elif step.data(positions).shape != (1,):
        step.aligned([positions], shape[0])
    else:
        step.fixed(positions)
    return AbstractValue(shape)


def _embed(step: Step) -> list[AbstractValue]:
    samples, length = step.data(0).dims
    if step.data(0).axis:
        step.across([length], "numbers positions")
    step.aligned([1, 7], samples)
    step.aligned([8], samples, or_one=True)
    embedded = AbstractValue((samples, length, step.fixed(2).dims[1]))
    return [embedded, AbstractValue((samples,)), embedded]


RULES = {
    **rule_for("Conv ConvInteger ConvTranspose", _convolve),
    **rule_for("DeformConv", _convolve_at_offsets),
    **rule_for("Col2Im", _fold_blocks),
    **rule_for("FusedConv", _convolve, MICROSOFT),
    **rule_for("QLinearConv", partial(_convolve, weights=3)),
    **rule_for("QLinearConv", partial(_convolve, weights=3), MICROSOFT),
    **rule_for("AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool", _pool),
    **rule_for("NhwcMaxPool QLinearAveragePool QLinearGlobalAveragePool", _pool, MICROSOFT),
    **rule_for("GridSample", _grid_sample),
    **rule_for("GridSample", _grid_sample, MICROSOFT),
    **rule_for("GRU LSTM RNN", _recur),
    **rule_for("Attention", _attention),
    **rule_for("Attention", _projecting_attention, MICROSOFT),
    **rule_for("MultiHeadAttention", _multi_head_attention, MICROSOFT),
    **rule_for("GroupQueryAttention", _group_query_attention, MICROSOFT),
    **rule_for("RotaryEmbedding", partial(_rotate, positions=3)),
    **rule_for("RotaryEmbedding", partial(_rotate, positions=1), MICROSOFT),
    **rule_for("EmbedLayerNormalization", _embed, MICROSOFT),
}
