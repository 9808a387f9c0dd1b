"""Ops from the registry, and the text and photo pipelines that are made of them."""

import base64
import io

import numpy as np
import onnx
import pytest
from PIL import Image

from batching.truth import harmless_with_custom_ops as harmless
from batching.truth import merging_is_harmless
from opserve.batching.analysis import analyse_rows
from opserve_ops.kernels import KERNEL_DOMAIN, write_kernels
from support.models import minilm_file, parse

TEXTS = [
    {"text": np.array(t, object)} for t in (["Rain."], ["The cat sat on the mat all day.", "Dogs bark."])
]

PYTHON_OPS = """
import opserve_ops

@opserve_ops.op(inputs=["FP32"], outputs=[{"like": 0}], rowwise=True)
def Cube(x):
    return x ** 3

@opserve_ops.op(inputs=["FP32"], outputs=["FP32"], rowwise=True)
def Doubled(x):
    return x.repeat(2, axis=1)

@opserve_ops.op(inputs=["FP32"], outputs=[{"like": 0}])
def Centred(x):
    return x - x.mean(axis=0)
"""


def text_pipeline(ending, side="Right"):
    """MiniLM between Tokenize and `ending`, which makes `y` from `last_hidden_state`."""
    model = onnx.load(minilm_file())
    around = parse(
        f"""(string[N] text) => (float[N,384] y) {{
            input_ids, attention_mask = ai.opserve.Tokenize(text)  token_type_ids = Mul(input_ids, nought)
            {ending}
        }}""",
        nought=0,
    )
    tokenizer = minilm_file("tokenizer.json").read_text().replace('"Right"', f'"{side}"')
    around.graph.node[0].attribute.append(onnx.helper.make_attribute("tokenizer", tokenizer))
    around.graph.node.extend(model.graph.node)
    around.graph.initializer.extend(model.graph.initializer)
    around.opset_import[0].version = model.opset_import[0].version
    return around


BY_HAND = """
    real = Cast <to=1> (attention_mask)  column = Unsqueeze <axes=[2]> (real)
    kept = Mul(last_hidden_state, column)  total = ReduceSum <axes=[1], keepdims=0> (kept)
    count = ReduceSum <axes=[1]> (real)  y = Div(total, count)
"""
ENDINGS = {
    "y = ai.opserve.MeanPool <normalize=1> (last_hidden_state, attention_mask)": True,
    BY_HAND: True,
    "y = Gather <axis=1> (last_hidden_state, nought)": True,
    "y = ReduceMean <axes=[1], keepdims=0> (last_hidden_state)": False,
    "y = ReduceSum <axes=[1], keepdims=0> (last_hidden_state)": False,
    "end = Constant <value=int64 {-1}> ()  y = Gather <axis=1> (last_hidden_state, end)": False,
    "y = Identity(last_hidden_state)": False,
}


@pytest.mark.parametrize("ending", ENDINGS, ids=range(len(ENDINGS)))
def test_text_passes_only_if_the_padding_is_masked_away(ending):
    model = text_pipeline(ending)
    verdict = analyse_rows(model)
    assert verdict.independent == harmless(model, TEXTS) == ENDINGS[ending], verdict.reason
    assert verdict.independent or "padded to the batch's longest row" in verdict.reason


def test_padding_on_the_left_moves_the_tokens():
    model = text_pipeline(BY_HAND, "Left")
    assert not harmless(model, TEXTS)
    assert "(Tokenize) pads on the left" in analyse_rows(model).reason


