"""Specs through a real server: build, upload, export and inline."""

import json

import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose, assert_array_equal

from opserve import Client, Graph
from opserve.graph.spec.convert import spec_schema
from support.models import minilm_feeds, minilm_file, oracle, parse
from support.node_cases import node_cases
from support.specs import build, node, port, spec

X = [[1, -2], [3, 4]]
DOUBLE = spec(node("AddVectors", ["x", "x"]))


def times(factor):
    return parse("(float[N,2] a) => (float[N,2] b) { b = Mul(a, k) }", 13, k=np.float32(factor))


def test_a_spec_is_served_and_the_same_spec_again_is_no_new_version(server):
    replies = [server.http.put("/models/spec-double/spec", json=DOUBLE) for _ in range(2)]
    assert [(reply.status_code, reply.json()["version"]) for reply in replies] == [(201, 1), (200, 1)]
    assert server.infer("spec-double", {"x": X}) == {"y": [[2, -4], [6, 8]]}


def test_build_gives_a_file_and_portable_needs_no_library(server):
    compiled, portable = (server.http.post("/build", json=DOUBLE, params=q) for q in ({}, {"portable": True}))
    assert onnx.load_from_string(compiled.content).graph.node[0].op_type == "AddVectors"
    (y,) = onnxruntime.InferenceSession(portable.content).run(None, {"x": np.float32(X)})
    assert_array_equal(y, 2 * np.float32(X))


def test_a_faulty_spec_gets_every_problem_and_stores_nothing(server):
    reply = server.http.put(
        "/models/spec-faulty/spec", json=spec(node("Reluu", ["x"], "h"), node("Neg", ["hh"]))
    )
    assert reply.status_code == 422
    assert [problem["path"] for problem in reply.json()["problems"]] == ["/nodes/0/op", "/nodes/1/inputs/0"]
    assert server.http.get("/models/spec-faulty").status_code == 404


def test_a_spec_over_a_limit_is_a_413(server):
    reply = server.http.post("/build", json=spec(*[{}] * 100_001))
    assert (reply.status_code, "100,000 nodes" in reply.json()["error"]) == (413, True)


def test_an_inlined_model_is_pinned_and_outlives_the_original(server):
    for factor in (2, 3):
        server.upload("spec-part", times(factor))
    first = {"model": "spec-part", "version": 1, "inputs": {"a": "x"}, "outputs": {"b": "h"}}
    default = {"model": "spec-part", "inputs": {"a": "h"}, "outputs": {"b": "y"}}
    server.upload("spec-whole", spec(first, default))
    server.upload("spec-part", times(100))
    assert server.http.delete("/models/spec-part").is_success
    assert server.infer("spec-whole", {"x": X}) == {"y": [[6, -12], [18, 24]]}
    reply = server.http.post("/build", json=spec(first, default))
    assert reply.status_code == 422
    assert [problem["path"] for problem in reply.json()["problems"]] == ["/nodes/0/model", "/nodes/1/model"]


def test_exports_of_node_cases_build_again(server):
    for case in node_cases(8):
        server.upload("spec-case", case.model)
        built = server.http.post("/build", content=server.http.get("/models/spec-case/spec").content)
        case.check(oracle(built.content, case.feeds))


def test_minilm_is_exported_and_inlined(server):
    path, feeds = minilm_file("onnx/model_quantized.onnx"), minilm_feeds(np.random.default_rng(0), 8)
    tokens = oracle(str(path), feeds)["last_hidden_state"]
    server.upload("spec-encoder", path.read_bytes())
    exported = server.http.get("/models/spec-encoder/spec").content
    assert_array_equal(oracle(build(exported), feeds)["last_hidden_state"], tokens)
    encode = {
        "model": "spec-encoder",
        "inputs": {name: name for name in feeds},
        "outputs": {"last_hidden_state": "h"},
    }
    inputs = [port(name, "INT64", ["N", "L"]) for name in feeds]
    server.upload("spec-pooled", spec(encode, node("MeanPool", ["h", "attention_mask"]), inputs=inputs))
    pooled = server.infer("spec-pooled", {name: array.tolist() for name, array in feeds.items()})["y"]
    assert_allclose(pooled, tokens.mean(1), atol=1e-5)


def test_a_graph_from_the_builder_is_served(server):
    g = Graph()
    g.output("y", g.input("x", "FP32", ["N", 2]).Relu() * 2 + 1)
    client = Client(server.url)
    client.upload("spec-built", g)
    assert client.infer("spec-built", {"x": np.float32(X)})["y"].tolist() == [[3, 1], [7, 9]]


def test_the_schema_is_published(server):
    assert server.http.get("/spec/schema").json() == json.loads(json.dumps(spec_schema()))
