"""Convolutions, pools, recurrent layers and attention."""

import base64
import io

import numpy as np
from PIL import Image

from batching.generators.elementwise import SCALE, ZERO
from opserve.batching.step import MICROSOFT, rule_for


def _window(g, spatial, dilates=True):
    """A kernel's sizes, and the attributes that go with it."""
    kernel, padding = g.each(spatial, 1, 2, 3, 3), g.either(None, None, "SAME_UPPER", "SAME_LOWER", "VALID")
    return kernel, {
        "auto_pad": padding,
        "pads": None if padding else [g.either(0, size // 2) for size in kernel * 2],
        "strides": g.maybe(g.each(spatial, 1, 2)),
        "dilations": g.maybe(g.each(spatial, 1, 2)) if dilates and not padding else None,
    }


def _image(g, channels, spatial, last):
    return ["a", *spatial, channels] if last else ["a", channels, *spatial]


def _convolve(g):
    spatial = g.either("c", "cd", "cd", "cde")
    kernel, attributes = _window(g, spatial)
    groups, each = g.either((1, "b"), (1, 16), (2, 3), (16, 1))
    channels, filters = each if groups == 1 else groups * each, groups * g.either(1, 2)
    last = g.either(0, 1) if (g.domain, g.op) == (MICROSOFT, "QLinearConv") else None
    x, w = _image(g, channels, spatial, last), [filters, each, *kernel]
    attributes |= {"group": groups, "channels_last": last}
    if g.op == "ConvInteger":
        return g.call(g.codes(*x), g.codes(*w), g.maybe(ZERO), **attributes)
    if g.op == "QLinearConv":
        kind = g.either(np.uint8, np.int8)
        x, w = g.codes(*x), g.codes(*w, dtype=kind)
        return g.call(x, SCALE, ZERO, w, SCALE, kind(0), SCALE * 200, ZERO, **attributes)
    w = [channels, filters // groups, *kernel] if g.op == "ConvTranspose" else w
    fused = {"activation": "Relu"} if g.domain else {}
    return g.call(g.single(*x), g.single(*w), g.maybe(g.single(filters)), **attributes, **fused)


def _convolve_at_offsets(g):
    groups, kernel = g.either(1, 2), g.either(1, 3)
    x, w = g.real("a", 4, "c", "d"), g.real("m", 4 // groups, kernel, kernel)
    offsets, mask = (g.real("a", count * groups * kernel**2, "c", "d") for count in (2, 1))
    attributes = {"group": groups, "offset_group": groups, "pads": [kernel // 2] * 4}
    return g.call(x, w, offsets, g.maybe(g.real("m")), g.maybe(mask), **attributes)


def _fold_blocks(g):
    rank, stride = g.either(1, 2, 2, 3), g.either(1, 2)
    x = g.single("a", g.either(1, 3) * 2**rank, (2 // stride + 1) ** rank)
    return g.call(x, [4] * rank, [2] * rank, strides=[stride] * rank)


def _pool(g):
    spatial, attributes = g.either("c", "cd", "cd", "cde"), {}
    if "Global" not in g.op:
        dilates = not g.domain and g.opset >= {"MaxPool": 10, "LpPool": 18}.get(g.op, 19)
        kernel, attributes = _window(g, spatial, dilates)
        # A window that is larger than the input crashes the runtime.
        for dim, size, step in zip(spatial, kernel, attributes["dilations"] or [1] * 3, strict=False):
            g.size(dim, least=(size - 1) * step + 1)
        rounds = g.since(18 if g.op == "LpPool" else 10, g.either(0, 1))
        counts = g.either(0, 1) if "Average" in g.op else None
        attributes |= {"kernel_shape": kernel, "ceil_mode": rounds, "count_include_pad": counts}
    last = g.either(0, 1) if g.domain else None
    shape = _image(g, g.either("b", 16), spatial, last)
    if g.domain:
        return g.call(g.codes(*shape), SCALE, ZERO, SCALE, ZERO, channels_last=last, **attributes)
    outputs = g.either(1, 2) if g.op == "MaxPool" and g.opset >= 8 else 1
    return g.call(g.single(*shape), outputs=outputs, **attributes)


def _pool_channels_last(g):
    kernel, attributes = _window(g, "cd")
    return g.call(g.codes(*"acdb"), kernel_shape=kernel, ceil_mode=g.either(0, 1), **attributes)


def _grid_sample(g):
    renamed = g.opset >= 20 and not g.domain
    spatial, places = g.either(("cd", "mn"), ("cde", "mno") if renamed else ("cd", "mn"))
    mode = g.either("nearest", *(("linear", "cubic") if renamed else ("bilinear", "bicubic")))
    x, grid = g.single("a", "b", *spatial), g.single("a", *places, len(spatial))
    padding = g.either("zeros", "border", "reflection")
    return g.call(x, grid, mode=mode, padding_mode=padding, align_corners=g.either(0, 1))


def _recur(g):
    direction, width = g.either("forward", "reverse", "bidirectional"), g.either(2, 5)
    ways, gates = 1 + (direction == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[g.op] * width
    lengths = g.maybe(g.ints("a", high=g.size("t") + 1, dtype=np.int32))
    x, w, r = g.single(*"tak"), g.single(ways, gates, "k"), g.single(ways, gates, width)
    states = [g.maybe(g.single(ways, "a", width)) for _ in range(1 + (g.op == "LSTM"))]
    attributes = {"direction": direction, "hidden_size": width, "clip": g.maybe(1.0)}
    attributes |= {"linear_before_reset": g.either(0, 1)} if g.op == "GRU" else {}
    bias = g.maybe(g.single(ways, 2 * gates))
    return g.call(x, w, r, bias, lengths, *states, outputs=1 + len(states), **attributes)


def _bias(g, keys):
    return g.mask(g.either("a", "a", 1), g.either(1, 2), "q", keys, off=np.float32(-1e4), on=np.float32(0))


def _key_mask(g, keys):
    return g.mask("a", keys, off=np.int32(0), on=np.int32(1))


def _attention(g):
    shared, causal = g.either(1, 2), g.either(0, 0, 1)
    if flat := g.either(True, False):
        query, key, value = (
            g.single("a", "q", 8),
            g.single("a", "k", 4 * shared),
            g.single("a", "k", 3 * shared),
        )
    else:
        query, key, value = (
            g.single("a", 2, "q", 4),
            g.single("a", shared, "k", 4),
            g.single("a", shared, "k", 3),
        )
    attributes = {"is_causal": causal, **({"q_num_heads": 2, "kv_num_heads": shared} if flat else {})}
    if g.either(True, False, False):
        past = g.single("a", shared, "p", 4), g.single("a", shared, "p", 3)
        return g.call(query, key, value, None, *past, outputs=3, **attributes)
    mask = g.either(None, _bias(g, "k"), g.mask("a", 1, "q", "k", off=False, on=True), g.single("q", "k"))
    lengths = g.since(24, g.maybe(g.ints("a", low=1, high=g.size("k") + 1)))
    return g.call(query, key, value, mask, None, None, lengths, **attributes)


def _projecting_attention(g):
    x, w, b = g.single("a", "q", 8), g.single(8, 24), g.single(24)
    mask = g.either(None, _key_mask(g, "q"), g.ints("a", low=1, high=g.size("q") + 1, dtype=np.int32))
    bias = _bias(g, "q") if g.either(True, False, False) else None
    return g.call(x, w, b, mask, None, bias, num_heads=2, unidirectional=g.either(0, 1))


def _multi_head_attention(g):
    query, key, value = g.single("a", "q", 8), g.single("a", "k", 8), g.single("a", "k", 6)
    mask = g.either(None, _key_mask(g, "k"), g.ints("a", low=1, high=g.size("k") + 1, dtype=np.int32))
    return g.call(query, key, value, g.maybe(g.single(22)), mask, g.maybe(_bias(g, "k")), num_heads=2)


def _group_query_attention(g):
    length, past = g.either((3, 0), (1, 4))
    query, key, value = g.single("a", length, 16), g.single("a", length, 8), g.single("a", length, 8)
    caches = [g.single("a", 1, past, 8) if past else None for _ in "kv"]
    last = g.ints("a", low=length - 1, high=length + past, dtype=np.int32)
    total = np.int32(length + past)
    return g.call(query, key, value, *caches, last, total, num_heads=2, kv_num_heads=1, outputs=3)[:1]


def _rotate(g):
    x = g.single(*g.either(["a", "q", 16], ["a", 2, "q", 8]))
    attributes = {"num_heads": 2, "interleaved": g.either(0, 1), "rotary_embedding_dim": 8}
    tables, positions = [g.single(40, 4) for _ in "cs"], g.ints("a", "q", high=40)
    if g.domain:
        return g.call(x, g.either(positions, [1]), *tables, **attributes)
    return g.call(x, *g.either([*tables, positions], [g.single("a", "q", 4) for _ in "cs"]), **attributes)


def _embed(g):
    ids, segments = (g.ints("a", "q", high=high, dtype=np.int32) for high in (6, 2))
    tables = g.single(6, "k"), g.single(20, "k"), g.single(2, "k"), g.single("k"), g.single("k")
    positions = g.maybe(g.ints(g.either("a", 1), "q", dtype=np.int32))
    return g.call(ids, segments, *tables, g.maybe(_key_mask(g, "q")), positions, outputs=2)


def _decode_image(g):
    def photo():
        file = io.BytesIO()
        Image.fromarray(g.rng.integers(0, 256, (*g.each("hw", 3, 8), 3), np.uint8)).save(file, "PNG")
        return base64.b64encode(file.getvalue()).decode()

    return g.call(
        g.tensor("a", lambda shape: np.array([photo() for _ in range(*shape)], object)), height=4, width=4
    )


GENERATORS = {
    **rule_for("Conv ConvInteger ConvTranspose QLinearConv", _convolve),
    **rule_for("FusedConv QLinearConv", _convolve, MICROSOFT),
    **rule_for("DeformConv", _convolve_at_offsets),
    **rule_for("Col2Im", _fold_blocks),
    **rule_for("AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool", _pool),
    **rule_for("QLinearAveragePool QLinearGlobalAveragePool", _pool, MICROSOFT),
    **rule_for("GridSample", _grid_sample),
    **rule_for("GridSample", _grid_sample, MICROSOFT),
    **rule_for("NhwcMaxPool", _pool_channels_last, MICROSOFT),
    **rule_for("GRU LSTM RNN", _recur),
    **rule_for("Attention", _attention),
    **rule_for("Attention", _projecting_attention, MICROSOFT),
    **rule_for("MultiHeadAttention", _multi_head_attention, MICROSOFT),
    **rule_for("GroupQueryAttention", _group_query_attention, MICROSOFT),
    **rule_for("RotaryEmbedding", _rotate),
    **rule_for("RotaryEmbedding", _rotate, MICROSOFT),
    **rule_for("EmbedLayerNormalization", _embed, MICROSOFT),
    **rule_for("ImageNormalize", lambda g: g.call(g.codes(*"abc", 3)), "ai.opserve"),
    **rule_for("DecodeImage", _decode_image, "ai.opserve"),
}
