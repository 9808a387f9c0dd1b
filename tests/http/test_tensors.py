import json

import ml_dtypes
import numpy as np
import onnx
import pytest

from opserve_ops.datatypes import DATATYPES
from support.models import oracle, parse
from support.oip import outputs_of, post, refusal, tensor, triton_infer


def echo(server, datatype, shape="[N]"):
    kind = onnx.TensorProto.DataType.Name(DATATYPES[datatype].onnx).lower()
    name = f"echo-{datatype}-{shape.count(',')}"
    if server.http.get(f"/models/{name}").status_code == 404:
        server.upload(name, parse(f"({kind}{shape} x) => ({kind}{shape} y) {{ y = Identity(x) }}"))
    return name


def extremes(datatype):
    dtype = DATATYPES[datatype].numpy
    if datatype == "BYTES":
        return np.array(["é日本", "", "a\0b", 'say "[1, {NaN"\\'], object)
    if datatype == "BOOL":
        return np.array([True, False])
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)
    limits = ml_dtypes.finfo(dtype)
    return np.array([limits.min, limits.smallest_subnormal, 0.5, 1.5, 0.1, limits.max], dtype)


@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_type_is_exact_in_every_format(either, datatype):
    name, x = echo(either, datatype), extremes(datatype)
    listed = (x.astype(np.float64) if datatype == "BF16" else x).tolist()
    answers = [
        triton_infer(either, name, {"x": x})["y"],
        outputs_of(post(either, name, tensor("x", [len(x)], listed, datatype)))["y"][1],
        either.infer(name, {"x": listed})["y"],
        either.http.post(f"/v1/models/{name}:predict", json={"instances": listed}).json()["predictions"],
    ]
    for answer in answers:
        assert np.array(answer, x.dtype).tolist() == x.tolist()


def test_inputs_bind_by_name(either):
    either.upload("sub", parse("(float[N] z, float[N] a) => (float[N] y) { y = Sub(z, a) }"))
    z, a = tensor("z", [1], [5]), tensor("a", [1], [2])
    assert outputs_of(post(either, "sub", z, a)) == outputs_of(post(either, "sub", a, z)) == {"y": ([1], [3])}
    assert either.infer("sub", {"a": [2], "z": [5]}) == {"y": [3]}
    for wrong in ([z], [z, a, a], [z, a, tensor("b", [1], [1])]):
        assert "'z', 'a'" in refusal(post(either, "sub", *wrong))
    assert "'z', 'a'" in refusal(either.post("sub", {"z": [5], "b": [2]}))


def test_scalars(either):
    either.upload("scalars", parse("(float a, float b) => (float c) { c = Add(a, b) }"))
    assert outputs_of(post(either, "scalars", tensor("a", [], [1]), tensor("b", [], 2))) == {"c": ([], [3])}
    assert either.infer("scalars", {"a": 1, "b": 2}) == {"c": 3}
    c = triton_infer(either, "scalars", {"a": np.array(1, "f"), "b": np.array(2, "f")})["c"]
    assert (c.shape, c) == ((), 3)


def test_empty_tensors(either):
    name = echo(either, "FP32", "[N, 3]")
    assert outputs_of(post(either, name, tensor("x", [0, 3], []))) == {"y": ([0, 3], [])}
    as_kserve_sends = tensor("x", [0, 3], None) | {"parameters": {"binary_data_size": 0}}
    assert outputs_of(post(either, name, as_kserve_sends)) == {"y": ([0, 3], [])}
    assert triton_infer(either, name, {"x": np.empty((0, 3), "f")})["y"].shape == (0, 3)
    assert either.infer(name, {"x": []}) == {"y": []}


def test_flat_and_nested_data(either):
    name = echo(either, "INT64", "[N, L]")
    for data in ([1, 2, 3, 4], [[1, 2], [3, 4]]):
        assert outputs_of(post(either, name, tensor("x", [2, 2], data, "INT64"))) == {
            "y": ([2, 2], [1, 2, 3, 4])
        }
    for data, fault in (([[1, 2, 3], [4]], "ragged"), ([1, 2, 3], "3 arrived"), ([[1, 2, 3, 4]], "[1, 4]")):
        assert fault in refusal(post(either, name, tensor("x", [2, 2], data, "INT64")))
    assert "ragged" in refusal(either.post(name, {"x": [[1], 2]}))


def test_an_output_has_its_real_shape(either):
    model = parse("(float[N] x) => (float[1] y) { y = Relu(x) }")
    either.upload("misdeclared", model)
    assert outputs_of(post(either, "misdeclared", tensor("x", [3], [1, 2, 3]))) == {"y": ([3], [1, 2, 3])}


def test_bytes_that_are_not_utf8(either):
    name = echo(either, "BYTES")
    head = json.dumps({"inputs": [tensor("x", [1], None, "BYTES") | {"parameters": {"binary_data_size": 6}}]})
    headers = {"inference-header-content-length": str(len(head))}
    reply = either.http.post(
        f"/v2/models/{name}/infer", content=head.encode() + b"\2\0\0\0\xff\xfe", headers=headers
    )
    assert "UTF-8" in refusal(reply)
    for text in (b'"\xff"', b'"\\ud800"'):
        assert "UTF-8" in refusal(
            either.http.post(f"/models/{name}/infer", content=b'{"inputs":{"x":[%b]}}' % text)
        )


