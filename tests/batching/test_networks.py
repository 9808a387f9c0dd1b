"""Real networks: as exported, fused by the runtime's optimisers, and quantised."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model

from batching.truth import check_claims, merging_is_harmless
from opserve.batching.analysis import analyse_rows
from support.models import minilm_feeds, minilm_file, parse

rng = np.random.default_rng(0)
SENTENCES = [minilm_feeds(rng, 7, rows) for rows in (1, 3, 2)]
IMAGES = [{"x": rng.normal(0, rows, (rows, 3, 16, 16)).astype(np.float32)} for rows in (1, 3, 2)]


def check_passes(model, requests, *ops):
    assert set(ops) <= {node.op_type for node in model.graph.node}
    verdict = analyse_rows(model)
    assert verdict.independent, verdict.reason
    assert (verdict.batched_inputs, verdict.shared_outputs) == (set(requests[0]), set())
    assert merging_is_harmless(model, requests)
    check_claims(model, requests, verdict.batched_inputs)


def optimised(path, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(path, options)
    return onnx.load(options.optimized_model_filepath)


def test_minilm():
    check_passes(onnx.load(minilm_file()), SENTENCES)


def test_minilm_as_the_runtime_saves_it(tmp_path):
    check_passes(optimised(minilm_file(), tmp_path), SENTENCES, "BiasGelu", "FusedMatMul")


def test_minilm_with_fused_attention():
    model = optimize_model(str(minilm_file()), "bert", num_heads=12, hidden_size=384, opt_level=0).model
    check_passes(model, SENTENCES, "Attention", "EmbedLayerNormalization", "SkipLayerNormalization")


def test_dynamically_quantised_minilm(tmp_path):
    path = minilm_file("onnx/model_quantized.onnx")
    for model in (onnx.load(path), optimised(path, tmp_path)):
        verdict = analyse_rows(model)
        assert not verdict.independent
        assert "quantisation scale" in verdict.reason
        assert verdict.node in {node.name for node in model.graph.node if "DynamicQuantize" in node.op_type}
        assert not merging_is_harmless(model, SENTENCES)


@pytest.fixture
def conv_net(tmp_path):
    """Its Reshape to [-1, 200] keeps rows apart only if every spatial size before it comes out right."""
    shapes = {"w1": (4, 3, 3, 3), "w2": (4, 4, 3, 3), "w3": (4, 4, 2, 2), "w4": (200, 5)}
    model = parse(
        """(float[N,3,16,16] x) => (float[N,5] y) {
            a = Conv <strides=[2,2], pads=[1,1,1,1]> (x, w1)  b = Relu(a)
            c = Conv <auto_pad="SAME_UPPER"> (b, w2)  d = Add(b, c)
            e = MaxPool <kernel_shape=[3,3], strides=[2,2], ceil_mode=1> (d)
            f = ConvTranspose <strides=[2,2]> (e, w3)  g = Resize <mode="linear"> (f, , scales)
            h = AveragePool <kernel_shape=[3,3], strides=[3,3]> (g)  i = Sigmoid(h)
            j = Concat <axis=1> (h, i)  k = Reshape(j, flat)  l = Gemm(k, w4)  y = Softmax(l)
        }""",
        17,
        scales=np.float32([1, 1, 2, 2]),
        flat=[-1, 200],
        **{name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()},
    )
    onnx.save(model, tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def test_a_conv_net(conv_net, tmp_path):
    check_passes(onnx.load(conv_net), IMAGES)
    check_passes(optimised(conv_net, tmp_path), IMAGES, "FusedConv")


@pytest.mark.parametrize(
    ("form", "ops"), [("QDQ", ["QuantizeLinear"]), ("QOperator", ["QLinearConv", "QLinearAdd"])]
)
def test_a_statically_quantised_conv_net(conv_net, tmp_path, form, ops):
    class Calibration(quantization.CalibrationDataReader):
        images = iter(IMAGES[:1])

        def get_next(self):
            return next(self.images, None)

    path = tmp_path / "quantised.onnx"
    quantization.quantize_static(
        conv_net, path, Calibration(), quantization.QuantFormat[form], per_channel=True
    )
    check_passes(onnx.load(path), IMAGES, *ops)


FUSED = {
    "MultiHeadAttention <num_heads=2> (x, x, x)": True,
    "MultiHeadAttention <num_heads=2> (t, t, t)": False,
    "RotaryEmbedding <num_heads=2, rotary_embedding_dim=16> (x, start, angles, angles)": True,
    "RotaryEmbedding <num_heads=2, rotary_embedding_dim=16> (t, start, angles, angles)": False,
    "MatMulNBits <K=32, N=32, bits=4, block_size=32> (x, packed, scales)": True,
    "SkipSimplifiedLayerNormalization (x, x, scales)": True,
    "FastGelu (x, scales)": True,
}


@pytest.mark.parametrize("call", FUSED)
def test_fused_ops_of_language_models(call):
    """`t` has the batch where these ops expect the sequence."""
    result = "Transpose <perm=[1,0,2]> (z)" if "(t" in call else "Identity(z)"
    model = parse(
        f"(float[N,L,32] x) => (float[N,L,32] y) {{ t = Transpose <perm=[1,0,2]> (x)"
        f"  z = com.microsoft.{call}  y = {result} }}",
        start=[0],
        angles=rng.random((9, 8), np.float32),
        packed=rng.integers(0, 256, (32, 1, 16), np.uint8),
        scales=rng.random(32, np.float32),
    )
    requests = [{"x": rng.random((rows, 5, 32), np.float32)} for rows in (1, 3, 2)]
    assert analyse_rows(model).independent == merging_is_harmless(model, requests) == FUSED[call]
    check_claims(model, requests, {"x"})
