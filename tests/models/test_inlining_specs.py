"""A spec in a model folder follows the models that it inlines."""

import json

from support.servers import wait_for
from support.stores import write_tree
from support.versions import ask, times, traffic

PORT = {"name": "x", "datatype": "FP32", "shape": ["N", 2]}


def inlining(name):
    node = {"model": name, "inputs": {"x": "x"}, "outputs": {"y": "y"}}
    return json.dumps({"inputs": [PORT], "nodes": [node], "outputs": ["y"]})


def test_a_spec_is_built_again_when_what_it_inlines_changes(start_server, tmp_path):
    files = {"inner.onnx": times(10), "middle.json": inlining("inner"), "outer.json": inlining("middle")}
    models = write_tree(tmp_path / "models", files)
    server = start_server("--models", models)
    with traffic(server, "outer", 1) as answers:
        write_tree(models, {"inner.onnx": times(20)})
        wait_for(lambda: (1, 20) in answers, 20)
    assert answers == {(1, 10), (1, 20)}
    wait_for(lambda: len(server.workers()) == 3)


def test_a_spec_follows_a_stored_model_and_says_when_it_cannot(start_server, tmp_path):
    server = start_server("--models", write_tree(tmp_path / "models", {"outer.json": inlining("inner")}))
    assert ask(server, "outer") == 503
    for factor in (10, 20):
        server.upload("inner", times(factor))
        wait_for(lambda factor=factor: ask(server, "outer") == (1, factor), 20)
    server.http.delete("/models/inner").raise_for_status()
    error = wait_for(lambda: server.describe("outer")["error"], 20)
    assert "stale" in error
    assert "'inner'" in error
    assert ask(server, "outer") == (1, 20)
    server.upload("inner", times(30))
    wait_for(lambda: ask(server, "outer") == (1, 30), 20)
    assert server.describe("outer")["error"] is None


def test_specs_that_come_to_inline_each_other_are_refused_and_keep_serving(start_server, tmp_path):
    spec = {
        "inputs": [PORT],
        "nodes": [{"op": "Mul", "inputs": ["x", 3], "outputs": ["y"]}],
        "outputs": ["y"],
    }
    models = write_tree(tmp_path / "models", {"a.json": json.dumps(spec), "b.json": inlining("a")})
    server = start_server("--models", models)
    write_tree(models, {"a.json": inlining("b")})
    assert "inlines itself" in wait_for(lambda: server.describe("a")["error"], 20)
    assert ask(server, "a") == ask(server, "b") == (1, 3)
