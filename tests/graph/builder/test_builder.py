"""The fluent builder, against NumPy and ONNX's reference evaluator."""

import operator
import subprocess
import sys

import hypothesis.strategies as st
import numpy as np
import onnx
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

from opserve.errors import InvalidModel
from opserve.graph.builder.graph import Graph
from support.models import oracle, parse
from support.specs import build, node, spec

X = np.array([[1, -2], [3, 4], [-5, 7]], np.float32)


def start(datatype="FP32"):
    g = Graph()
    return g, g.input("x", datatype, ["N", 2])


def evaluate(ref, x=X, **feeds):
    ref.assign_to("result")
    return oracle(ref.graph.to_onnx(), {"x": x, **feeds})["result"]


def test_a_chain_of_calls():
    g, x = start()
    weights = [[1.0, 0.0], [0.5, 2.0]]
    y = (x @ g.constant(weights)).apply("AddVectors", x).Softmax(axis=-1).cast("FP64")
    assert (y.graph, y.name, y.datatype, y.shape) == (g, "x_Cast", "FP64", ("N", 2))
    exponentials = np.exp(X @ weights + X)
    assert_allclose(evaluate(y), exponentials / exponentials.sum(1, keepdims=True), rtol=1e-5)


def test_names_are_unique_and_derived():
    g, x = start()
    names = [x.Relu().name, x.Relu().name, x.Relu(outputs="h").Neg().name, x.Relu(outputs="h").name]
    assert names == ["x_Relu", "x_Relu_1", "h_Neg", "h_1"]
    assert [g.constant(1, name="x").name, g.constant(1).name] == ["x_1", "constant"]
    with pytest.raises(InvalidModel, match="'h' is already defined"):
        g.output("h", x)


ARITHMETIC = ["add", "sub", "mul", "floordiv", "mod", "lt", "le", "gt", "ge"]


@pytest.mark.parametrize(
    ("dtype", "name"),
    [(np.float32, name) for name in [*ARITHMETIC, "truediv"]]
    + [(np.int32, name) for name in [*ARITHMETIC, "and_", "or_", "xor"]]
    + [(np.bool_, name) for name in ["and_", "or_", "xor"]],
)
def test_binary_operators_mean_what_they_do_in_numpy(dtype, name):
    function, data, other = getattr(operator, name), X.astype(dtype), np.array([3, -2]).astype(dtype)
    if dtype is np.bool_:
        data, other = X > 0, np.array([True, False])
    for arrange in (lambda x: (x, other), lambda x: (other, x), lambda x: (other.tolist()[0], x)):
        actual, expected = evaluate(function(*arrange(start(dtype)[1])), data), function(*arrange(data))
        assert (actual.dtype, actual.tolist()) == (expected.dtype, expected.tolist())


@pytest.mark.parametrize(
    "function",
    [lambda x: -x, lambda x: +x, abs, lambda x: x**2, lambda x: 2**x, lambda x: ~(x > 0), lambda x: X.T @ x],
)
def test_other_operators(function):
    assert_allclose(evaluate(function(start()[1])), function(X), rtol=1e-6)


def test_equality_is_identity_and_truth_is_an_error():
    g, x = start()
    assert x == g["x"] != x + 0
    assert {x: 1}[x] == 1
    with pytest.raises(TypeError, match="Where"):
        bool(x > 0)


@pytest.mark.parametrize(
    ("arguments", "options", "datatype"),
    [
        ((0.5,), {}, "FP32"),
        (([0.5],), {"downcast": False}, "FP64"),
        ((np.array([0.1]),), {}, "FP32"),
        ((np.array([0.1]),), {"downcast": False}, "FP64"),
        (([[1, 2]],), {"downcast": False}, "INT64"),
        ((np.array([1, 2], ">i4"),), {}, "INT32"),
        ((np.float16(2),), {}, "FP16"),
        ((np.array([1, 2]), np.uint8), {}, "UINT8"),
        ((True,), {}, "BOOL"),
        ((["a", "é"],), {}, "BYTES"),
        ((np.array(["a", "é"]),), {}, "BYTES"),
    ],
)
def test_constants(arguments, options, datatype):
    g, _ = start()
    constant = g.constant(*arguments, **options)
    assert (constant.datatype, constant.shape) == (datatype, np.shape(arguments[0]))
    actual = evaluate(constant)
    assert_array_equal(actual, np.array(arguments[0], actual.dtype))


def test_doubles_stay_exact_beside_doubles_and_are_copied():
    g, x = start("FP64")
    array = np.array([0.1, 0.2])
    constant = g.constant(array)
    array[0] = 9
    assert_array_equal(evaluate(x * constant, X.astype(float)), X.astype(float) * [0.1, 0.2])


