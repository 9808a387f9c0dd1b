"""Timings speak of the uploaded nodes, whatever the runtime has made of them."""

import numpy as np
import onnx
import pytest

from support.models import minilm_feeds, minilm_file, parse
from support.timings import profile, sampled


def ones(*shape):
    return np.ones(shape, np.float32)


def sources_of(nodes):
    return {name: node["sources"] for name, node in nodes.items()}


def test_a_fused_node_names_all_that_it_replaced(server):
    graph = """(float[N,128] x) => (float[N,128] y) {
        [dense] a = MatMul(x, w) [bias] b = Add(a, c) [act] h = Relu(b) [last] y = Softmax(h)
    }"""
    server.upload("fused", parse(graph, w=ones(128, 128), c=ones(128)))
    server.infer("fused", {"x": ones(1, 128).tolist()})
    nodes = {node["name"]: node for node in sampled(server, "fused")["nodes"]}
    assert sources_of(nodes) == {"dense (FusedGemm)": ["dense", "bias", "act"], "last": ["last"]}


def test_unnamed_and_doubly_named_nodes_have_the_same_names_in_every_version(server):
    graph = "(float[N] x) => (float[N] y) { a = Sin(x) [twin] b = Cos(a) [twin] c = Cos(b) y = Sin(c) }"
    for producer in ("first", "second"):
        model = parse(graph)
        model.producer_name = producer
        server.upload("unnamed", model)
        nodes, _ = profile(server, "unnamed", {"x": [1]})
        assert sources_of(nodes) == {name: [name] for name in ("Sin_0", "twin", "twin_2", "Sin_3")}


def test_names_are_kept_exactly(server):
    names = ["/enc/x", "onnx::Add_7", 'a "b"\\\n<c>', "é日本", "x_kernel_time"]
    model = parse("(float[N] x) => (float[N] y) { a=Sin(x) b=Sin(a) c=Sin(b) d=Sin(c) y=Sin(d) }")
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    server.upload("odd-names", model)
    assert list(profile(server, "odd-names", {"x": [1]})[0]) == names


@pytest.mark.parametrize(("element", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_a_residual_block_in_the_runtimes_own_layout(server, element, dtype):
    graph = """(float[N,32,4,4] x) => (float[N,32,4,4] y) {
        [conv1] a = Conv(x, w1) [norm] b = BatchNormalization(a, s, s, s, s) [act1] c = Relu(b)
        [conv2] d = Conv(c, w2) [skip] e = Add(d, c) [act2] f = Relu(e) [conv3] y = Conv(f, w3)
    }"""
    weights = {f"w{i}": np.full((32, 32, 1, 1), i / 64, dtype) for i in (1, 2, 3)}
    server.upload("residual", parse(graph.replace("float", element), s=np.ones(32, dtype), **weights))
    nodes, _ = profile(server, "residual", {"x": ones(1, 32, 4, 4).tolist()})
    assert [node["sources"] for node in nodes.values() if node["op"].endswith("Conv")] == [
        ["conv1", "norm", "act1"],
        ["conv2", "skip", "act2"],
        ["conv3"],
    ]
    assert all(node["sources"] for node in nodes.values())


def test_quantised_convolutions(server):
    layer = """[dq{0}] a{0} = DequantizeLinear(x{0}, s, z) [dw{0}] w{0} = DequantizeLinear(k{0}, s, z)
               [conv{0}] b{0} = Conv(a{0}, w{0}) [q{0}] x{1} = QuantizeLinear(b{0}, s, z) """
    layers = "".join(layer.format(i, i + 1) for i in range(3))
    graph = f"(uint8[N,8,4,4] x0) => (uint8[N,8,4,4] x3) {{ {layers} }}"
    kernels = {f"k{i}": np.full((8, 8, 1, 1), i, np.uint8) for i in range(3)}
    server.upload("quantised", parse(graph, s=np.float32(0.5), z=np.uint8(0), **kernels))
    nodes, _ = profile(server, "quantised", {"x0": np.ones((1, 8, 4, 4), int).tolist()})
    for i in range(3):
        assert nodes[f"conv{i}"]["sources"] == [f"dq{i}", f"dw{i}", f"conv{i}", f"q{i}"]


def test_the_parts_of_a_function_name_its_call(server):
    graph = """(float[N] x) => (float[N] y) {
        [one] a = user.Wave(x) [two] b = user.Wave(a) [mish] y = Mish(b)
    }
    <domain: "user", opset_import: ["": 21]> Wave (a) => (b) { t = Sin(a) b = Cos(t) }"""
    server.upload("functions", parse(graph))
    nodes, _ = profile(server, "functions", {"x": [1]})
    assert [node["sources"] for node in nodes.values()][:4] == [["one"], ["one"], ["two"], ["two"]]
    assert {node["sources"][0] for node in list(nodes.values())[4:]} == {"mish"}


def test_a_model_with_external_data_and_unnamed_nodes(server, tmp_path):
    graph = "(float[N,128] x) => (float[N,128] y) { a = MatMul(x, w) y = Add(a, c) }"
    model = parse(graph, w=ones(128, 128), c=ones(128))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    files = [("file", (file.name, file.read_bytes())) for file in tmp_path.iterdir()]
    assert server.http.put("/models/timed-external", files=files).status_code == 201
    nodes, outputs = profile(server, "timed-external", {"x": ones(1, 128).tolist()})
    assert list(sources_of(nodes).values()) == [["MatMul_0", "Add_1"]]
    assert outputs["y"] == [[129] * 128]


@pytest.mark.parametrize("file", ["model.onnx", pytest.param("model_quantized.onnx", marks=pytest.mark.slow)])
def test_nearly_all_of_minilms_time_is_attributed(server, file):
    path = minilm_file(f"onnx/{file}")
    uploaded = {node.name: node.op_type for node in onnx.load(path).graph.node}
    server.upload("timed-minilm", path.read_bytes())
    feeds = minilm_feeds(np.random.default_rng(0), 32)
    nodes, _ = profile(server, "timed-minilm", {name: ids.tolist() for name, ids in feeds.items()})
    server.http.delete("/models/timed-minilm")

    assert sum(node["share"] for node in nodes.values() if node["sources"]) >= 0.95
    claimed = [source for node in nodes.values() for source in node["sources"]]
    assert len(claimed) == len(set(claimed))
    assert set(claimed) <= uploaded.keys()
    assert {name for name, op in uploaded.items() if op in ("MatMul", "MatMulInteger", "Erf")} <= set(claimed)
    for node in nodes.values():
        if node["op"] == "LayerNormalization":
            assert [uploaded[source] for source in node["sources"]].count("ReduceMean") == 2
