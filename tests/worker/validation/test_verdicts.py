"""The session decides what is valid, and the report says everything at once."""

import itertools
import json

import numpy as np
import onnx
import pytest

from support.models import bare_session, oracle, parse
from support.servers import run_cli

RELU = "(float[N] x) => (float[N] y) { [act] y = Relu(x) }"


def refusal(server, model):
    """The errors in the reply to an upload."""
    reply = server.http.put("/models/refused", content=model.SerializeToString())
    assert reply.status_code == 422, reply.text
    assert "onnxruntime" not in reply.text
    assert str(server.store.parent) not in reply.text
    return [problem for problem in reply.json()["problems"] if problem["severity"] == "error"]


def validate(server, model):
    return server.http.post("/validate", content=model.SerializeToString()).json()


def loads(model):
    try:
        bare_session(model)
    except Exception:
        return False
    return True


def with_versions(ir_version=10, opset=21):
    model = parse(RELU, opset)
    model.ir_version = ir_version
    return model


def first_refused(version):
    return next(number for number in itertools.count(10) if not loads(with_versions(**{version: number})))


@pytest.mark.parametrize("version", ["ir_version", "opset"])
def test_a_version_one_above_the_runtimes(server, version):
    found = first_refused(version)
    [problem] = refusal(server, with_versions(**{version: found}))
    assert problem["code"] == f"unsupported_{version}"
    assert f" {found}" in problem["message"]
    assert f"supports up to {found - 1}" in problem["message"]


def test_an_op_with_no_kernel_at_its_opset(server):
    model = parse(RELU, opset=5)
    onnx.checker.check_model(model, full_check=True)
    [problem] = refusal(server, model)
    assert (problem["code"], problem["node"], problem["op"]) == ("no_kernel", "act", "Relu")
    assert "opset 5" in problem["message"]
    assert "such as 6" in problem["message"]
    assert loads(parse(RELU, opset=6))


def test_every_op_with_no_kernel_for_its_type(server):
    model = parse("(int16[N] x) => (int16[N] y) { [act] h = Relu(x) [top] y = Max(h, x) }")
    problems = refusal(server, model)
    assert [(p["code"], p["node"]) for p in problems] == [("no_kernel", "act"), ("no_kernel", "top")]
    assert all("FP32" in problem["message"] for problem in problems)
    assert "no kernel for INT16" in problems[1]["message"]


def test_an_op_from_a_later_opset(server):
    [problem] = refusal(server, parse("(float[N] x) => (float[N] y) { y = Mish(x) }", opset=13))
    assert (problem["code"], problem["node"]) == ("wrong_opset", "Mish_0")
    assert "such as 18" in problem["message"]


def test_two_unknown_ops_with_their_nearest_names(server):
    model = parse("(float[N] x) => (float[N] y) { [a] h = Sofmax(x) [b] y = user.AddVector(h, x) }")
    first, second = refusal(server, model)
    assert (first["code"], first["node"], first["op"]) == ("unknown_op", "a", "Sofmax")
    assert "domain ai.onnx:" in first["message"]
    assert "Softmax" in first["message"]
    assert (second["code"], second["node"], second["op"]) == ("unknown_op", "b", "AddVector")
    assert "domain user:" in second["message"]
    assert "AddVectors (domain ai.opserve)" in second["message"]


def test_unknown_ops_in_subgraphs_and_functions_come_with_every_other_problem(server):
    model = parse("""(float[N] x, bool c) => (float[N] y) {
        h = user.Twice(x)
        y = If(c) <then_branch = a () => (float[N] p) { [branch] p = user.InBranch(h) },
                   else_branch = b () => (float[N] q) { q = ai.opserve.AddVectors(h, h) }>
    }
    <domain: "user", opset_import: ["user": 1]> Twice (a) => (b) { [body] b = user.InFunction(a) }""")
    model.ir_version = first_refused("ir_version")
    assert [(problem["code"], problem.get("node")) for problem in refusal(server, model)] == [
        ("unsupported_ir_version", None),
        ("unknown_op", "branch"),
        ("unknown_op", "body"),
    ]


@pytest.mark.parametrize(
    ("graph", "node", "words"),
    [
        ("(float[2,3] x) => (float[2,3] y) { y = MatMul(x, x) }", "MatMul_0", "Incompatible dimensions"),
        ('(float[N] x) => (float[N] y) { ["/a/act"] y = Relu<slope = 1>(x) }', "/a/act", "attribute: slope"),
        ("(string[N] x) => (string[N] y) { [act] y = Relu(x) }", "act", "tensor(string)"),
        ("(float[N] x) => (float[N] y) { y = Relu(z) }", None, "'z' is not a graph input"),
    ],
)
def test_what_only_the_runtime_refuses_is_given_in_its_words(server, graph, node, words):
    [problem] = refusal(server, parse(graph))
    assert (problem["code"], problem.get("node")) == ("session_refused", node)
    assert words in problem["message"]


def test_a_missing_locale_gives_the_remedy(server):
    graph = """(string[N] x) => (string[N] y) {{
        y = StringNormalizer<locale = "{}", case_change_action = "LOWER">(x)
    }}"""
    [problem] = refusal(server, parse(graph.format("xx_YY.UTF-8")))
    assert problem["code"] == "missing_locale"
    assert all(words in problem["message"] for words in ("xx_YY.UTF-8", "locale-gen", "C.UTF-8"))

    server.upload("locale", parse(graph.format("C.UTF-8")))
    assert server.infer("locale", {"x": ["ÉCOLE"]}) == {"y": ["école"]}


