"""Which uploads replace a live model, and which are refused."""

import json
from hashlib import sha256

import numpy as np
import onnx
import pytest

from support.models import parse
from support.specs import build, node, port, spec
from support.stores import write_tree
from support.tabular import WEIGHTS, dense, reference
from support.versions import ask, times

EXAMPLE = {"inputs": {"ids": [[0, 5]]}}
SHORT_IMPUTER = spec(
    node("Imputer", ["x"], imputed_value_floats=[1.0, 2.0]), inputs=[port("x", shape=("N", 3))]
)


def put(server, name, model, **query):
    return server.http.put(f"/models/{name}", content=model.SerializeToString(), params=query)


def codes(described, severity):
    return [problem["code"] for problem in described["problems"] if problem["severity"] == severity]


def lookup(rows, input_name="ids"):
    """Only its data, and no size in its graph, says whether it can answer the example."""
    graph = f"(int64[N, 2] {input_name}) => (float[N, 2] y) {{ y = Gather(table, {input_name}) }}"
    return parse(graph, table=np.arange(rows, dtype=np.float32))


def test_transposed_weights_are_refused_and_the_live_version_answers(server):
    server.upload("dense", dense(), example={"inputs": {"x": [[1, 2, 3]]}})
    reply = put(server, "dense", dense(WEIGHTS.T))
    assert (reply.status_code, codes(reply.json(), "error")) == (422, ["cannot_run", "example_failed"])
    assert "FP32 [N, 3]" in reply.json()["error"]
    assert "FP32 [2, 3]" in reply.json()["error"]
    assert server.infer("dense", {"x": [[1, 2, 3]]})["y"] == reference([[1, 2, 3]]).tolist()
    assert server.describe("dense")["versions"] == [1]
    report = server.http.post("/validate", content=dense(WEIGHTS.T).SerializeToString()).json()
    assert (report["valid"], codes(report, "error")) == (False, ["cannot_run"])


@pytest.mark.parametrize(
    "first",
    ["ai.onnx.ml.Imputer<imputed_value_floats = [1.0, 2.0]>", 'ai.onnx.ml.Normalizer<norm = "L1">'],
)
@pytest.mark.parametrize("is_in_function", [False, True])
def test_a_file_that_fails_on_every_input_is_refused(server, first, is_in_function):
    product = "user.Product" if is_in_function else "MatMul"
    graph = f"(float[N, 3] x) => (float[N, 1] y) {{ a = {first}(x) y = {product}(a, w) }}"
    function = '<domain: "user", opset_import: ["": 21]> Product (a, b) => (c) { c = MatMul(a, b) }'
    reply = put(server, "never", parse(graph + function * is_in_function, w=np.float32([[1], [2]])))
    assert (reply.status_code, codes(reply.json(), "error")) == (422, ["cannot_run"])


@pytest.mark.parametrize("is_loaded", [True, False])
def test_failing_the_example_that_the_live_version_passes_is_refused_unless_forced(server, is_loaded):
    name = f"lookup-{is_loaded}"
    server.upload(name, lookup(10), example=EXAMPLE)
    if not is_loaded:
        server.http.post(f"/v2/repository/models/{name}/unload").raise_for_status()
    reply = put(server, name, lookup(4))
    assert (reply.status_code, codes(reply.json(), "error")) == (422, ["example_failed"])
    assert "Version 1 has the same inputs and passes it" in reply.json()["error"]

    forced = put(server, name, lookup(4), force=True).json()
    assert (forced["default_version"], codes(forced, "error")) == (2, [])
    assert server.http.get(f"/models/{name}/history").json()["events"][0]["forced"]
    assert put(server, name, lookup(3)).status_code == 201, "the live version no longer passes it"


def test_other_inputs_only_warn_unless_strict(server):
    server.upload("renamed", lookup(10), example=EXAMPLE)
    reply = put(server, "renamed", lookup(10, "tokens"), strict=True)
    assert (reply.status_code, codes(reply.json(), "error")) == (422, ["example_failed", "signature_changed"])
    assert "input 'ids' is gone; input 'tokens' (INT64 [-1, 2]) is new" in reply.text
    assert "With strict, this is refused. Nothing was stored" in reply.json()["error"]

    assert put(server, "renamed", lookup(10, "tokens")).status_code == 201
    assert [w["code"] for w in server.describe("renamed")["warnings"]] == [
        "example_failed",
        "signature_changed",
    ]


