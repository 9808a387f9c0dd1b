"""Shapes through the ai.onnx.ml ops, and sizes that must fit. The runtime is the oracle for both."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn import ensemble, impute, linear_model, preprocessing, svm
from sklearn.pipeline import make_pipeline

from opserve.graph.catalogue import histories
from opserve.graph.value_types import shape_of
from opserve.worker.validation.graph_faults import size_warnings, unused_node_warnings
from support.models import oracle, parse
from support.specs import build, node, port, problems, spec


def ones(count):
    return [1.0] * count


def tree(feature, kind, **more):
    return {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [feature, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_values": ones(3),
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        f"{kind}_treeids": [0, 0],
        f"{kind}_nodeids": [1, 2],
        f"{kind}_ids": [0, 1],
        f"{kind}_weights": ones(2),
        **more,
    }


def svc(classes, **more):
    return {
        "classlabels_ints": list(range(classes)),
        "vectors_per_class": [1] * classes,
        "support_vectors": ones(3 * classes),
        "coefficients": ones(classes * (classes - 1)),
        "rho": ones(classes * (classes - 1) // 2),
        "kernel_params": ones(3),
        **more,
    }


def linear(coefficients, intercepts, classes):
    labels = list(range(classes))
    return {"coefficients": ones(coefficients), "intercepts": ones(intercepts), "classlabels_ints": labels}


NEW_TREE = {
    "nodes_featureids": [2],
    "nodes_modes": {"datatype": "UINT8", "data": [0]},
    "nodes_splits": {"datatype": "FP32", "data": [1]},
    "nodes_truenodeids": [0],
    "nodes_trueleafs": [1],
    "nodes_falsenodeids": [1],
    "nodes_falseleafs": [1],
    "tree_roots": [0],
    "leaf_targetids": [0, 1],
    "leaf_weights": {"datatype": "FP32", "data": [1, 2]},
    "n_targets": 2,
}
SVR = {"rho": [1.0], "kernel_params": ones(3)}
SCALER = {"offset": ones(3), "scale": ones(3)}
RIGHT = [
    ("Scaler", SCALER),
    ("Scaler", {"offset": [1.0], "scale": [2.0]}),
    ("Imputer", {"imputed_value_floats": ones(3)}),
    ("Normalizer", {}),
    ("Binarizer", {}),
    ("LinearRegressor", {"coefficients": ones(6), "targets": 2}),
    ("LinearClassifier", linear(9, 3, 3)),
    ("LinearClassifier", linear(3, 1, 2)),
    ("SVMRegressor", {"coefficients": ones(3), **SVR}),
    ("SVMRegressor", {"coefficients": ones(2), "n_supports": 2, "support_vectors": ones(6), **SVR}),
    ("SVMClassifier", svc(2)),
    ("SVMClassifier", svc(4)),
    ("SVMClassifier", svc(4, prob_a=ones(6), prob_b=ones(6))),
    ("SVMClassifier", {"classlabels_ints": [0, 1, 2, 3], "coefficients": ones(12), **SVR}),
    ("TreeEnsembleRegressor", tree(2, "target", n_targets=2)),
    ("TreeEnsembleClassifier", tree(2, "class", classlabels_int64s=[0, 1, 2])),
    ("TreeEnsemble", NEW_TREE),
    ("FeatureVectorizer", {"inputdimensions": [3]}),
    ("OneHotEncoder", {"cats_int64s": [1, 2]}),
    ("LabelEncoder", {"keys_floats": [1.0], "values_int64s": [2]}),
]
WRONG = [
    ("Scaler", {"offset": ones(2), "scale": ones(2)}, "2 values in scale, but 1 or 3 were expected"),
    (
        "Imputer",
        {"imputed_value_floats": ones(2)},
        "2 values in imputed_value_floats, but 1 or 3 were expected",
    ),
    ("LinearClassifier", linear(12, 3, 3), "12 values in coefficients, but 9 were expected"),
    ("LinearClassifier", linear(6, 2, 3), "2 values in intercepts, but 3 were expected"),
    ("LinearRegressor", {"coefficients": ones(4)}, "4 values in coefficients, but 3 were expected"),
    ("LinearRegressor", {"coefficients": ones(6), "targets": 2, "intercepts": [1.0]}, "but 0 or 2 were"),
    (
        "SVMRegressor",
        {"coefficients": ones(3), "n_supports": 2, "support_vectors": ones(6), **SVR},
        "but 2 were",
    ),
    ("SVMClassifier", svc(3, rho=ones(4)), "4 values in rho, but 3 were expected"),
    ("SVMClassifier", svc(3, support_vectors=ones(12)), "12 values in support_vectors, but 9 were"),
    ("TreeEnsembleRegressor", tree(3, "target", n_targets=2), "reads feature 3"),
    ("TreeEnsemble", NEW_TREE | {"nodes_featureids": [3]}, "reads feature 3"),
    ("FeatureVectorizer", {"inputdimensions": [2]}, "has 2 in inputdimensions"),
    ("ZipMap", {"classlabels_int64s": [0, 1]}, "2 values in classlabels_int64s, but 3 were expected"),
]


def alone(op, attributes, inputs=("x",), first=None):
    outputs = ["label", "y"] if op.endswith("Classifier") else ["y"]
    return spec(
        node(op, list(inputs), outputs, **attributes),
        inputs=[first or port("x", shape=("N", 3))],
        outputs=outputs,
    )


def assert_shapes_are_the_runtimes(document, x):
    model = build(document)
    inferred = {value.name: shape_of(value.type) for value in model.graph.output}
    for value in model.graph.output:  # or the runtime would be told
        value.type.tensor_type.ClearField("shape")
    real = {name: np.shape(array) for name, array in oracle(model, {"x": x}).items()}
    assert {
        name: tuple(5 if size == "N" else size for size in shape) for name, shape in inferred.items()
    } == real


@pytest.mark.parametrize(("op", "attributes"), RIGHT, ids=[op for op, _ in RIGHT])
def test_a_shape_is_carried_through(op, attributes):
    assert_shapes_are_the_runtimes(alone(op, attributes), np.ones((5, 3), np.float32))


OTHERS = {
    "ArrayFeatureExtractor": ({}, ["x", [0, 2]], port("x", shape=("N", 3)), np.ones((5, 3), np.float32)),
    "CategoryMapper": (
        {"cats_int64s": [1], "cats_strings": ["a"]},
        ["x"],
        port("x", "INT64"),
        np.ones((5, 2), int),
    ),
    "DictVectorizer": (
        {"string_vocabulary": ["a", "b"]},
        ["x"],
        port("x", shape=[], kind="map", key_datatype="BYTES"),
        {"a": 1.0},
    ),
    "CastMap": (
        {"map_form": "SPARSE", "max_map": 4},
        ["x"],
        port("x", shape=[], kind="map", key_datatype="INT64"),
        {1: 1.0},
    ),
}


@pytest.mark.parametrize("op", OTHERS)
def test_a_shape_is_carried_through_ops_with_other_inputs(op):
    attributes, inputs, first, x = OTHERS[op]
    assert_shapes_are_the_runtimes(alone(op, attributes, inputs, first), x)


def test_every_op_of_the_domain_is_tried():
    assert {name for domain, name in histories() if domain == "ai.onnx.ml"} == {
        case[0] for case in RIGHT + WRONG
    } | OTHERS.keys()


@pytest.mark.parametrize(("op", "attributes", "said"), WRONG, ids=[case[0] for case in WRONG])
def test_a_wrong_size_is_refused_in_a_spec_and_found_in_a_file(op, attributes, said):
    [problem] = problems(alone(op, attributes))
    assert (problem.code, problem.path) == ("attribute_size", "/nodes/0")
    assert said in problem.message
    [warning] = size_warnings(build(alone(op, attributes), checks_sizes=False), [])
    assert warning.code == "attribute_size"
    assert said in warning.message


FIRSTS = {"Identity": {}, "Scaler": SCALER, "Imputer": {"imputed_value_floats": [0.0]}, "Normalizer": {}}
MISTAKES = {
    "MatMul": node("MatMul", ["a", [[1], [2]]]),
    "Gemm": node("Gemm", ["a", [[1, 2, 3], [4, 5, 6]]]),
    "bias": node("Gemm", ["a", [[1, 2], [3, 4], [5, 6]], [1, 2, 3]]),
    "Einsum": node("Einsum", ["a", [[1], [2]]], equation="ij,jk->ik"),
    "Add": node("Add", ["a", [1, 2]]),
    "Gather": node("Gather", ["a", [3]], axis=1),
    "Reshape": node("Reshape", ["a", [0, 2]]),
    "LayerNormalization": node("LayerNormalization", ["a", [1, 2]]),
    "ArrayFeatureExtractor": node("ArrayFeatureExtractor", ["a", [3]]),
}


@pytest.mark.parametrize("first", FIRSTS)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_what_fails_on_every_input_is_refused(first, mistake):
    document = spec(
        node(first, ["x"], "a", **FIRSTS[first]), MISTAKES[mistake], inputs=[port("x", shape=("N", 3))]
    )
    [problem] = problems(document)
    assert (problem.code, problem.path) == ("shape_mismatch", "/nodes/1")
    assert "FP32 [N, 3]" in problem.message
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        oracle(build(document | {"strict": False}), {"x": np.ones((2, 3), np.float32)})


def test_a_convolution_for_other_channels_is_refused():
    weights = np.ones((2, 4, 1, 1)).tolist()
    [problem] = problems(spec(node("Conv", ["x", weights]), inputs=[port("x", shape=("N", 3, 4, 4))]))
    assert "the weights are for 4 channels, and the input has 3" in problem.message


def test_a_regressor_whose_output_is_declared_as_a_vector_still_builds():
    document = alone("LinearRegressor", {"coefficients": ones(3)}) | {"outputs": [port("y", shape=["N"])]}
    assert oracle(build(document), {"x": np.ones((2, 3), np.float32)})["y"].tolist() == [[3], [3]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    "last",
    [
        linear_model.LogisticRegression(),
        linear_model.Ridge(),
        linear_model.RidgeClassifier(),
        linear_model.SGDClassifier(),
        svm.SVC(),
        svm.SVR(),
        svm.OneClassSVM(),
        ensemble.RandomForestClassifier(3),
        ensemble.GradientBoostingClassifier(n_estimators=3),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_real_export_gets_no_warning(last, classes):
    rows = np.random.default_rng(0).normal(size=(40, 5)).astype(np.float32)
    steps = impute.SimpleImputer(), preprocessing.StandardScaler(), preprocessing.Normalizer(), last
    model = to_onnx(make_pipeline(*steps).fit(rows, np.arange(40) % classes), rows[:1])
    assert size_warnings(model, []) == []


def test_a_node_that_reaches_no_output_is_named():
    model = parse("""(float[N] x, bool c) => (float[N] y) {
        lost = Relu(x)
        further = Neg(lost)
        kept = Abs(x)
        y = If(c) <then_branch = a () => (float[N] t) { t = Neg(kept) },
                   else_branch = b () => (float[N] e) { e = Neg(x) }>
    }""")
    model.graph.node[0].name = "forgotten"
    [warning] = unused_node_warnings(model.graph)
    assert "'forgotten' (Relu) reaches no output, like 1 other node" in warning.message
    del model.graph.node[:2]
    assert unused_node_warnings(model.graph) == []
