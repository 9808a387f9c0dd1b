"""Each rewrite by itself, whatever it would gain here. The oracle is the original in the bare runtime."""

from collections import Counter

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime.quantization import QuantType, quantize_dynamic

from opserve.batching.analysis import analyse_rows
from opserve.graph.names import name_nodes
from opserve.optimize import (
    batch_axis,
    image_normalize,
    mean_pool,
    shared_scales,
    softmax_top_k,
    standard_products,
    transformers,
)
from opserve.optimize.editor import Editor
from opserve.optimize.int8_convolutions import Convolutions
from opserve.optimize.int8_products import Products
from support.models import bare_session, minilm_feeds, minilm_file, oracle, parse

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def editor_of(model, *rows):
    def observe(names):
        shown = onnx.ModelProto.FromString(model.SerializeToString())
        given = {port.name for port in shown.graph.output}
        shown.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, set(names) - given))
        return (dict(zip(names, bare_session(shown).run(list(names), row), strict=True)) for row in rows)

    name_nodes(model)
    return Editor(model, "", observe)


def rewritten(rewrite, model, feeds):
    editor = editor_of(model, feeds)
    return editor.finish() if rewrite(editor) else None


def ops_of(model):
    return [node.op_type for node in model.graph.node]


def assert_same(model, original, feeds, tolerance=1e-5):
    answers = oracle(model, feeds)
    for name, expected in oracle(original, feeds).items():
        assert np.linalg.norm(answers[name] - expected) <= tolerance * np.linalg.norm(expected), name


def pooling(floor="count = Clip(total, tiny)", end="y = Identity(mean)", axis=1):
    return parse(
        f"""(float[N, T, W] x, int64[N, T] mask) => (float[N, W] y) {{
            column = Unsqueeze(mask, last)  shape = Shape(x)  wide = Expand(column, shape)
            weights = Cast<to = 1>(wide)  weighted = Mul(weights, x)
            sum = ReduceSum<keepdims = 0>(weighted, axes)  total = ReduceSum<keepdims = 0>(weights, axes)
            {floor}  mean = Div(sum, count)  {end} }}""",
        last=[-1], axes=[axis], tiny=np.float32(1e-9), tinier=np.float32(1e-12), two=np.float32(2),
    )  # fmt: skip


NORMALIZED = "length = ReduceL2(mean, last)  safe = Max(length, tinier)  y = Div(mean, safe)"
TOKENS = {"x": floats(3, 4, 4), "mask": np.array([[1, 1, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]])}


@pytest.mark.parametrize(
    ("end", "ops"), [("y = Relu(mean)", ["MeanPool", "Relu"]), (NORMALIZED, ["MeanPool"])]
)
def test_mean_pooling(end, ops):
    result = rewritten(mean_pool.rewrite, original := pooling(end=end), TOKENS)
    assert ops_of(result) == ops
    assert_same(result, original, TOKENS)


@pytest.mark.parametrize(
    "changes",
    [
        {"floor": "count = Identity(total)"},
        {"floor": "count = Clip(total, two)"},
        {"floor": "count = Clip(total, tiny, two)"},
        {"axis": 2},
    ],
)
def test_other_means_are_left(changes):
    assert rewritten(mean_pool.rewrite, pooling(**changes), TOKENS) is None


@pytest.mark.parametrize(
    ("softmax", "top", "more", "fits"),
    [
        ("", "", "", True),
        ("<axis = 0>", "", "", False),
        ("", "<largest = 0>", "", False),
        ("", "", ", p", False),
    ],
)
def test_softmax_with_top_k(softmax, top, more, fits):
    original = parse(
        f"(float[N, 9] x) => (y, at{more}) {{ p = Softmax{softmax}(x)  y, at = TopK{top}(p, k) }}", k=[3]
    )
    result = rewritten(softmax_top_k.rewrite, original, feeds := {"x": floats(4, 9)})
    assert (result and ops_of(result)) == (["SoftmaxTopK"] if fits else None)
    assert_same(result or original, original, feeds)


@pytest.mark.parametrize(
    ("nodes", "ops"),
    [
        ("f = Cast<to = 1>(x)  a = Div(f, full)  b = Sub(a, last)  c = Div(b, last)  y = PLANAR(c)", []),
        ("t = PLANAR(x)  f = Cast<to = 1>(t)  a = Mul(first, f)  y = Add(a, first)", []),
        ("t = PLANAR(x)  f = Cast<to = 1>(t)  y = Mul(f, last)", ["Mul"]),  # by column, and not by channel
        ("t = PLANAR(x)  f = Cast<to = 1>(t)  y = Sub(full, f)", ["Sub"]),
    ],
)
def test_image_normalisation(nodes, ops):
    nodes = nodes.replace("PLANAR", "Transpose<perm = [0, 3, 1, 2]>")
    constants = {"full": np.float32(255), "last": floats(3), "first": floats(1, 3, 1, 1)}
    original = parse(f"(uint8[N, 3, 3, 3] x) => (y) {{ {nodes} }}", **constants)
    result = rewritten(
        image_normalize.rewrite, original, feeds := {"x": rng.integers(0, 256, (2, 3, 3, 3), "u1")}
    )
    assert ops_of(result) == ["ImageNormalize", *ops]
    assert_same(result, original, feeds)


