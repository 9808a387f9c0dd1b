"""What a valid spec means: the built model is run in the bare runtime, and compared with NumPy."""

import base64
import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import numpy_helper

from opserve.graph.value_types import show_type
from opserve_ops.datatypes import DATATYPES
from support.models import oracle
from support.specs import build, node, port, run, spec

X = np.array([[1, -2], [3, 4], [-5, 0.5]], np.float32)


def constants_of(model):
    return [numpy_helper.to_array(tensor) for tensor in model.graph.initializer]


def output_types(document):
    return [show_type(output.type) for output in build(document).graph.output]


def test_nodes_may_come_in_any_order():
    model = build(spec(node("Neg", ["b"]), node("Add", ["a", "x"], "b"), node("Relu", ["x"], "a")))
    onnx.checker.check_model(model, full_check=True)
    assert_array_equal(oracle(model, {"x": X})["y"], -(np.maximum(X, 0) + X))


def test_a_required_output_may_be_skipped_too():
    assert run(spec(node("TopK", ["x", [1]], [None, "y"])), x=X)["y"].tolist() == [[0], [1], [1]]


def test_optional_and_variadic_inputs_and_skipped_outputs():
    document = spec(
        node("Clip", ["x", None, 2], "clipped"),
        node("Concat", ["x", "clipped", [[7, 8]]], "joined", axis=0),
        node("Unique", ["joined"], ["y", None, None, "counts"]),
        outputs=["y", "counts"],
    )
    values, counts = np.unique(np.concatenate([X, X.clip(max=2), [[7, 8]]]), return_counts=True)
    outputs = run(document, x=X)
    assert_array_equal(outputs["y"], values)
    assert_array_equal(outputs["counts"], counts)


@pytest.mark.parametrize("datatype", ["FP16", "FP32", "FP64", "INT32", "INT64", "UINT8"])
def test_a_literal_takes_the_type_of_the_other_input(datatype):
    x = np.array([[1, 2]], DATATYPES[datatype].numpy)
    y = run(
        spec(node("Mul", [3, "x"], "a"), node("Add", ["a", [1.0, 2]]), inputs=[port("x", datatype)]), x=x
    )["y"]
    assert (y.dtype, y.tolist()) == (x.dtype, [[4, 8]])


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (node("Identity", [0.1]), "FP32 []"),
        (node("Identity", [[1, 2]]), "INT64 [2]"),
        (node("Identity", [[True]]), "BOOL [1]"),
        (node("Identity", [{"datatype": "FP64", "data": 0.1}]), "FP64 []"),
        (node("Sqrt", [4]), "FP32 []"),
        (node("Range", [0, 1, 0.25]), "FP32 [4]"),
        (node("Reshape", ["x", [0.0, 1, 2]]), "FP32 [N, 1, 2]"),
        (node("Gather", ["x", 1.0], axis=1), "FP32 [N]"),
        (node("Where", [[1, 0], "x", 0]), "FP32 [N, 2]"),
        (node("Cast", ["x"], to="FP16"), "FP16 [N, 2]"),
        (node("Cast", ["x"], to=7), "INT64 [N, 2]"),
        (node("ConstantOfShape", [[2, 3]], value=[7]), "INT64 [2, 3]"),
        (node("AddVectors", ["x", "x"]), "FP32 [N, 2]"),
        (node("QuickGelu", ["x"]), "FP32"),
    ],
)
def test_types_are_inferred(step, expected):
    assert output_types(spec(step)) == [expected]


def test_an_exponent_is_as_precise_as_its_base():
    x = np.array([[2.0, 1e10]])
    assert_allclose(
        run(spec(node("Pow", ["x", 0.1]), inputs=[port("x", "FP64")]), x=x)["y"], x**0.1, rtol=1e-14
    )


def test_one_bare_constant_serves_several_types():
    document = spec(
        node("Mul", ["x", "tenth"]),
        node("Mul", ["d", "tenth"], "z"),
        inputs=[port("x"), port("d", "FP64")],
        constants={"tenth": 0.1},
        outputs=["y", "z", "tenth"],
    )
    outputs = run(document, x=X, d=X.astype(np.float64))
    assert_array_equal(outputs["y"], X * np.float32(0.1))
    assert_array_equal(outputs["z"], X.astype(np.float64) * 0.1)
    assert outputs["tenth"] == np.float32(0.1)


def test_a_bare_constant_takes_the_declared_type_of_an_output():
    outputs = run({"constants": {"y": [0.1]}, "outputs": [port("y", "FP64", [1])]})
    assert outputs["y"].tolist() == [0.1]