def test_nan_and_infinity(either):
    either.upload("div", parse("(float[N] a, float[N] b) => (float[N] c) { c = Div(a, b) }"))
    words = ["NaN", "Infinity", "-Infinity"]
    assert either.infer("div", {"a": [0, 1, -1, 1], "b": [0, 0, 0, 2]}) == {"c": [*words, 0.5]}
    assert (
        outputs_of(post(either, "div", tensor("a", [3], words), tensor("b", [3], [1] * 3)))["c"][1] == words
    )
    bare = b'{"inputs": {"a": [NaN, Infinity, -Infinity, null], "b": [1, 1, 1, 1]}}'
    assert either.http.post("/models/div/infer", content=bare).json()["outputs"] == {"c": [*words, "NaN"]}


def test_integers_are_exact(either):
    body = b'{"inputs": {"x": [9007199254740993, 1.0, 9007199254740993.0, 2e3, -0.0]}}'
    reply = either.http.post(f"/models/{echo(either, 'INT64')}/infer", content=body)
    assert reply.json()["outputs"]["y"] == [9007199254740993, 1, 9007199254740993, 2000, 0]


@pytest.mark.parametrize(
    ("datatype", "value"),
    [
        ("INT64", 1.5),
        ("INT64", 2**63),
        ("INT64", -(2**63) - 1),
        ("UINT8", 256),
        ("UINT8", -1),
        ("FP16", 70000),
        ("FP32", 1e39),
        ("FP32", "one"),
        ("BOOL", 2),
        ("BYTES", 7),
    ],
)
def test_a_value_that_does_not_fit_is_refused(either, datatype, value):
    name = echo(either, datatype)
    for reply in (either.post(name, {"x": [value]}), post(either, name, tensor("x", [1], [value], datatype))):
        assert all(part in refusal(reply) for part in ("'x'", datatype, str(value)))


def test_optional_inputs(either):
    either.upload(
        "default", parse("(float[N] x, float[1] k) => (float[N] y) { y = Mul(x, k) }", k=np.float32([2]))
    )
    assert [port.get("optional") for port in either.describe("default")["inputs"]] == [None, True]
    assert either.infer("default", {"x": [3]}) == either.infer("default", {"x": [3], "k": None}) == {"y": [6]}
    assert either.infer("default", {"x": [3], "k": [5]}) == {"y": [15]}
    either.upload("maybe", parse("(optional(float[N]) x) => (bool y) { y = OptionalHasElement(x) }"))
    assert (either.infer("maybe", {}), either.infer("maybe", {"x": [1]})) == ({"y": False}, {"y": True})
    assert outputs_of(post(either, "maybe")) == {"y": ([], [False])}


def test_sequences(either):
    either.upload(
        "seq", parse("(seq(float[N]) s, float[M] t) => (seq(float[N]) y) { y = SequenceInsert(s, t) }")
    )
    assert either.infer("seq", {"s": [[1], [2, "NaN"]], "t": [4]}) == {"y": [[1], [2, "NaN"], [4]]}
    s = tensor("s", [2, 1], [1, 2])
    assert outputs_of(post(either, "seq", s, tensor("t", [1], [3]))) == {"y": ([3, 1], [1, 2, 3])}
    assert "/models/seq/infer" in refusal(post(either, "seq", s, tensor("t", [2], [3, 4])))


def test_a_map_as_input(either):
    graph = """(map(string, float) m) => (float[1, 2] y) {
        y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (m) }"""
    model = parse(graph)
    either.upload("dict", model)
    assert either.infer("dict", {"m": {"b": 2}}) == {"y": oracle(model, {"m": {"b": 2.0}})["y"].tolist()}


def test_names_are_kept_exactly(either):
    inputs, outputs = ["a.b", "a_b", "input:0", "shape"], ["/enc/x", "onnx::Add_7", "outputs", '%b "é"']
    ports = [[onnx.helper.make_tensor_value_info(n, 1, ["N"]) for n in names] for names in (inputs, outputs)]
    nodes = [onnx.helper.make_node("Neg", [i], [o]) for i, o in zip(inputs, outputs, strict=True)]
    graph = onnx.helper.make_graph(nodes, "names", *ports)
    either.upload(
        "names",
        onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 21)]),
    )
    metadata = either.http.get("/v2/models/names").json()
    assert [[port["name"] for port in metadata[side]] for side in ("inputs", "outputs")] == [inputs, outputs]
    feeds = {name: [index + 1] for index, name in enumerate(inputs)}
    expected = {name: [-index - 1] for index, name in enumerate(outputs)}
    assert either.infer("names", feeds) == expected
    binary = triton_infer(either, "names", {name: np.float32(value) for name, value in feeds.items()})
    assert {name: array.tolist() for name, array in binary.items()} == expected


def test_large_tensors_are_converted_off_the_loop_to_the_same_values(either):
    name = echo(either, "FP32", "[N, L, W]")
    x = np.random.default_rng(0).standard_normal((2, 3, 70_000)).astype(np.float32)
    x[1, 2, 5] = np.inf
    reply = either.http.post(f"/models/{name}/infer", content=json.dumps({"inputs": {"x": x.tolist()}}))
    np.testing.assert_array_equal(np.array(reply.json()["outputs"]["y"], object).astype(np.float32), x)
    np.testing.assert_array_equal(triton_infer(either, name, {"x": x})["y"], x)