@pytest.mark.parametrize(
    ("ports", "said"),
    [
        ("(float[rows, 2] x) => (float[rows, 2] y, float[rows, 2] z)", None),
        (
            "(float[N, 3] x) => (float[N, 3] y, float[N, 3] z)",
            "input 'x' was FP32 [-1, 2] and is FP32 [-1, 3]",
        ),
        ("(double[N, 2] x) => (double[N, 2] y, double[N, 2] z)", "output 'y' was FP32 [-1, 2] and is FP64"),
        ("(float[N, 2] x) => (float[N, 2] z, float[N, 2] y)", "in the order ['z', 'y']"),
        ("(float[N, 2] x) => (float[N, 2] y)", "output 'z' is gone"),
    ],
)
def test_a_strict_model_keeps_its_signature(server, ports, said):
    body = "{ y = Relu(x) z = Neg(x) }"
    server.upload("kept", parse(f"(float[N, 2] x) => (float[N, 2] y, float[N, 2] z) {body}"), strict=True)
    reply = put(server, "kept", parse(f"{ports} {body}"))
    assert reply.status_code == (422 if said else 201)
    assert not said or said in reply.json()["error"]


def test_a_warning_that_no_caller_feels_passes_strict(server):
    model = parse("(float[N] x) => (float[N] y) { lost = Neg(x) y = Relu(x) }")
    reply = put(server, "unused", model, strict=True)
    assert (reply.status_code, codes(reply.json(), "warning")) == (201, ["unused_node"])


def test_a_wrong_attribute_size_refuses_a_spec_and_warns_on_a_file(server):
    reply = server.http.put("/models/imputer/spec", json=SHORT_IMPUTER)
    assert (reply.status_code, codes(reply.json(), "error")) == (422, ["attribute_size"])
    model = build(SHORT_IMPUTER, checks_sizes=False)
    assert put(server, "imputer", model, strict=True).status_code == 422
    assert "attribute_size" in codes(put(server, "imputer", model).json(), "warning")
    exported = server.http.get("/models/imputer/spec").json()
    assert server.http.put("/models/imputer-again/spec", json=exported).status_code == 201


def test_what_is_stored_keeps_loading(start_server, tmp_path):
    write_tree(tmp_path, {"models/imputer.json": json.dumps(SHORT_IMPUTER)})
    first = start_server()
    put(first, "broken", dense(WEIGHTS.T), force=True).raise_for_status()
    first.http.patch("/models/broken/settings", json={"strict": True}).raise_for_status()
    server = start_server("--models", "models")
    for name, code in {"broken": "cannot_run", "imputer": "attribute_size"}.items():
        described = server.describe(name)
        assert described["state"] == "ready"
        assert code in [warning["code"] for warning in described["warnings"]]


def test_a_pinned_model_keeps_its_rollback(server):
    server.upload("pinned", times(1))
    server.upload("pinned", times(2), default_version=1, pinned=True)
    for factor, status in ((2, 200), (3, 201)):
        assert put(server, "pinned", times(factor), force=True).status_code == status
        assert ask(server, "pinned") == (1, 1)
    server.http.delete("/models/pinned/versions/1").raise_for_status()
    server.http.delete("/models/pinned/versions/2").raise_for_status()
    server.upload("pinned", times(4))
    assert ask(server, "pinned") == (3, 3), "it was never activated, and is the default only as the highest"
    server.upload("pinned", times(4), pinned=False)
    server.upload("pinned", times(4))
    assert ask(server, "pinned") == (4, 4)


def test_the_history_shows_every_move_of_the_default(server):
    for factor in (1, 2, 3):
        server.upload("moves", times(factor))
    for number in (1, None):
        server.http.patch("/models/moves/settings", json={"default_version": number}).raise_for_status()
    server.http.delete("/models/moves/versions/3").raise_for_status()
    events = server.http.get("/models/moves/history").json()["events"]
    assert [event["changes"]["default_version"] for event in events] == [2, 3, 1, 3, 2, 1]
    assert ask(server, "moves") == (2, 2)


def test_a_version_says_where_it_came_from(start_server, tmp_path):
    model = times(1)
    onnx.helper.set_model_props(model, {"author": "<b>Zoë</b>", "vocabulary": "x" * 10_000})
    write_tree(tmp_path, {"models/found.onnx": model.SerializeToString()})
    put(start_server(), "sent", model, note="first\ntry").raise_for_status()
    server = start_server("--models", "models")
    for name, note in {"sent": "first\ntry", "found": None}.items():
        described = server.describe(name)
        assert (described["sha256"], described["note"]) == (
            sha256(model.SerializeToString()).hexdigest(),
            note,
        )
        assert described["metadata"] == {"author": "<b>Zoë</b>", "vocabulary": "x" * 4096 + "..."}
        assert described["created"].endswith("+00:00")
    assert put(server, "sent", times(2), note="x" * 1001).status_code == 400