def extreme_values(datatype):
    if datatype.name == "BYTES":
        return [["é日本", ""], ["a\0b", "NaN"]]
    if datatype.name == "BOOL":
        return [[True, False], [False, True]]
    if datatype.numpy.kind in "iu":
        limits = np.iinfo(datatype.numpy)
        return [[limits.min, limits.max], [0, limits.max - 1]]
    return [[0.5, -1.5], ["Infinity", "-Infinity"]]


@pytest.mark.parametrize("datatype", DATATYPES.values(), ids=DATATYPES)
@pytest.mark.parametrize("form", ["nested", "flat", "base64"])
def test_constants_of_every_type_in_every_form(datatype, form):
    values = extreme_values(datatype)
    flat = [value for row in values for value in row]
    if datatype.name == "BYTES":
        expected = np.array(values, object)
        raw = b"".join(len(text.encode()).to_bytes(4, "little") + text.encode() for text in flat)
    else:
        expected = np.array([float(v) if isinstance(v, str) else v for v in flat], datatype.numpy).reshape(
            2, 2
        )
        raw = expected.tobytes()
    written = {
        "nested": {"data": values},
        "flat": {"data": flat, "shape": [2, 2]},
        "base64": {"base64": base64.encodebytes(raw).decode(), "shape": [2, 2]},
    }[form]
    (built,) = constants_of(
        build({"constants": {"y": {"datatype": datatype.name, **written}}, "outputs": ["y"]})
    )
    assert (built.dtype, built.tolist()) == (expected.dtype, expected.tolist())


def test_nan_scalars_and_empty_constants():
    constants = {
        "nan": {"datatype": "FP32", "data": ["NaN", None, 1]},
        "scalar": {"datatype": "INT32", "data": 5},
        "empty": {"datatype": "FP16", "shape": [0, 3], "data": []},
    }
    outputs = run({"constants": constants, "outputs": list(constants)})
    assert_array_equal(outputs["nan"], [np.nan, np.nan, 1])
    assert (outputs["scalar"].shape, outputs["scalar"].item(), outputs["empty"].shape) == ((), 5, (0, 3))


def test_an_input_with_a_default_may_be_left_out():
    document = spec(node("Mul", ["x", "k"]), inputs=[port("x"), port("k", shape=[], default=2)])
    assert_array_equal(run(document, x=X)["y"], X * 2)
    assert_array_equal(run(document, x=X, k=np.array(3, np.float32))["y"], X * 3)


def test_attributes_take_the_kind_that_the_schema_gives():
    document = spec(
        node("LeakyRelu", ["x"], "a", alpha=2),
        node("Scaler", ["a"], "b", scale=[1, 10], offset=[0, 0]),
        node("Einsum", ["b"], "c", equation="ij->ji"),
        node("ArgMax", ["c"], "y", axis=0.0, keepdims=False),
    )
    assert_array_equal(run(document, x=X)["y"], (np.where(X < 0, 2 * X, X) * [1, 10]).argmax(1))


def test_sparse_tensor_and_type_attributes():
    sparse = {"shape": [2], "indices": [1], "values": [5.0]}
    document = spec(
        node("Constant", [], "k", sparse_value=sparse),
        node("Add", ["x", "k"]),
        node("Optional", [], "nothing", type={"datatype": "FP32", "shape": [2]}),
        node("OptionalHasElement", ["nothing"], "has"),
        outputs=["y", "has"],
    )
    outputs = run(document, x=X)
    assert_array_equal(outputs["y"], X + np.array([0, 5]))
    assert not outputs["has"]


def test_sequences_and_maps():
    document = spec(
        node("ConcatFromSequence", ["parts"], axis=0),
        node("ZipMap", ["y"], "maps", classlabels_strings=["a", "b"]),
        inputs=[port("parts", kind="sequence")],
        outputs=["maps"],
    )
    assert run(document, parts=[X[:1], X[1:2]])["maps"] == [{"a": 1, "b": -2}, {"a": 3, "b": 4}]


def test_if_reads_outer_values_that_are_defined_later():
    document = spec(
        node(
            "If",
            ["flag"],
            then_branch={"nodes": [node("Mul", ["late", 2], "y")], "outputs": ["y"]},
            else_branch={"outputs": ["late"]},
        ),
        node("Neg", ["x"], "late"),
        inputs=[port("x"), port("flag", "BOOL", [])],
    )
    assert output_types(document) == ["FP32 [N, 2]"]
    assert_array_equal(run(document, x=X, flag=np.array(True))["y"], -2 * X)
    assert_array_equal(run(document, x=X, flag=np.array(False))["y"], -X)