@pytest.mark.slow
def test_the_server_merges_a_text_pipeline(server):
    server.upload("rows-encoder", minilm_file().read_bytes())
    tokenizer = minilm_file("tokenizer.json").read_text()
    encoded = {"input_ids": "ids", "attention_mask": "mask", "token_type_ids": "types"}
    spec = {
        "inputs": [{"name": "text", "datatype": "BYTES", "shape": ["N"]}],
        "nodes": [
            {
                "op": "Tokenize",
                "inputs": ["text"],
                "outputs": ["ids", "mask"],
                "attributes": {"tokenizer": tokenizer},
            },
            {"op": "Mul", "inputs": ["ids", 0], "outputs": ["types"]},
            {"model": "rows-encoder", "inputs": encoded, "outputs": {"last_hidden_state": "tokens"}},
            {"op": "MeanPool", "inputs": ["tokens", "mask"], "outputs": ["y"]},
        ],
        "outputs": ["y"],
    }
    server.upload("rows-text", spec)
    for name in ("rows-encoder", "rows-text"):
        batching = server.describe(name)["batching"]
        assert batching["enabled"], batching
        server.http.delete(f"/models/{name}")


def test_a_photo_pipeline():
    rng = np.random.default_rng(0)
    model = parse(
        """(string[N] photo) => (float[N,2] best, int64[N,2] labels) {
            pixels = ai.opserve.DecodeImage <height=8, width=8> (photo)  x = ai.opserve.ImageNormalize(pixels)
            features = Conv(x, w)  row = Reshape(features, flat)
            best, labels = ai.opserve.SoftmaxTopK <k=2> (row)
        }""",
        w=rng.normal(0, 0.1, (2, 3, 3, 3)).astype(np.float32),
        flat=[-1, 72],
    )
    files = [io.BytesIO() for _ in range(3)]
    for number, file in enumerate(files):
        Image.fromarray(rng.integers(0, 256, (10 + number, 12, 3), np.uint8)).save(file, "PNG")
    photos = np.array([base64.b64encode(file.getvalue()).decode() for file in files], object)
    assert analyse_rows(model).independent
    assert harmless(model, [{"photo": photos[:1]}, {"photo": photos[1:]}])


def test_a_rowwise_op_must_get_the_rows_on_its_first_axis():
    model = parse("""(float[N,1] x) => (float[N,1] y) {
        t = Transpose(x)  p, i = ai.opserve.SoftmaxTopK <k=1> (t)  y = Mul(x, p) }""")
    assert not merging_is_harmless(model, [{"x": np.float32([[1]])}, {"x": np.float32([[2]])}])
    assert "(SoftmaxTopK) may compute across the batch axis" in analyse_rows(model).reason


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"rowwise": True}, "Every node keeps"),
        ({}, "is not declared as rowwise"),
        ({"rowwise": True, "outputs": [{"datatype": "FP32", "shape": ["R * 2", 2]}]}, "one row for each"),
        ({"rowwise": True, "outputs": [{"datatype": "FP32", "shape": ["R", "R + 1"]}]}, "one row for each"),
    ],
)
def test_a_kernel_is_taken_at_its_word_unless_its_shapes_disagree(fields, reason):
    model = parse(f"(float[N,4] x) => (float[?,?] y) {{ y = {KERNEL_DOMAIN}.Kernel(x) }}")
    kernel = {
        "source": "__kernel void k(__global const float *x, __global float *y) {}",
        "args": [{"input": 0}, {"output": 0}],
        "inputs": [{"datatype": "FP32", "shape": ["R", 4]}],
        "outputs": [{"like": 0}],
    }
    write_kernels(model, {"Kernel": {**kernel, **fields}})
    assert reason in analyse_rows(model).reason


def test_the_server_follows_python_ops(start_server, tmp_path):
    (tmp_path / "some_ops.py").write_text(PYTHON_OPS)
    server = start_server("--ops", tmp_path / "some_ops.py")
    for op, enabled in {"Cube": True, "Doubled": True, "Centred": False}.items():
        server.upload(
            op, parse(f"(float[N,4] x) => (float[N,?] y) {{ [own] h = user.{op}(x)  y = Relu(h) }}")
        )
        batching = server.describe(op)["batching"]
        assert batching["enabled"] == enabled, batching
    assert "'own' (Centred) is not declared as rowwise" in batching["reason"]
