"""A faulty spec gets all its problems at once, each with its place and remedy."""

import copy
import json

import hypothesis.strategies as st
import pytest
from hypothesis import given, settings

from opserve.errors import InvalidModel, TooLarge
from opserve.graph.problems import MAX_PROBLEMS
from opserve.graph.spec.format import MAX_DEPTH, MAX_NODES, members
from opserve.system.limits import MAX_SPEC_BYTES
from support.models import parse
from support.servers import ROOT
from support.specs import build, node, port, problems, spec

RELU = node("Relu", ["x"])


def with_constant(written):
    return spec(RELU, constants={"k": written})


def choose(then_branch, else_branch=None):
    return node("If", [True], then_branch=then_branch, else_branch=else_branch or {"outputs": ["x"]})


CASES = [
    (spec(node("Matmul", ["x", "x"])), "unknown_op", "/nodes/0/op", "did you mean 'MatMul'?"),
    (spec(node("AddVector", ["x", "x"])), "unknown_op", "/nodes/0/op", "'AddVectors'"),
    (spec({**RELU, "domain": "user"}), "unknown_op", "/nodes/0/op", "the domain 'ai.onnx'"),
    (
        spec({**node("ReorderInput", ["x"]), "domain": "com.microsoft.nchwc"}),
        "unknown_op",
        "/nodes/0/op",
        "no op",
    ),
    (spec(node("Swish", ["x"])), "wrong_opset", "/nodes/0/op", 'set "opset": 24'),
    (spec(node("Upsample", ["x", [1, 2]])), "wrong_opset", "/nodes/0/op", "removed in opset 10"),
    (spec(RELU, opset=999), "unsupported_opset", "/opset", "not 999"),
    (spec(RELU, opset={"ai.onnx.ml": "3"}), "unsupported_opset", "/opset/ai.onnx.ml", "not '3'"),
    (spec(RELU, format=2), "unsupported_format", "/format", "upgrade"),
    (spec(node("Softmax", ["x"], axes=1)), "unknown_attribute", "/nodes/0/attributes/axes", "'axis'"),
    (spec(node("Softmax", ["x"], axis=0.5)), "value_does_not_fit", "/nodes/0/attributes/axis", "0.5"),
    (spec(node("Softmax", ["x"], axis="FP16")), "value_does_not_fit", "/nodes/0/attributes/axis", "FP16"),
    (spec(node("Softmax", ["x"], axis=[1])), "bad_attribute", "/nodes/0/attributes/axis", "one int"),
    (spec(node("Cast", ["x"])), "missing_attribute", "/nodes/0", "'to'"),
    (spec(node("Cast", ["x"], to="FP61")), "unknown_datatype", "/nodes/0/attributes/to", "FP61"),
    (spec(RELU, constant={}), "unknown_field", "/constant", "'constants'"),
    (spec({**RELU, "attribute": {}}), "unknown_field", "/nodes/0/attribute", "'attributes'"),
    (spec({**RELU, "inputs": "x"}), "bad_field", "/nodes/0/inputs", "a list"),
    (spec({**RELU, "outputs": "y"}), "bad_field", "/nodes/0/outputs", "a list"),
    (spec({"inputs": ["x"], "outputs": ["y"]}), "missing_field", "/nodes/0", "'op'"),
    (spec(RELU, inputs=[port("x", "FP33")]), "unknown_datatype", "/inputs/0/datatype", "'FP32'"),
    (spec(RELU, inputs=[port("x", shape=[-2])]), "bad_shape", "/inputs/0/shape", "-2"),
    (spec(RELU, inputs=[{"name": "x"}]), "missing_field", "/inputs/0", "'datatype'"),
    (spec(RELU, inputs=[port("x", default=[1, 2])]), "type_mismatch", "/inputs/0", "FP32 [2]"),
    (
        spec(node("Relu", ["image"]), inputs=[port("images")]),
        "unknown_reference",
        "/nodes/0/inputs/0",
        "'images'",
    ),
    (spec(RELU, outputs=["yy"]), "unknown_reference", "/outputs/0", "'y'"),
    (spec(RELU, outputs=[]), "missing_output", "/outputs", "at least one"),
    (spec(node("Add", ["x"])), "wrong_input_count", "/nodes/0/inputs", "2 inputs (A, B), but is given 1"),
    (spec(node("TopK", ["x", [1]])), "wrong_output_count", "/nodes/0/outputs", "(Values, Indices)"),
    (spec(node("Add", [None, "x"])), "missing_input", "/nodes/0/inputs/0", "A of Add"),
    (
        spec(node("Add", ["x", "i"]), inputs=[port("x"), port("i", "INT64")]),
        "type_mismatch",
        "/nodes/0/inputs/1",
        "'x' (FP32 [N, 2]) and 'i' (INT64 [N, 2])",
    ),
    (spec(node("Not", ["x"])), "type_mismatch", "/nodes/0/inputs/0", "takes BOOL, but is given 'x' (FP32"),
    (
        spec(node("MatMul", ["x", "w"]), constants={"w": [[1.0], [2], [3]]}),
        "shape_mismatch",
        "/nodes/0",
        "'x' (FP32 [N, 2]) and 'w' (FP32 [3, 1])",
    ),
    (
        spec(node("AddVectors", ["x", "z"]), inputs=[port("x"), port("z", shape=["N", 3])]),
        "shape_mismatch",
        "/nodes/0",
        "'x' (FP32 [N, 2]) and 'z' (FP32 [N, 3])",
    ),
    (
        spec(RELU, outputs=[port("y", shape=["N", 3])]),
        "type_mismatch",
        "/outputs/0",
        "[N, 3], but is 'y' (FP32 [N, 2])",
    ),
    (spec(node("Relu", ["b"]), node("Neg", ["y"], "b")), "cycle", "/nodes/1", "'y' needs 'b' needs 'y'"),
    (spec(choose({"outputs": ["y"]})), "cycle", "/nodes/0", "'y' needs 'y'"),
    (spec(RELU, node("Neg", ["x"])), "duplicate_name", "/nodes/1/outputs/0", "at /nodes/0/outputs/0"),
    (spec(RELU, constants={"x": [[1.0, 2]]}), "duplicate_name", "/constants/x", "at /inputs/0"),
    (spec(RELU, outputs=["y", "y"]), "duplicate_name", "/outputs/1", "list it once"),
    (
        spec({**RELU, "name": "n"}, {**node("Neg", ["x"], "z"), "name": "n"}),
        "duplicate_name",
        "/nodes/1/name",
        "'n'",
    ),
    (
        b'{"constants": {"a/b": 1, "a/b": 2}, "outputs": ["a/b"]}',
        "duplicate_name",
        "/constants/a~1b",
        "twice",
    ),
    (with_constant([[1, 2], [3]]), "bad_constant", "/constants/k", "equal length"),
    (with_constant(["a"]), "bad_constant", "/constants/k", "BYTES"),
    (with_constant({"datatype": "UINT8", "data": [1, 256]}), "value_does_not_fit", "/constants/k", "256"),
    (with_constant({"datatype": "INT64", "data": 2**63}), "value_does_not_fit", "/constants/k", "INT64"),
    (with_constant({"datatype": "FP16", "data": 70000}), "value_does_not_fit", "/constants/k", "70000"),
    (with_constant({"datatype": "FP64", "data": 10**400}), "value_does_not_fit", "/constants/k", "FP64"),
    (with_constant({"datatype": "FP32", "data": ["1.5"]}), "value_does_not_fit", "/constants/k", "'1.5'"),
    (with_constant({"datatype": "BOOL", "data": [2]}), "value_does_not_fit", "/constants/k", "BOOL"),
    (with_constant({"datatype": "BYTES", "data": [1]}), "value_does_not_fit", "/constants/k", "BYTES"),
    (with_constant({"shape": [3], "data": [1, 2]}), "bad_constant", "/constants/k", "[3]"),
    (
        with_constant({"shape": [3, 2], "data": [[1, 2, 3], [4, 5, 6]]}),
        "bad_constant",
        "/constants/k",
        "[2, 3]",
    ),
    (
        with_constant({"datatype": "FP32", "shape": [2], "base64": "AAAA"}),
        "bad_constant",
        "/constants/k",
        "8 bytes",
    ),
    (with_constant({"datatype": "FP32", "base64": "*"}), "bad_constant", "/constants/k", "not base64"),
    (with_constant({"datatype": "BYTES", "base64": "BQAAAGE="}), "bad_constant", "/constants/k", "cut short"),
    (spec(node("Mul", ["x", 1e39])), "value_does_not_fit", "/nodes/0/inputs/1", "FP32"),
    (
        spec(node("Mul", ["x", 0.5]), inputs=[port("x", "INT32")]),
        "value_does_not_fit",
        "/nodes/0/inputs/1",
        "0.5",
    ),
    (
        spec(choose({"nodes": [node("Reluu", ["x"], "t")], "outputs": ["t"]})),
        "unknown_op",
        "/nodes/0/attributes/then_branch/nodes/0/op",
        "'Relu'",
    ),
    (spec(choose({"constants": {"k": 1}, "outputs": ["k"]})), "type_mismatch", "/nodes/0", "INT64"),
    (spec(RELU, metadata={"opserve.kernels": "{}"}), "bad_field", "/metadata/opserve.kernels", "'kernels'"),
    (b'{\n  "outputs": ["y",]\n}', "syntax_error", "", "line 2, column"),
    (b"", "syntax_error", "", "is empty"),
    (b'{"outputs": }', "syntax_error", "", "line 1, column 13"),
    (b'{"doc":\n"caf\xe9"}', "syntax_error", "", "line 2 is not UTF-8"),
    (b'{"doc": "\\ud800"}', "syntax_error", "", "surrogate"),
    (b"[" * 100_000, "syntax_error", "", "too deeply"),
    (b"[]", "bad_field", "", "an object"),
]