def test_a_loop_body_needs_only_the_names_of_its_inputs():
    body = {
        "inputs": ["i", "go", "total"],
        "nodes": [node("AddVectors", ["total", "x"], "next")],
        "outputs": ["go", "next", "i"],
    }
    outputs = run(spec(node("Loop", [3, True, "x"], ["y", "steps"], body=body), outputs=["y", "steps"]), x=X)
    assert_array_equal(outputs["y"], 4 * X)
    assert outputs["steps"].tolist() == [0, 1, 2]


def test_scan():
    body = {
        "inputs": ["sum", "row"],
        "nodes": [node("Add", ["sum", "row"], "next")],
        "outputs": ["next", "next"],
    }
    document = spec(node("Scan", [[0.0, 0.0], "x"], ["last", "y"], body=body, num_scan_inputs=1))
    assert output_types(document) == ["FP32 [N, 2]"]
    assert_array_equal(run(document, x=X)["y"], X.cumsum(0))


def test_com_microsoft_ops_keep_their_datatype_and_may_be_declared():
    gelu = {**node("FastGelu", ["x"], "g"), "name": "gelu"}
    document = spec(gelu, node("Mul", ["g", 2]), outputs=[port("y")])
    expected = X * (1 + np.tanh(np.sqrt(2 / np.pi) * (X + 0.044715 * X**3)))
    assert output_types(document) == ["FP32 [N, 2]"]
    assert_allclose(run(document, x=X)["y"], expected, atol=1e-5)


def test_a_bare_name_is_standard_at_the_specs_opset_unless_a_domain_says_otherwise():
    def domain_of(step, **fields):
        return build(spec(step, **fields)).graph.node[0].domain

    assert domain_of(node("Gelu", ["x"])) == ""
    assert domain_of(node("Gelu", ["x"]), opset=17) == "com.microsoft"
    assert domain_of({**node("Gelu", ["x"]), "domain": "com.microsoft"}) == "com.microsoft"


def test_the_opset_selects_the_ops_version():
    assert_array_equal(
        run(spec(node("ReduceSum", ["x"], axes=[1]), opset=11), x=X)["y"], X.sum(1, keepdims=True)
    )
    swish = run(spec(node("Swish", ["x"]), opset={"ai.onnx": 24}), x=X)["y"]
    assert_allclose(swish, X / (1 + np.exp(-X)), atol=1e-6)


def test_tree_ensembles_new_and_old():
    new = node(
        "TreeEnsemble",
        ["x"],
        nodes_modes={"datatype": "UINT8", "data": [0]},
        nodes_splits=[2.0],
        nodes_trueleafs=[1],
        nodes_truenodeids=[0],
        nodes_falseleafs=[1],
        nodes_falsenodeids=[1],
        leaf_weights=[10.0, 20.0],
        leaf_targetids=[0, 0],
        nodes_featureids=[0],
        tree_roots=[0],
        n_targets=1,
    )
    old = node(
        "TreeEnsembleRegressor",
        ["x"],
        n_targets=1,
        nodes_treeids=[0, 0, 0],
        nodes_nodeids=[0, 1, 2],
        nodes_featureids=[0, 0, 0],
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"],
        nodes_values=[2, 0, 0],
        nodes_truenodeids=[1, 0, 0],
        nodes_falsenodeids=[2, 0, 0],
        target_treeids=[0, 0],
        target_nodeids=[1, 2],
        target_ids=[0, 0],
        target_weights=[10, 20],
    )
    for tree in (new, old):
        assert run(spec(tree), x=X)["y"].tolist() == [[10], [20], [10]]


def test_names_are_kept_exactly():
    names = ["a.b", "a_b", "input:0", "/enc/x", "onnx::Add_7", "literal"]
    document = spec(node("Sum", [*names, 1], "é/~"), inputs=[port(name) for name in names], outputs=["é/~"])
    assert_array_equal(run(document, **dict.fromkeys(names, X))["é/~"], 6 * X + 1)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("FP32", "float32").encode(),
        lambda text: text.replace("FP32", "fp32").encode(),
        lambda text: text.replace("FP32", "tensor(float)").encode(),
        lambda text: text.replace("-1", "null").encode(),
    ],
)
def test_specs_as_people_save_them(save):
    text = json.dumps(
        spec(node("Relu", ["x"]), inputs=[port("x", shape=[-1, 2])], doc="é"), indent=2, ensure_ascii=False
    )
    assert build(save(text)) == build(text.encode())
