"""Inspecting through a real server, against NumPy."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from opserve import BadRequest, Client, DeadlineExceeded, WorkerDied
from support.models import parse
from support.servers import Server, run_cli
from support.tabular import margin_op
from support.versions import times_with_data

W = np.float32([[1, -2], [3, -4]])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspection")
    (folder / "margin.py").write_text(margin_op(1))
    with Server(folder, "--ops", "margin.py") as running:
        yield running


@pytest.fixture
def inspect(server):
    def run(graph, inputs, tensors=(), settings=None, **weights):
        server.upload("m", parse(graph, **weights), **settings or {})
        with Client(server.url) as client:
            report = client.inspect("m", inputs, tensors=tensors)
        return report | {"by_name": {tensor["name"]: tensor for tensor in report["tensors"]}}

    yield run
    server.http.delete("/models/m")


def test_every_tensor_under_its_uploaded_name(inspect, server):
    graph = """(float[N, 2] x) => (float[N, 2] y) {
        h = MatMul(x, w)  g = user.Margin(h)  [root] r = Sqrt(g)  b = Cast<to = 16>(r)  y = Cast<to
            = 1>(b) }"""
    x = np.float32([[1, 2], [3, 0]])
    report = inspect(graph, {"x": x}, ["g", "w"], w=W)
    assert list(report["by_name"]) == ["x", "w", "h", "g", "r", "b", "y"]
    h, g, r, b = (report["by_name"][name] for name in "hgrb")
    assert_allclose(g["data"], x @ W + 1)
    assert (h["node"], h["shape"], h["min"], h["max"], h["mean"]) == (
        "MatMul_0",
        [2, 2],
        -10,
        7,
        (x @ W).mean(),
    )
    assert ("data" in h, r["non_finite"], r["min"], b["datatype"], b["non_finite"]) == (
        False,
        2,
        2,
        "BF16",
        2,
    )
    assert (report["first_non_finite"], report["failed"]) == (
        {"node": "root", "op": "Sqrt", "tensor": "r"},
        None,
    )

    printed = run_cli("inspect", "m", "x=[[1, 2]]", "--tensor", "h", "--url", server.url).stdout
    assert "h = [[7.0,-10.0]]\nThe first NaN or infinity is in 'r', from 'root' (Sqrt)." in printed
    as_json = run_cli("inspect", "m", "x=[[1, 2]]", "--tensor", "h", "--json", "--url", server.url).stdout
    assert json.loads(as_json)["tensors"][1]["data"] == [[7, -10]]


@pytest.mark.parametrize(
    ("x", "mask", "culprit"),
    [([1, 2], [0, -np.inf], None), ([1, 2], [-np.inf] * 2, "y"), ([np.nan, 1], [0, 0], None)],
)
def test_a_mask_is_blamed_only_if_it_does_harm_and_a_bad_input_never(inspect, x, mask, culprit):
    report = inspect(
        "(float[2] x) => (float[2] y) { s = Add(x, m) y = Softmax(s) }", {"x": x}, m=np.float32(mask)
    )
    assert (report["first_non_finite"] or {}).get("tensor") == culprit


@pytest.mark.parametrize(
    ("step", "functions"),
    [
        ("b = Add(a, z)", ""),
        (
            "b = If(c) <then_branch = t () => (float[?] p) { p = Add(a, z) }, else_branch = e () => "
            "(float[?] q) { q = Neg(a) }>",
            "",
        ),
        (
            "b = user.Plus(a, z)",
            '<domain: "user", opset_import: ["": 21]> Plus (p, q) => (r) { s = Abs(p) r = Add(s, q) }',
        ),
    ],
    ids=["node", "branch", "function"],
)
def test_a_node_that_fails(inspect, step, functions):
    graph = (
        f"(float[N] x, float[M] z, bool c) => (float[?] y) {{ a = Neg(x) [bad] {step} y = "
        f"Abs(b) }} {functions}"
    )
    report = inspect(graph, {"x": [1, 2], "z": [1, 2, 3], "c": True})
    assert (report["failed"]["node"], list(report["by_name"])) == ("bad", ["x", "z", "c", "a"])
    assert [each["shape"] for each in report["failed"]["inputs"] if each["name"] != "c"] == [[2], [3]]


def test_strings_maps_and_an_unknown_name(inspect):
    graph = """(float[N, 2] x) => (seq(map(int64, float)) scores, string[N, 2] t) {
        scores = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x)  t = Cast<to = 8>(x) }"""
    found = inspect(graph, {"x": [[1, 3]]}, ["scores"])["by_name"]
    assert (found["scores"]["data"], found["scores"]["mean"], found["t"]["mean"]) == (
        [{"0": 1, "1": 3}],
        2,
        None,
    )
    with pytest.raises(BadRequest, match="nearest are 'scores'"):
        inspect(graph, {"x": [[1, 3]]}, ["score"])


def test_external_data(server):
    parts = [
        ("model" if name == "model.onnx" else "data", (name, data))
        for name, data in times_with_data(3, "w.bin").items()
    ]
    server.http.put("/models/external", files=parts).raise_for_status()
    reply = server.http.post(
        "/models/external/inspect", json={"inputs": {"x": [[1, 2]]}, "tensors": ["k", "y"]}
    )
    assert [tensor.get("data") for tensor in reply.json()["tensors"]] == [None, [3, 3], [[3, 6]]]


def test_serving_outlives_an_endless_or_crashing_inspection(inspect, server):
    loop = """(int64 n, int64 d) => (int64 y) { q = Div(n, d)  y = Loop(q, , n) <body = b (int64 i,
        bool c, int64 v) =>
        (bool again, int64 w) { again = Identity(c) w = Neg(v) }> }"""
    with pytest.raises(DeadlineExceeded):
        inspect(loop, {"n": 2**60, "d": 1}, settings={"timeout_ms": 300})
    with pytest.raises(WorkerDied):
        inspect(loop, {"n": -(2**63), "d": -1})
    assert server.infer("m", {"n": 2, "d": 1}) == {"y": 2}


def test_a_mask_that_is_made_to_size_hides_no_nan(inspect):
    graph = """(float[N, N] x) => (float[N, N] y) { s = Shape(x)
        full = ConstantOfShape<value = float[1] {-inf}>(s)  mask = Trilu(full, one)  masked = Add(x, mask)
        p = Softmax(masked)  scaled = Mul(p, x)  [root] y = Sqrt(scaled) }"""
    assert inspect(graph, {"x": [[1, 2], [3, 4]]}, one=np.int64(1))["first_non_finite"] is None
    assert inspect(graph, {"x": [[-1, 2], [3, 4]]}, one=np.int64(1))["first_non_finite"]["node"] == "root"