@pytest.mark.parametrize(("document", "code", "path", "words"), CASES, ids=[f"{c[1]}{c[2]}" for c in CASES])
def test_one_fault_gives_one_problem(document, code, path, words):
    (problem,) = problems(document)
    assert (problem.code, problem.path) == (code, path)
    assert words in problem.message


def test_all_problems_come_at_once_and_none_follows_from_another():
    document = spec(
        {**node("Reluu", ["x"], "a"), "name": "first"},
        node("Mul", ["a", 0.5], "b"),
        node("Softmax", ["b", "missing"], "c", axes=1),
        node("Cast", ["c"], "d", to="INT32"),
        node("Add", ["d", "x"]),
        constants={"k": {"datatype": "INT8", "data": 200}},
        output=[],
    )
    assert {(problem.path, problem.node, problem.op) for problem in problems(document)} == {
        ("/output", None, None),
        ("/constants/k", None, None),
        ("/nodes/0/op", "first", "Reluu"),
        ("/nodes/2/inputs/1", None, "Softmax"),
        ("/nodes/2/attributes/axes", None, "Softmax"),
        ("/nodes/2/inputs", None, "Softmax"),
        ("/nodes/4/inputs/1", None, "Add"),
    }


def test_a_flood_of_problems_is_cut_short():
    found = problems(spec(*(node("Relu", [f"missing{i}"], f"v{i}") for i in range(2 * MAX_PROBLEMS))))
    assert (len(found), found[-1].code) == (MAX_PROBLEMS + 1, "too_many_problems")


