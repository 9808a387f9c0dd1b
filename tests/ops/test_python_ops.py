from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import numpy as np
import pytest

from opserve_ops import op
from opserve_ops.declarations import Attribute, OpError
from opserve_ops.python_ops import declared_ops
from support.models import parse
from support.op_specs import failure, one_node, refusal

VECTOR = {"x": ("FP32", ["N"])}


def test_an_op_is_listed_served_batched_and_timed(ops_server):
    listed = ops_server.http.get("/ops/Cube").json()
    assert (listed["domain"], listed["backends"]) == ("user", ["python"])
    assert listed["doc"] == "Raises each element to the third power."
    ops_server.upload("cube", one_node("Cube", VECTOR))
    reply = ops_server.post("cube", {"x": [2, -3]}, timings="true").json()
    assert reply["outputs"] == {"y": [8, -27]}
    assert [(node["name"], node["op"]) for node in reply["timings"]["nodes"]] == [("step", "Cube")]
    assert ops_server.describe("cube")["batching"]["enabled"]


def test_an_op_runs_in_an_onnx_file_and_in_a_subgraph(ops_server):
    model = parse("""(float[N] x, bool flag) => (float[N] y) {
        y = If(flag) <then_branch = a () => (float[N] t) { t = user.Cube(x) },
                      else_branch = b () => (float[N] e) { e = ai.opserve.AddVectors(x, x) }> }""")
    ops_server.upload("branches", model)
    assert [ops_server.infer("branches", {"x": [3], "flag": flag})["y"] for flag in (True, False)] == [
        [27],
        [6],
    ]


def test_an_exception_fails_its_own_request_alone(ops_server):
    ops_server.upload("root", one_node("Root", VECTOR), batching="on")
    values = [-1 if index % 8 == 5 else index**2 for index in range(24)]
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda value: ops_server.post("root", {"x": [value]}), values))
    for value, reply in zip(values, replies, strict=True):
        if value >= 0:
            assert reply.json()["outputs"] == {"y": [value**0.5]}
        else:
            assert reply.status_code == 400
            assert all(
                word in reply.json()["error"] for word in ("Root", "step", "ValueError: negative input")
            )


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("doubles", "returned float64 for 'output', which is declared FP32"),
        ("list", "returned list"),
        ("none", "returned NoneType"),
        ("short", "returned shape [1] for 'output', which is declared [2]"),
        ("two", "returned 2 results"),
        ("write", "read-only"),
        ("exit", "SystemExit"),
        ("file", "No such file or directory: 'weights.bin'"),
    ],
)
def test_a_misbehaving_op_is_named(ops_server, how, words):
    ops_server.upload(how, one_node("Misbehave", VECTOR, how=how))
    error = failure(ops_server, how, {"x": [13, 1]})
    assert all(part in error for part in ("Misbehave", "step", words)), error
    assert "Traceback" not in error
    assert ops_server.infer(how, {"x": [1]}) == {"y": [1]}


def test_an_op_may_keep_the_memory_of_an_input(ops_server):
    ops_server.upload("previous", one_node("Previous", VECTOR))
    ops_server.infer("previous", {"x": [1] * 10_000})
    assert ops_server.infer("previous", {"x": [2] * 10_000}) == {"y": [1] * 10_000}


@pytest.mark.parametrize("datatype", ["FP32", "FP64"])
def test_declared_shapes_reach_later_nodes(ops_server, datatype):
    def spec(rows):
        widened = one_node("Widen", {"x": (datatype, ["N", 4])})
        widened["nodes"].append({"op": "MatMul", "inputs": ["y", [[1, 0]] * rows], "outputs": ["z"]})
        return {**widened, "outputs": ["z"]}

    [output] = ops_server.upload("widen", spec(8))["outputs"]
    assert (output["datatype"], output["shape"][1]) == (datatype, 2)
    assert ops_server.infer("widen", {"x": [[1, 2, 3, 4]]}) == {"z": [[20, 0]]}
    assert "[N, 8]" in refusal(ops_server, spec(4))


def test_strings_and_shapes_that_only_a_run_knows(ops_server):
    ops_server.upload("words", one_node("CountWords", {"x": ("BYTES", ["N"])}, ["words", "counts"]))
    assert ops_server.infer("words", {"x": ["é b", "é"]}) == {"words": ["b", "é"], "counts": [1, 2]}
    assert not ops_server.describe("words")["batching"]["enabled"]