def test_several_outputs():
    g, x = start()
    values, indices = x.TopK([1])
    left, right = x.Split(axis=1, num_outputs=2)
    _, skipped, _, counts = x.Unique(outputs=["unique", None, None, "counts"])
    assert (values.shape, indices.datatype, right.shape, skipped, counts.name) == (
        ("N", 1),
        "INT64",
        ("N", 1),
        None,
        "counts",
    )
    assert len(x.Split([1, 1], axis=1, outputs=2)) == 2
    assert_array_equal(evaluate(g.Concat(values, left, axis=1)), np.stack([X.max(1), X[:, 0]], 1))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda g, x: x @ np.ones((3, 3)), r"'x' \(FP32 \[N, 2\]\) and .* \(FP32 \[3, 3\]\)"),
        (lambda g, x: x + np.int32(1), "one type"),
        (lambda g, x: x + start()[1], "another graph"),
        (lambda g, x: g.output("y", start()[1]), "another graph"),
        (lambda g, x: x.apply("Softmax", axes=1, outputs="y"), "did you mean 'axis'"),
        (lambda g, x: x.apply("Reluu"), "did you mean 'Relu'"),
        (lambda g, x: x.Swish(), "needs opset 24"),
        (lambda g, x: x.Relu(x, outputs="y"), "has 1 input"),
        (lambda g, x: x.cast("FP61"), "FP61"),
        (lambda g, x: x + object(), "not a tensor"),
        (lambda g, x: x * 1e39, "does not fit FP32"),
        (lambda g, x: g.constant([256], "UINT8"), "does not fit UINT8"),
        (lambda g, x: g.input("x", "FP32"), "already defined"),
        (lambda g, x: g.input("y", "FP32", [-3]), "not a dimension"),
        (lambda g, x: g.output("y", x, shape=[3]), "declared as FP32"),
        (lambda g, x: g.If(True, then_branch=Graph(), else_branch=Graph()), "another graph"),
        (lambda g, x: g.kernel("K", "source", args=[]), '"outputs" is missing'),
        (lambda g, x: g.remove_output("y"), "no output 'y'"),
        (lambda g, x: g.to_onnx(), "no outputs"),
    ],
)
def test_the_faulty_call_raises_and_leaves_the_graph_as_it_was(call, words):
    g, x = start()
    with pytest.raises(InvalidModel, match=words):
        call(g, x)
    g.output("y", x.Neg(outputs="y"))
    model = g.to_onnx()
    assert ([step.op_type for step in model.graph.node], len(model.graph.initializer)) == (["Neg"], 0)


def test_ops_are_methods():
    g, x = start()
    assert {"Relu", "SVMClassifier", "FastGelu", "AddVectors"} <= set(dir(x)) & set(dir(g))
    with pytest.raises(AttributeError, match="did you mean 'Relu'"):
        x.relu()


def test_if_and_loop():
    g, x = start()
    body = g.subgraph()
    turn, go, total = (
        body.input("i", "INT64", []),
        body.input("go", "BOOL", []),
        body.input("x", "FP32", ["N", 2]),
    )
    even, odd = body.subgraph(), body.subgraph()
    even.output("y", even.Add(total, x))
    odd.output("y", odd.Mul(total, 10))
    body.output("go_on", go)
    body.output("y", (turn % 2).Equal(0).If(then_branch=even, else_branch=odd))
    with pytest.raises(InvalidModel, match="inside a subgraph"):
        g.output("leak", total)
    assert_array_equal(evaluate(g.Loop(3, True, x, body=body)), 21 * X)


def test_continuing_a_model_or_a_spec():
    model = parse("(float[N,2] x) => (float[N,2] y) { h = Neg(x) y = Relu(h) }", 13)
    for g in (Graph.from_onnx(model), Graph.from_spec(spec(node("Neg", ["x"], "h"), node("Relu", ["h"])))):
        g.remove_output("y")
        assert g["h"].shape == ("N", 2)
        assert_array_equal(evaluate(g["y"] + g["h"]), np.maximum(-X, 0) - X)
        assert [output.name for output in g.to_onnx().graph.output] == ["result"]


def test_an_op_that_only_the_server_knows_is_taken_on_trust():
    g, x = start()
    cubed = x.apply("Cube", domain="user", power=3.0)
    assert (cubed.datatype, g.output("y", cubed, "FP32", ["N", 2]).shape) == (None, ("N", 2))
    assert list(build(g.to_spec()).graph.node) == list(g.to_onnx().graph.node)


