"""`model` nodes, and the portable form of compiled ops."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier

from opserve.errors import InvalidModel, NotFound
from opserve.graph.spec.convert import export_spec
from opserve.graph.value_types import show_type
from opserve_ops.kernels import read_kernels
from support.models import minilm_feeds, minilm_file, oracle, parse
from support.node_cases import node_cases
from support.specs import build, node, port, problems, spec

X = np.array([[1, -2], [3, 4]], np.float32)
HEAD = "(float[batch,2] x) => (float[batch,2] y)"
SCALE = parse(
    "(float[batch,2] x, float k) => (float[batch,2] y, float[batch,2] h) "
    "{ [step] h = Mul(x, k) y = Relu(h) }",
    k=np.float32(2),
)


def serving(**models):
    def resolve(name, version):
        if name not in models:
            raise NotFound(f"There is no model {name!r}.")
        return models[name]

    return resolve


def use(model="m", inputs=None, outputs=None):
    return {
        "model": model,
        "inputs": {"x": "x"} if inputs is None else inputs,
        "outputs": outputs or {"y": "y"},
    }


def test_a_model_used_twice_keeps_apart_from_itself_and_from_the_spec():
    document = spec(
        use(inputs={"x": "h", "k": 10}, outputs={"h": "y"}),
        {**node("Neg", ["k"], "h"), "name": "step"},
        use(outputs={"y": "k"}),
    )
    model = build(document, serving(m=SCALE))
    onnx.checker.check_model(model, full_check=True)
    assert_array_equal(oracle(model, {"x": X})["y"], -10 * np.maximum(2 * X, 0))
    assert [step.name for step in model.graph.node] == ["m/step", "", "step", "m_1/step"]


def test_a_model_used_twice_stores_its_weights_once():
    model = build(spec(use(outputs={"h": "a"}), use(inputs={"x": "a"}, outputs={"h": "y"})), serving(m=SCALE))
    assert len(model.graph.initializer) == 1
    assert_array_equal(oracle(model, {"x": X})["y"], 4 * X)


def test_outputs_that_are_inputs_or_constants():
    stored = parse("(float[N,2] x) => (float[N,2] x, float k) {}", k=np.float32(2))
    model = build(spec(use(outputs={"x": "a", "k": "b"}), node("Mul", ["a", "b"])), serving(m=stored))
    assert_array_equal(oracle(model, {"x": X})["y"], 2 * X)


OLDER = {
    "softmax": parse(f"{HEAD} {{ y = Softmax<axis=0>(x) }}", 11),
    "attributes that became inputs": parse(
        f"{HEAD} {{ a = Clip<min=0.0>(x) y = ReduceMean<axes=[1]>(a) }}", 9
    ),
    "early layer norm": parse(f"{HEAD} {{ y = LayerNormalization(x, s) }}", 14, s=np.float32([1, 2])),
    "unsorted, with other domains": parse(
        f"{HEAD} {{ y = Softmax<axis=0>(b) a = com.microsoft.Gelu(x) b = ai.opserve.AddVectors(a, x) }}", 11
    ),
    "enlarging": parse(f"{HEAD} {{ y = Resize(x, s) }}", 10, s=np.float32([1, 2.6])),
    "newer": parse(f"{HEAD} {{ y = Transpose(x) }}", 25),
}


@pytest.mark.parametrize("stored", OLDER.values(), ids=OLDER)
def test_a_model_of_another_opset_keeps_its_answers(stored):
    model = build(spec(use()), serving(m=stored))
    assert model.opset_import[0].version == 21
    assert_allclose(oracle(model, {"x": X})["y"], oracle(stored, {"x": X})["y"], rtol=1e-6)


@pytest.mark.parametrize(
    "stored",
    [
        parse(f"{HEAD} {{ y = Swish(x) }}", 24),
        parse(f"{HEAD} {{ y = Resize(x, s) }}", 10, s=np.float32([1, 0.6])),
    ],
)
def test_a_model_that_cannot_be_converted_says_which_opset_works(stored):
    opset = stored.opset_import[0].version
    (problem,) = problems(spec(use()), serving(m=stored))
    assert f'set "opset": {opset}' in problem.message
    model = build(spec(use(), opset=opset), serving(m=stored))
    assert_array_equal(oracle(model, {"x": X})["y"], oracle(stored, {"x": X})["y"])


@pytest.mark.parametrize("sample", [60, pytest.param(None, marks=pytest.mark.slow)], ids=["sample", "all"])
def test_onnx_node_cases_keep_their_answers_or_are_refused(sample):
    cases, inlined = node_cases(sample), 0
    for case in cases:
        inputs = json.loads(export_spec(case.model)).get("inputs", [])
        step = use(
            inputs={i["name"]: i["name"] for i in inputs}, outputs={name: name for name in case.expected}
        )
        try:
            model = build(spec(step, inputs=inputs, outputs=list(case.expected)), serving(m=case.model))
        except InvalidModel:
            continue
        case.check(oracle(model, case.feeds))
        inlined += 1
    assert inlined > 0.75 * len(cases)


def test_a_scikit_learn_forest_after_a_scaler():
    features, classes = load_iris(return_X_y=True)
    features = features.astype(np.float32)
    forest = RandomForestClassifier(5, random_state=0).fit(features, classes)
    document = spec(
        node("Scaler", ["x"], "scaled", scale=[0.5], offset=[0]),
        use(inputs={"X": "scaled"}, outputs={"output_label": "y"}),
        inputs=[port("x", shape=["N", 4])],
    )
    model = build(document, serving(m=to_onnx(forest, features[:1])))
    assert_array_equal(oracle(model, {"x": 2 * features})["y"], forest.predict(features))


def test_minilm_takes_the_specs_names_of_dimensions():
    stored = onnx.load(minilm_file("onnx/model_quantized.onnx"))
    feeds = minilm_feeds(np.random.default_rng(0), 9, rows=2)
    step = use(inputs={name: name for name in feeds}, outputs={"last_hidden_state": "y"})
    model = build(spec(step, inputs=[port(name, "INT64", ["N", "L"]) for name in feeds]), serving(m=stored))
    assert show_type(model.graph.output[0].type) == "FP32 [N, L, 384]"
    assert_allclose(oracle(model, feeds)["y"], oracle(stored, feeds)["last_hidden_state"], atol=1e-5)


@pytest.mark.parametrize(
    ("step", "path", "words"),
    [
        (use("other"), "/nodes/0/model", "no model 'other'"),
        (use(inputs={"x": "x", "kk": 1}), "/nodes/0/inputs/kk", "did you mean 'k'?"),
        (use(outputs={"yy": "y"}), "/nodes/0/outputs/yy", "did you mean 'y'?"),
        (use(inputs={}), "/nodes/0", "needs the input 'x' (FP32 [batch, 2])"),
        (use(inputs={"x": "z"}), "/nodes/0/inputs/x", "Nothing is called 'z'"),
        (use(inputs={"x": [[1, 2, 3]]}), "/nodes/0/inputs/x", "takes FP32 [batch, 2] for 'x'"),
        ({**use(), "version": "1"}, "/nodes/0/version", "a whole number"),
    ],
)
def test_faulty_model_nodes(step, path, words):
    (problem,) = problems(spec(step), serving(m=SCALE))
    assert problem.path == path
    assert words in problem.message


def test_without_a_server_there_are_no_models():
    assert "POST /build" in problems(spec(use()))[0].message


def kernel(source):
    return {"source": source, "args": [{"input": 0}, {"output": 0}], "outputs": [{"like": 0}]}


def test_kernels_travel_with_an_inlined_model_and_hide_none_of_its_ops():
    stored = build(spec(node("Own", ["x"], "a"), node("Relu", ["a"]), kernels={"Own": kernel("own")}))
    model = build(spec(use(), kernels={"Relu": kernel("relu")}), serving(m=stored))
    assert [(step.op_type, bool(step.domain)) for step in model.graph.node] == [
        ("Own", True),
        ("Relu", False),
    ]
    assert read_kernels(model)["Own"] == kernel("own")
    assert (
        "Two different kernels"
        in problems(spec(use(), kernels={"Own": kernel("x")}), serving(m=stored))[0].message
    )


COMPILED = {
    "AddVectors": ({"a": X, "b": X.T.copy()}, {}, 1),
    "MeanPool": (
        {"a": np.arange(12, dtype="f").reshape(2, 3, 2), "b": np.array([[1, 1, 0], [1, 0, 0]])},
        {"normalize": 1},
        1,
    ),
    "ImageNormalize": (
        {"a": np.arange(24, dtype="u1").reshape(2, 2, 2, 3)},
        {"mean": [1, 2, 3], "std": [2, 3, 4]},
        1,
    ),
    "SoftmaxTopK": ({"a": X}, {"k": 1}, 2),
}


@pytest.mark.parametrize("opset", [18, 21, 25])
@pytest.mark.parametrize("op", COMPILED)
def test_the_portable_form_runs_without_our_library(op, opset):
    feeds, attributes, count = COMPILED[op]
    inputs = [port(name, array.dtype.name, ["N", *array.shape[1:]]) for name, array in feeds.items()]
    outputs = ["y", "z"][:count]
    document = spec(node(op, list(feeds), outputs, **attributes), inputs=inputs, outputs=outputs, opset=opset)
    compiled, portable = build(document), build(document, portable=True)
    onnx.checker.check_model(portable, full_check=True)
    assert portable.graph.output == compiled.graph.output
    actual = onnxruntime.InferenceSession(portable.SerializeToString()).run(None, feeds)
    for found, expected in zip(actual, oracle(compiled, feeds).values(), strict=True):
        assert_allclose(found, expected, atol=1e-6)


def test_the_portable_form_reaches_subgraphs_and_inlined_models():
    branch = {"nodes": [use(outputs={"y": "t"})], "outputs": ["t"]}
    document = spec(node("If", [True], then_branch=branch, else_branch={"outputs": ["x"]}))
    model = build(document, serving(m=parse(f"{HEAD} {{ y = ai.opserve.AddVectors(x, x) }}")), portable=True)
    assert_array_equal(onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})[0], 2 * X)
