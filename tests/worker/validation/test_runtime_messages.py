"""The runtime's messages reach a client without C++ and without the server's folders."""

import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from opserve.errors import status_of
from opserve.worker.runtime_errors import plain_text, run_error
from support.models import parse

ROWS = [[1, 2, 3], [4, 5, 6]]
FAILURES = {
    "signature": (
        '(float[N,M] x) => (float[4] y) <int64[1] s = {4}> { ["/encoder/layer.0/r"] y = Reshape(x, s) }',
        {"x": ROWS},
        "node '/encoder/layer.0/r' (Reshape): The input tensor cannot be reshaped to the requested shape.",
    ),
    "bare-function": (
        "(float[N,M] x) => (float[N,M] y) { y = MatMul(x, x) }",
        {"x": ROWS},
        "node 'MatMul_0' (MatMul): MatMul dimension mismatch.",
    ),
    "subgraph": (
        """(float[N,M] x, int64[K] i, bool c) => (float[K,M] y) {
            y = If(c) <then_branch = a () => (float[K,M] p) { [pick] p = Gather(x, i) },
                       else_branch = b () => (float[K,M] q) { q = Neg(x) }>
        }""",
        {"x": ROWS, "i": [9], "c": True},
        "node 'pick' (Gather): indices element out of data bounds, idx=9",
    ),
    "category": (
        """(string[N,1] x) => (float[N,1,1] y) {
            [city] y = ai.onnx.ml.OneHotEncoder<cats_strings = ["a"], zeros = 0>(x)
        }""",
        {"x": [["z"]]},
        "node 'city' (OneHotEncoder): an input holds a category that the model was not trained on",
    ),
}


@pytest.mark.parametrize("kind", FAILURES)
def test_a_failed_run_names_the_node_and_the_reason(server, kind):
    graph, inputs, words = FAILURES[kind]
    server.upload(f"failing-{kind}", parse(graph))
    reply = server.post(f"failing-{kind}", inputs)
    assert reply.status_code == 400
    assert words in reply.json()["error"]
    assert not any(noise in reply.text for noise in ("::", ".h:", ".cc:", "ONNXRuntimeError", "was false"))


ODD_NAMES = [
    "two\nlines",
    "ends\r\n",
    "tab\tand\u2028break",
    'it\'s (a), "b") c',
    "a' Status Message: b",
    "Unknown Category bad_alloc",
    "é日本🙂 {0} %s \\",
    "/tmp/a.cc:12 b",
]


def named(graph, name):
    model = parse(graph)
    model.graph.node[0].name = name
    return model


@pytest.mark.parametrize(("name", "shown"), [*zip(ODD_NAMES, ODD_NAMES, strict=True), ("a\0b", "a_b_0")])
def test_a_failed_run_keeps_any_name(server, name, shown):
    server.upload("odd", named("(float[N,M] x) => (float[N,M] y) { y = MatMul(x, x) }", name))
    reply = server.post("odd", {"x": ROWS})
    assert (reply.status_code, reply.json()["code"]) == (400, "run_failed")
    assert reply.json()["error"] == f"The model failed at node '{shown}' (MatMul): MatMul dimension mismatch."
    assert reply.json()["problems"][0]["node"] == shown


@pytest.mark.parametrize("name", ODD_NAMES)
@pytest.mark.parametrize(
    "graph",
    [
        "(float[2,3] x) => (float[2,3] y) { y = MatMul(x, x) }",
        "(float[N] x) => (float[N] y) { y = Relu<slope = 1>(x) }",
        "(string[N] x) => (string[N] y) { y = Relu(x) }",
    ],
    ids=["shape", "attribute", "type"],
)
def test_a_refusal_keeps_any_name(server, graph, name):
    problems = server.http.post("/validate", content=named(graph, name).SerializeToString()).json()[
        "problems"
    ]
    assert [problem.get("node") for problem in problems] == [name]


def test_a_run_that_needs_too_much_memory_names_the_setting(server):
    server.upload("greedy", parse("(int64[1] n) => (float[K] y) { y = ConstantOfShape(n) }"))
    assert "memory_mb" in server.post("greedy", {"n": [2**50]}).json()["error"]


def test_folders_are_dropped_and_names_that_look_like_paths_are_kept(tmp_path):
    text = plain_text(f'Tensor /encoder/layer.0/w cannot be read from "{tmp_path}/staging/w.bin"\n')
    assert text == 'Tensor /encoder/layer.0/w cannot be read from "w.bin".'


AT_NODE = "Non-zero status code returned while running Reshape node. Name:'r' Status Message: "


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (runtime.InvalidArgument("Got invalid dimensions for input: x"), 400, "run_failed"),
        (runtime.RuntimeException(AT_NODE + "The input tensor cannot be reshaped"), 400, "run_failed"),
        (runtime.Fail(AT_NODE + "Unknown Category"), 400, "unknown_category"),
        (runtime.RuntimeException(AT_NODE + "Failed to allocate memory"), 500, "out_of_memory"),
        (MemoryError(), 500, "out_of_memory"),
        (runtime.EPFail(AT_NODE + "The device is lost"), 500, "run_failed"),
        (runtime.Fail("The execution plan is missing"), 500, "run_failed"),
        (KeyError("y"), 500, "run_failed"),
    ],
)
def test_only_a_failure_that_the_input_may_have_caused_is_the_callers(error, status, code):
    assert (status_of(run_error(error)), run_error(error).code) == (status, code)