def nested(depth):
    graph = {"outputs": ["x"]}
    for _ in range(depth):
        graph = {"nodes": [choose(graph)], "outputs": ["y"]}
    return {"inputs": [port("x")], **graph}


def test_limits():
    assert build(nested(MAX_DEPTH)).graph.node[0].op_type == "If"
    for document, limit in (
        (nested(MAX_DEPTH + 1), "16 deep"),
        (spec(choose({"nodes": [{}] * MAX_NODES, "outputs": ["x"]})), "100,000 nodes"),
        (bytes(MAX_SPEC_BYTES + 1), "256 MiB"),
    ):
        with pytest.raises(TooLarge, match=limit):
            build(document)


@pytest.mark.parametrize("by_shape", [False, True])
def test_a_constant_may_have_as_many_dimensions_as_numpy_holds(by_shape):
    def with_rank(rank):
        listed = json.loads("[" * rank + "1" + "]" * rank)
        constant = {"data": [1], "shape": [1] * rank} if by_shape else listed
        return spec(node("Identity", ["k"]), constants={"k": constant})

    assert len(build(with_rank(64)).graph.initializer[0].dims) == 64
    (problem,) = problems(with_rank(65))
    assert "more than 64 dimensions" in problem.message


def test_a_long_chain_needs_no_recursion():
    nodes = [node("Neg", [f"v{i}"], f"v{i + 1}") for i in reversed(range(2000))]
    assert len(build(spec(*nodes, inputs=[port("v0")], outputs=["v2000"])).graph.node) == 2000


def places(value):
    for key, inner in members(value):
        yield value, key
        yield from places(inner)


FROZEN = json.loads((ROOT / "tests/graph/spec/format_1.json").read_text())
WORDS = st.sampled_from(
    ["", "x", "FP32", "BYTES", "name", "nodes", "outputs", "data", "base64", "type", "value"]
)
JUNK = st.recursive(
    st.sampled_from([None, True, 0, -1, 2, 2**40, 2**70, 0.5, 1e300]) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.data(), JUNK)
def test_junk_in_any_place_is_built_or_reported(data, junk):
    document = copy.deepcopy(FROZEN)
    everywhere = list(places(document))
    container, key = everywhere[data.draw(st.integers(0, len(everywhere) - 1))]
    container[key] = junk
    stored = parse("(float[N,2] a) => (float[N,2] b) { b = Neg(a) }")
    try:
        outcome = build(document, lambda name, version: stored).graph.output
    except InvalidModel as error:
        outcome = all(problem.path is not None for problem in error.problems)
    assert outcome


@pytest.mark.parametrize(
    ("typed", "meant"), [("Subtract", "Sub"), ("Multiply", "Mul"), ("Softmx", "Softmax")]
)
def test_an_unknown_op_is_the_only_problem(typed, meant):
    later = node("Mul", ["a", 2], "b"), node("Concat", ["b", "x"], "c", axis=1), node("Sigmoid", ["c"])
    [problem] = problems(spec(node(typed, ["x", 1], "a"), *later))
    assert f"did you mean {meant!r}" in problem.message


def test_a_string_attribute_lists_its_values():
    [problem] = problems(spec(node("LinearRegressor", ["x"], coefficients=[1, 2], post_transform="SIGMOID")))
    assert "use one of NONE, SOFTMAX, LOGISTIC" in problem.message


def test_a_zip_map_is_not_to_be_cast():
    [problem] = problems(
        spec(node("ZipMap", ["x"], "m", classlabels_int64s=[0, 1]), node("Cast", ["m"], to="FP32"))
    )
    assert problem.message.endswith("use 'x', the tensor before the ZipMap.")
