"""Building a model's export gives the model's answers."""

import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier

from opserve.errors import TooLarge
from opserve.graph.spec.convert import export_spec
from support.models import minilm_feeds, minilm_file, oracle, parse
from support.node_cases import node_cases
from support.specs import build

X = np.array([[1, -2], [3, 4]], np.float32)
HEAD = "(float[N,2] x) => (float[N,2] y)"


def rebuilt(model):
    return build(export_spec(model))


@pytest.mark.parametrize("sample", [150, pytest.param(None, marks=pytest.mark.slow)], ids=["sample", "all"])
def test_onnx_node_cases(sample):
    cases = node_cases(sample)
    assert len(cases) > (100 if sample else 1500)
    for case in cases:
        text = export_spec(case.model)
        assert "strict" not in json.loads(text), case.name
        case.check(oracle(build(text), case.feeds))


@pytest.mark.slow
def test_minilm():
    model, feeds = onnx.load(minilm_file()), minilm_feeds(np.random.default_rng(0), 12, rows=2)
    assert_array_equal(
        oracle(rebuilt(model), feeds)["last_hidden_state"], oracle(model, feeds)["last_hidden_state"]
    )


def test_a_scikit_learn_forest():
    features, classes = load_iris(return_X_y=True)
    features = features.astype(np.float32)
    model = to_onnx(RandomForestClassifier(5, random_state=0).fit(features, classes), features[:1])
    expected, actual = (oracle(candidate, {"X": features}) for candidate in (model, rebuilt(model)))
    assert_array_equal(actual["output_label"], expected["output_label"])
    assert actual["output_probability"] == expected["output_probability"]


def test_an_export_reads_like_a_written_spec():
    model = parse(
        f"{HEAD} {{ a = Mul(x, k) b = Cast<to=1>(a) y = Elu<alpha=0.1>(b) }}", 13, k=np.float32(0.1)
    )
    helper.set_model_props(model, {"labels": "é"})
    assert json.loads(export_spec(model)) == {
        "format": 1,
        "opset": {"ai.onnx": 13},
        "metadata": {"labels": "é"},
        "name": "test",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": ["N", 2]}],
        "constants": {"k": {"datatype": "FP32", "shape": [], "data": 0.1}},
        "nodes": [
            {"op": "Mul", "inputs": ["x", "k"], "outputs": ["a"]},
            {"op": "Cast", "inputs": ["a"], "outputs": ["b"], "attributes": {"to": "FP32"}},
            {"op": "Elu", "inputs": ["b"], "outputs": ["y"], "attributes": {"alpha": 0.1}},
        ],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": ["N", 2]}],
    }


def holding(tensor):
    tensor.name = "y"
    output = helper.make_tensor_value_info("y", tensor.data_type, tensor.dims)
    graph = helper.make_graph([], "constant", [], [output], [tensor])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


@pytest.mark.parametrize("size", [0, 255, 1001])
@pytest.mark.parametrize("name", sorted({*TensorProto.DataType.keys()} - {"UNDEFINED", "STRING"}))
def test_constants_of_every_onnx_type_keep_their_values(name, size):
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(name))
    noise = np.frombuffer(np.random.default_rng(0).bytes(size * dtype.itemsize), dtype)
    array = numpy_helper.to_array(
        numpy_helper.from_array(noise.view(np.uint8) > 99 if name == "BOOL" else noise)
    )
    actual = numpy_helper.to_array(rebuilt(holding(numpy_helper.from_array(array))).graph.initializer[0])
    with np.errstate(invalid="ignore"):
        numbers = array == array  # a NaN stays a NaN, but may lose its payload
        assert_array_equal(actual == actual, numbers)
    assert (actual.dtype, actual[numbers].tobytes()) == (dtype, array[numbers].tobytes())


@pytest.mark.parametrize("strings", [["é".encode(), b"", b"a\0b"], [b"\xff", b"a"]])
def test_strings_keep_their_bytes(strings):
    tensor = TensorProto(data_type=TensorProto.STRING, dims=[len(strings)], string_data=strings)
    assert rebuilt(holding(tensor)).graph.initializer[0].string_data == strings


def with_function():
    model = parse(f"{HEAD} {{ a = user.Twice<by=3.0>(x) y = user.Twice<by=5.0>(a) }}")
    header = '<domain: "user", opset_import: ["": 21]> Twice <by> (p) => (q)'
    body = "{ k = Constant<value_float: float = @by>() q = Mul(p, k) }"
    model.functions.append(onnx.parser.parse_function(header + body))
    return model


def with_sparse_weights():
    model = parse(f"{HEAD} {{ y = Add(x, k) }}")
    values, indices = numpy_helper.from_array(np.float32([5]), "k"), numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2]))
    return model


UNUSUAL = {
    "unsorted": parse(f"{HEAD} {{ y = Neg(a) a = Relu(x) }}"),
    "early layer norm": parse(f"{HEAD} {{ y = LayerNormalization(x, s) }}", 14, s=np.float32([1, 2])),
    "false output shape": parse("(float[2,2] x) => (float[7] y) { y = Relu(x) }"),
    "optional input": parse("(float[N,2] x, float k) => (float[N,2] y) { y = Mul(x, k) }", k=np.float32(3)),
    "contributed op": parse(f"{HEAD} {{ a = com.microsoft.QuickGelu<alpha=2.0>(x) y = Neg(a) }}"),
    "function": with_function(),
    "sparse weights": with_sparse_weights(),
    "branches with the same names": parse(
        f"""{HEAD} {{ y = If(c) <
            then_branch = a () => (float[N,2] z) {{ z = Neg(x) }},
            else_branch = b () => (float[N,2] z) {{ z = Abs(x) }} > }}""",
        c=np.array(False),
    ),
}


@pytest.mark.parametrize("model", UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_models(model):
    assert_array_equal(oracle(rebuilt(model), {"x": X})["y"], oracle(model, {"x": X})["y"])


def test_an_op_without_a_schema_keeps_the_types_of_its_attributes():
    model = parse(f'{HEAD} {{ y = user.Mystery<a=1.0, b=1, c=[2.0], d="x">(x) }}')
    model.graph.node[0].attribute.append(helper.make_attribute("e", [], attr_type=onnx.AttributeProto.FLOATS))
    assert json.loads(export_spec(model))["strict"] is False
    assert list(rebuilt(model).graph.node[0].attribute) == list(model.graph.node[0].attribute)


def test_a_model_whose_spec_would_be_too_large_is_refused():
    with pytest.raises(TooLarge, match="256 MiB"):
        export_spec(holding(numpy_helper.from_array(np.zeros(200 * 2**20, np.uint8))))
