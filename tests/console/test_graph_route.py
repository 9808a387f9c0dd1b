"""GET /models/{name}/graph."""

import numpy as np
import onnx
import pytest

from support.console import DOUBLE, serve_with_timings
from support.models import minilm_feeds, minilm_file, parse


def drawing_of(server, name):
    reply = server.http.get(f"/models/{name}/graph")
    assert reply.status_code == 200, reply.text
    return reply.json()


def named_edges(drawing):
    names = [node["name"] for node in drawing["nodes"]]
    return {(names[edge["from"]], names[edge["to"]]) for edge in drawing["edges"]}


def assert_well_laid_out(drawing):
    centres = np.array([node["center"] for node in drawing["nodes"]])
    assert ((centres > 0) & (centres < drawing["size"])).all()
    apart = (abs(centres[:, None] - centres) >= drawing["node_size"]).any(axis=-1)
    assert (apart | np.eye(len(centres), dtype=bool)).all()
    for edge in drawing["edges"]:
        ends = np.array([edge["points"][0], edge["points"][-1]])
        assert ends[0, 1] <= ends[1, 1]
        assert (
            abs(ends - centres[[edge["from"], edge["to"]]]) <= np.divide(drawing["node_size"], 2) + 1
        ).all()


@pytest.mark.slow
def test_minilm_is_drawn_whole_under_the_names_of_its_timings(server):
    feeds = {name: ids.tolist() for name, ids in minilm_feeds(np.random.default_rng(0), 8).items()}
    timings = serve_with_timings(server, "drawn-minilm", minilm_file().read_bytes(), feeds)
    drawing = drawing_of(server, "drawn-minilm")
    server.http.delete("/models/drawn-minilm")

    nodes = [node for node in onnx.load(minilm_file()).graph.node if node.op_type != "Constant"]
    makers = {name: name for name in feeds} | {name: node.name for node in nodes for name in node.output}
    wanted = {(makers[name], node.name) for node in nodes for name in node.input if name in makers}
    assert named_edges(drawing) == wanted | {(makers["last_hidden_state"], "last_hidden_state")}
    assert {name for row in timings["nodes"] for name in row["sources"]} <= {node.name for node in nodes}

    assert_well_laid_out(drawing)


def test_unnamed_nodes_and_subgraphs_match_the_timings(server):
    model = parse("""(float[2] x, int64 n) => (float[2] y) {
        s = Sin(x)
        y = Loop(n, , x) <body = turn(int64 i, bool go, float[2] v) => (bool on, float[2] w) {
            on = Identity(go)
            w = Add(v, s)
        }>
    }""")
    timings = serve_with_timings(server, "drawn-loop", model, {"x": [1, 2], "n": 3})
    drawing = drawing_of(server, "drawn-loop")
    parents = {node["name"]: node["parent"] for node in drawing["nodes"]}
    assert {row["name"]: row["parent"] for row in timings["nodes"]}.items() <= parents.items()
    assert parents["Add_3"] == "Loop_1"
    assert_well_laid_out(drawing)
    assert named_edges(drawing) == {
        *[("x", "Sin_0"), ("x", "Loop_1"), ("n", "Loop_1"), ("Loop_1", "y")],
        *[("x", "Add_3"), ("Sin_0", "Add_3"), ("Add_3", "Loop_1"), ("Identity_2", "Loop_1")],
    }


def test_weights_and_attributes_stay_out(server):
    graph = """(float[1] x) => (float[1] y) {
        c = Constant<value = float[1] {54321.0}>()
        a = Add(x, secret)
        b = Mul(a, c)
        y = LeakyRelu<alpha = 98765.0>(b)
    }"""
    server.upload("drawn-secrets", parse(graph, secret=np.float32([24680])))
    text = server.http.get("/models/drawn-secrets/graph").text
    assert "LeakyRelu" in text
    assert not [word for word in ("54321", "98765", "24680", "secret", "alpha") if word in text]


def test_each_version_has_its_own_drawing(server):
    server.upload("drawn-twice", DOUBLE)
    assert named_edges(drawing_of(server, "drawn-twice")) == {("x", "double"), ("double", "y")}
    server.upload("drawn-twice", parse("(float[2] a) => (float[2] a) {}"))
    assert [node["kind"] for node in drawing_of(server, "drawn-twice")["nodes"]] == ["input", "output"]
    assert ("x", "double") in named_edges(drawing_of(server, "drawn-twice/versions/1"))
    assert server.http.get("/models/drawn-twice/versions/3/graph").status_code == 404