def test_a_kernel_is_an_op_with_inferred_shapes():
    g, x = start()
    layout = {"inputs": [{"shape": ["N", 2]}], "outputs": [{"datatype": "FP32", "shape": ["N", 8]}]}
    g.kernel("Widen", "source", args=[{"input": 0}, {"output": 0}], global_=["N"], **layout)
    wide = x.Widen()
    with pytest.raises(InvalidModel, match=r"\[N, 8\].*\[4, 2\]"):
        wide @ np.ones((4, 2))
    assert g.output("y", wide @ np.ones((8, 2))).shape == ("N", 2)
    assert Graph.from_spec(g.to_spec()).to_spec()["kernels"]["Widen"]["global"] == ["N"]


def test_the_builder_does_not_import_the_server():
    code = "import sys; from opserve import Graph; Graph(); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"fastapi", "uvicorn", "opserve.http", "opserve.models", "opserve.worker"} & set(modules)


def branch(a, b):
    first, second = a.graph.subgraph(), a.graph.subgraph()
    first.output("z", first.Neg(a))
    second.output("z", b)
    return a.graph.If(a.ReduceSum(keepdims=0) > -1e9, then_branch=first, else_branch=second)


# Each step keeps FP32 [N, 2], and is written once for references and once for arrays.
STEPS = [
    (lambda a, b: a + b, lambda a, b: a + b),
    (lambda a, b: 0.5 * a - 1, lambda a, b: 0.5 * a - 1),
    (lambda a, b: a @ [[0.1, 0.2], [0.3, -0.4]], lambda a, b: a @ np.float32([[0.1, 0.2], [0.3, -0.4]])),
    (lambda a, b: a.Tanh() * b, lambda a, b: np.tanh(a) * b),
    (lambda a, b: a.LeakyRelu(alpha=0.3), lambda a, b: np.maximum(a, 0.3 * a)),
    (lambda a, b: a.Clip(None, 2), lambda a, b: a.clip(max=2)),
    (lambda a, b: (a < b).Where(a, b), np.minimum),
    (lambda a, b: (a.cast("FP64") / 3).cast("FP32"), lambda a, b: a / 3),
    (lambda a, b: a.ReduceMean([1]) + b, lambda a, b: a.mean(1, keepdims=True) + b),
    (lambda a, b: a.TopK([2])[0], lambda a, b: -np.sort(-a)),
    (lambda a, b: a.Concat(b, axis=1).Split(axis=1, num_outputs=2)[1], lambda a, b: b),
    (branch, lambda a, b: -a),
]


@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=10)
)
def test_specs_and_models_of_random_graphs_agree(steps):
    g, x = start()
    refs, arrays = [x], [X]
    for (on_refs, on_arrays), *picks in steps:
        refs.append(on_refs(*(refs[-1 - pick % len(refs)] for pick in picks)))
        arrays.append(on_arrays(*(arrays[-1 - pick % len(arrays)] for pick in picks)))
    assert (g.output("y", refs[-1]).datatype, refs[-1].shape) == ("FP32", ("N", 2))
    model, document = g.to_onnx(), g.to_spec()
    onnx.checker.check_model(model, full_check=True)
    for copy in (g, Graph.from_spec(document), Graph.from_onnx(model)):
        assert copy.to_spec() == document
        (actual,) = ReferenceEvaluator(copy.to_onnx()).run(None, {"x": X})
        assert_allclose(actual, arrays[-1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda x: x.ReduceMean(1) + 1, X.mean(1, keepdims=True) + 1),
        (lambda x: x.Reshape(-1), X.ravel()),
        (lambda x: x.TopK(1)[0], X.max(1, keepdims=True)),
        (lambda x: x.Slice(0, 1, 1), X[:, :1]),
    ],
)
def test_one_number_will_do_where_an_op_needs_a_list(step, expected):
    assert_array_equal(evaluate(step(start()[1])), expected, strict=True)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda g, x: g.Where(x == 1, x, 0), r"write x.Equal\(y\)"),
        (lambda g, x: g.Concat([x, x], axis=0), "pass them one by one"),
        (lambda g, x: x.ReduceSum(axes=[1]), r"among the inputs, which are \(data, axes\)"),
        (lambda g, x: g.output(x, "y"), "name comes first"),
        (lambda g, x: g.input("z", "FP32", "batch"), "not a shape"),
        (lambda g, x: g.input("z", "FP32", 3), "not a shape"),
        (lambda g, x: x.apply("OnlyOnTheServer"), "opserve_ops.load"),
    ],
)
def test_habits_from_other_libraries_get_their_remedy(mistake, words):
    with pytest.raises(InvalidModel, match=words):
        mistake(*start())


@pytest.mark.parametrize(("read", "path"), [(Graph.from_spec, "m.json"), (Graph.from_onnx, "m.onnx")])
def test_a_path_is_not_taken_for_a_model(read, path):
    with pytest.raises(TypeError, match="takes a"):
        read(path)