def test_a_fixed_export_gets_a_batch_axis():
    original = parse(
        """(float[1, 2, 2, 2] x) => (float[1, 5] y) {
            large = Resize(x, , , sizes)  tokens = Reshape(large, split)
            all = Concat<axis = 1>(first, tokens)  heads = Reshape(all, folded)
            shares = Softmax(heads)  flat = Reshape(shares, row)  y = MatMul(flat, w) }""",
        sizes=[1, 2, 4, 4], split=[1, 4, 8], first=floats(1, 1, 8), folded=[10, 4],
        row=[1, -1], w=floats(40, 5),
    )  # fmt: skip
    x = floats(3, 2, 2, 2)
    result = rewritten(batch_axis.rewrite, original, {"x": x[:1]})
    assert analyse_rows(result).independent
    alone = [oracle(original, {"x": row[None]})["y"][0] for row in x]
    assert_allclose(oracle(result, {"x": x})["y"], alone, rtol=1e-4, atol=1e-6)


def test_attention_and_layers_are_fused_in_a_real_transformer():
    original, feeds = onnx.load(minilm_file()), minilm_feeds(rng, 9, rows=2)
    feeds["attention_mask"][1, 5:] = 0
    result = rewritten(
        transformers.fuse_layers, rewritten(transformers.fuse_attention, original, feeds), feeds
    )
    counts = Counter(ops_of(result))
    assert (counts["MultiHeadAttention"], counts["SkipLayerNormalization"], counts["BiasGelu"]) == (6, 12, 6)
    assert list(result.graph.input) == list(original.graph.input)
    assert_same(result, original, feeds)


def network(opset=17):
    return parse(
        """(float[N, 3, 8, 8] x) => (float[N, 20] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, k1, c1)  b = Relu(a)  c = Conv<pads = [1, 1, 1, 1]>(b, k2)
            d = Add(b, c)  flat = Flatten(d)  e = MatMul(flat, w1)  f = Add(b1, e)  g = Relu(f)
            y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(g, w2, b2) }""",
        opset, k1=floats(4, 3, 3, 3), c1=floats(4), k2=floats(4, 4, 3, 3), w1=floats(256, 33),
        b1=100 * floats(33), w2=floats(20, 33), b2=100 * floats(1, 20),
    )  # fmt: skip


def quantized(kind, model, rows):
    layers = kind(editor := editor_of(model, *rows))
    layers.rewrite(editor, layers.layers)
    return editor.finish()


@pytest.mark.parametrize("opset", [11, 21])
def test_products_in_int8_and_their_standard_form(opset):
    original, feeds = network(opset), {"x": floats(5, 3, 8, 8)}
    result = quantized(Products, original, [{"x": floats(20, 3, 8, 8)}])
    assert ops_of(result)[-3:] == ["Int8MatMul", "Relu", "Int8MatMul"]
    assert_same(result, original, feeds, 0.03)
    standard = rewritten(standard_products.rewrite, result, feeds)
    assert {node.domain for node in standard.graph.node} == {""}
    assert_same(standard, result, feeds, 1e-3)
    assert analyse_rows(result).independent
    assert analyse_rows(standard).independent


def test_a_loud_channel_does_not_drown_the_others():
    x, w = floats(50, 64), floats(64, 32)
    x[:, 0], w[0] = 1000 * x[:, 0], w[0] / 1000
    original = parse("(float[N, 64] x) => (y) { y = MatMul(x, w) }", w=w)
    assert_same(quantized(Products, original, [{"x": x[:25]}]), original, {"x": x[25:]}, 0.03)


def test_convolutions_get_fixed_scales_and_weights_that_cannot_saturate():
    original, x = network(), floats(5, 3, 8, 8)
    result = quantized(Convolutions, original, [{"x": floats(4, 3, 8, 8)} for _ in range(4)])
    weights = [onnx.numpy_helper.to_array(t) for t in result.graph.initializer if len(t.dims) == 4]
    assert [(each.dtype, np.abs(each).max()) for each in weights] == [(np.int8, 64)] * 2
    assert_same(result, original, {"x": x}, 0.1)
    assert_array_equal(oracle(result, {"x": x})["y"][:2], oracle(result, {"x": x[:2]})["y"])


@pytest.mark.parametrize("is_fused", [False, True])
def test_dynamic_quantisation_is_taken_out(tmp_path, is_fused):
    original, file, feeds = network(), tmp_path / "dynamic.onnx", {"x": floats(5, 3, 8, 8)}
    original.graph.node[-1].ClearField("attribute")
    original.graph.node[-1].attribute.append(onnx.helper.make_attribute("transB", 1))
    quantize_dynamic(original, file, weight_type=QuantType.QUInt8)
    dynamic = onnx.load(file)
    if is_fused:
        codes, zero = rng.integers(0, 256, (16, 16), "u1"), np.uint8(120)
        graph = (
            "(float[N, 16] x) => (float[N, 16] y) { y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z, b) }"
        )
        original = dynamic = parse(graph, w=codes, s=np.float32(0.1), z=zero, b=floats(16))
        feeds = {"x": floats(5, 16)}
    assert not analyse_rows(dynamic).independent
    result = rewritten(shared_scales.rewrite, dynamic, feeds)
    assert analyse_rows(result).independent
    assert_same(result, original, feeds, 0.03)