def test_a_setup_function_serves_builds_and_runs(ops_server):
    assert ops_server.upload("evens", one_node("Evens", {"x": ("FP32", [2, 6])}))["outputs"][0]["shape"] == [
        2,
        3,
    ]
    assert "must be even" in refusal(ops_server, one_node("Evens", {"x": ("FP32", [5])}))
    ops_server.upload("evens", one_node("Evens", VECTOR))
    assert ops_server.infer("evens", {"x": [1, 2, 3, 4]}) == {"y": [1, 3]}
    assert "must be even" in failure(ops_server, "evens", {"x": [1, 2, 3]})


@pytest.mark.parametrize("datatype", ["BF16", "FP16"])
def test_a_class_is_set_up_at_load(ops_server, datatype):
    ops_server.upload("shift", one_node("Shift", {"x": (datatype, ["N"])}, by=2))
    assert ops_server.infer("shift", {"x": [1.5]}) == {"y": [3.5]}
    assert "by must not be 0" in refusal(ops_server, one_node("Shift", {"x": (datatype, ["N"])}, by=0))


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (one_node("Cube", {"x": ("INT64", ["N"])}), "INT64"),
        (one_node("Widen", {"x": ("FP32", ["N", 5])}), "must have shape [N, 4], not [N, 5]"),
        (one_node("Widen", {"x": ("FP32", ["N", 4])}, time=3), "times"),
        (one_node("Widen", {"x": ("FP32", ["N", 4])}, times=-1), "cannot be a size"),
        (one_node("Shift", {"x": ("FP16", ["N"])}), "by"),
    ],
)
def test_misuse_is_refused_at_build(ops_server, spec, words):
    assert words in refusal(ops_server, spec)


def test_a_misspelt_attribute_in_an_onnx_file_is_refused(ops_server):
    model = parse("(float[N, 4] x) => (float[N, M] y) { y = user.Widen<time = 3>(x) }")
    reply = ops_server.http.put("/models/misspelt", content=model.SerializeToString())
    assert reply.status_code == 422
    assert "did you mean 'times'" in reply.text


@pytest.mark.parametrize(
    ("inputs", "outputs", "function", "words"),
    [
        (["FP23"], ["FP32"], lambda x: x, "did you mean 'FP32'"),
        ("FP32", ["FP32"], lambda x: x, "must be a list"),
        (["FP32"], ["FP32"], lambda x, scale=2.0: x, r"attributes go after a `\*`"),
        (["FP32"], [], lambda x: x, "at least one"),
        (["FP32"], [{"like": 1}], lambda x: x, "position of an earlier input"),
        (["FP32"], [{"shape": [1]}], lambda x: x, "needs one datatype"),
        (["FP32"], [{"lkie": 0}], lambda x: x, "did you mean 'like'"),
        (["FP32"], [{"like": 0, "shape": "N"}], lambda x: x, "list of sizes"),
        (["FP32"], ["FP32"], lambda x, *, scale: x, "give 'scale' a default"),
        (["FP32"], ["FP32"], lambda x, *, table={"a": 1}: x, "an attribute is a number"),
    ],
)
def test_a_wrong_declaration_raises_at_the_decorator(inputs, outputs, function, words):
    with pytest.raises(OpError, match=f"Wrong is wrongly declared: .*{words}"):
        op(inputs=inputs, outputs=outputs, name="Wrong")(function)


def declared(function, **fields):
    op(**{"inputs": ["FP32"], "outputs": ["FP32"], "name": "Declared", **fields})(function)
    return declared_ops.pop()


@pytest.mark.parametrize("spelling", ["float", "float32", np.float32, np.dtype("float32")])
def test_datatypes_are_spelt_as_in_specs(spelling):
    assert declared(lambda x: x, inputs=[spelling]).inputs[0].datatypes == ("FP32",)


def test_a_postponed_annotation_gives_the_type_and_doc():
    def scaled(x, *, scale: "Annotated[float, 'The factor.']" = 1):
        return x * scale

    assert declared(scaled).attributes == (Attribute("scale", "FLOAT", 1.0, "The factor."),)


def test_what_a_setup_returns():
    flatten = declared(lambda x: x.ravel(), setup=lambda x: [[np.prod(x)]])
    assert flatten.setup([(2, 3)], {}) == [(6,)]
    with pytest.raises(OpError, match="one shape for each output"):
        declared(lambda x: x, setup=lambda x: len(x) == 2).setup([(2, 3)], {})


@pytest.mark.parametrize("flags", [[True, True], [False, True, False]])
def test_only_the_last_outputs_may_be_optional(flags):
    with pytest.raises(OpError, match="only its last outputs may be optional"):
        op(inputs=["FP32"], outputs=[{"like": 0, "optional": flag} for flag in flags])(lambda x: x)