@pytest.mark.parametrize(
    ("graph", "opset", "code"),
    [
        ("(float[N,2] x) => (float[N,2] y) { y = Neg(h) h = Add(x, w) }", 21, "checker"),
        ("(float[N,2] x) => (float[N,2] y) { y = LayerNormalization(x, w) }", 14, "checker"),
        ("(float[1,2] x) => (float[1,3] y) { y = Add(x, w) }", 21, "shape_inference"),
    ],
    ids=["unsorted", "early-layer-norm", "wrong-output-shape"],
)
def test_what_only_onnx_dislikes_is_served_with_a_warning(server, graph, opset, code):
    model = parse(graph, opset, w=np.float32([1, 2]))
    report = validate(server, model)
    assert report["valid"]
    assert [(p["severity"], p["code"]) for p in report["problems"]] == [("warning", code)]

    server.upload("disliked", model)
    x = np.float32([[1, 4]])
    np.testing.assert_allclose(server.infer("disliked", {"x": x.tolist()})["y"], oracle(model, {"x": x})["y"])


def test_doubly_named_nodes_are_served(server):
    model = parse("(float[N] x) => (float[N] y) { [same] h = Neg(x) [same] y = Relu(h) }")
    assert not loads(model)
    server.upload("twins", model)
    assert server.infer("twins", {"x": [-2, 3]}) == {"y": [2, 0]}


def test_a_model_that_kills_the_loader(server):
    lowest = np.iinfo(np.int32).min
    graph = "(int32[1] x) => (int32[1] y) { h = Div(a, b) y = Add(x, h) }"
    [problem] = refusal(server, parse(graph, a=np.int32([lowest]), b=np.int32([-1])))
    assert problem["code"] == "load_crashed"
    assert validate(server, parse(RELU))["valid"]


def test_a_model_whose_trial_run_never_ends(start_server):
    graph = """(float[1] x) => (float[1] y) <bool yes = {1}> {
        y = Loop("", yes, x) <body = b (int64 i, bool go, float[1] s) => (bool on, float[1] t) {
            on = Identity(go) t = Neg(s)
        }>
    }"""
    [problem] = refusal(start_server("--load-timeout-s", 4), parse(graph))
    assert problem["code"].endswith("_timeout")
    assert "endless Loop" in problem["message"]


def test_made_up_input_that_does_not_suit_is_a_warning(server):
    model = parse("(float[N] x) => (float[7,13] y) { [fold] y = Reshape(x, shape) }", shape=[7, 13])
    report = validate(server, model)
    assert report["valid"]
    [problem] = report["problems"]
    assert (problem["severity"], problem["code"], problem["node"]) == ("warning", "trial_failed", "fold")
    assert "example" in problem["message"]


def test_the_report_on_a_good_model(server):
    graph = """(float[N,2] x, float[2] bias, optional(int64[1]) unused)
            => (float[N,2] y, seq(float[?,2]) rows) {
        a = Add(x, bias) b = Add(a, x) y = com.microsoft.Gelu(b) rows = SequenceConstruct(a, b)
    }"""
    model = parse(graph, bias=np.float32([1, 2]))
    report = validate(server, model)
    assert (report["valid"], report["problems"]) == (True, [])
    assert report["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": ["N", 2]},
        {"name": "bias", "datatype": "FP32", "shape": [2], "optional": True},
        {"name": "unused", "datatype": "INT64", "shape": [1], "optional": True},
    ]
    assert [(port["name"], port.get("kind")) for port in report["outputs"]] == [
        ("y", None),
        ("rows", "sequence"),
    ]
    assert report["opsets"] == {"ai.onnx": 21, "com.microsoft": 1}
    assert report["op_counts"] == {"Add": 2, "Gelu": 1, "SequenceConstruct": 1}
    assert report["size_bytes"] == model.ByteSize()
    assert report["batching"]["reason"]


@pytest.mark.parametrize(("op", "shape"), [("Relu", ["N", 2]), ("com.microsoft.Gelu", None)])
def test_an_output_that_the_file_leaves_untyped(server, op, shape):
    model = parse(f"(float[N,2] x) => (float[N,2] y) {{ y = {op}(x) }}")
    model.graph.output[0].ClearField("type")
    assert validate(server, model)["outputs"] == [{"name": "y", "datatype": "FP32", "shape": shape}]


def test_the_weights_of_an_old_model_are_not_inputs(server):
    model = parse("(float[N,2] x, float[2] w) => (float[N,2] y) { y = Add(x, w) }", 8, w=np.float32([1, 2]))
    model.ir_version = 3
    assert [port["name"] for port in validate(server, model)["inputs"]] == ["x"]


def test_the_command_gives_the_servers_report(server, tmp_path):
    good, bad = parse(RELU), parse(RELU.replace("Relu", "Rleu"))
    onnx.save(good, tmp_path / "good.onnx")
    onnx.save(bad, tmp_path / "bad.onnx")

    done = run_cli("validate", tmp_path / "good.onnx", "--json")
    assert (done.returncode, json.loads(done.stdout)) == (0, validate(server, good))
    done = run_cli("validate", tmp_path / "bad.onnx")
    assert done.returncode == 1
    assert "Rleu" in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
