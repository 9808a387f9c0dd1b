"""Weights beside the model are served, and nothing else is ever read."""

import numpy as np
import onnx
import pytest

from opserve.errors import InvalidModel, TooLarge
from opserve.graph.model_files import load_whole, snapshot
from support.models import parse

WEIGHTS = np.array([1, 2, 3, 4], np.float32)
ADD = "(float[N,4] x) => (float[N,4] y) { y = Add(x, w) }"


def external(location, name="w", **entries):
    tensor = onnx.TensorProto(name=name, data_type=onnx.TensorProto.FLOAT, dims=[4])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def in_initializer(tensor):
    model = parse(ADD)
    model.graph.initializer.append(tensor)
    return model


def in_constant(tensor):
    model = parse(ADD)
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    return model


def in_subgraph(tensor):
    model = parse("""(float[N,4] x, bool c) => (float[N,4] y) {
        y = If(c) <then_branch = a () => (float[N,4] p) { p = Add(x, w) },
                   else_branch = b () => (float[N,4] q) { q = Neg(x) }>
    }""")
    model.graph.node[0].attribute[0].g.initializer.append(tensor)
    return model


def in_function(tensor):
    model = parse("(float[N,4] x) => (float[N,4] y) { w = user.Weights() y = Add(x, w) }")
    body = [onnx.helper.make_node("Constant", [], ["w"], value=tensor)]
    model.functions.append(onnx.helper.make_function("user", "Weights", [], ["w"], body, model.opset_import))
    return model


def in_sparse_initializer(tensor):
    model = parse(ADD)
    indices = onnx.numpy_helper.from_array(np.arange(4))
    model.graph.sparse_initializer.add(values=tensor, indices=indices, dims=[4])
    return model


def parts(model, files):
    return [("model", ("net.onnx", model.SerializeToString())), *(("data", item) for item in files.items())]


@pytest.mark.parametrize(
    ("location", "filename"),
    [("net.onnx.data",) * 2, ("./w.bin", "w.bin"), ("weights/layer 0.bin",) * 2, ("poids-é.bin",) * 2],
)
def test_data_that_is_present_is_served(server, location, filename):
    model = in_initializer(external(location, offset=8, length=16))
    files = parts(model, {filename: bytes(8) + WEIGHTS.tobytes()})
    report = server.http.post("/validate", files=files).json()
    assert (report["valid"], report["problems"]) == (True, [])
    assert report["size_bytes"] == model.ByteSize() + 24

    assert server.http.put("/models/external", files=files).status_code == 201
    assert server.infer("external", {"x": [[10, 10, 10, 10]]}) == {"y": [[11, 12, 13, 14]]}


@pytest.mark.parametrize("place", [in_constant, in_subgraph])
def test_data_of_attributes_and_subgraphs_is_served(server, place):
    files = parts(place(external("w.bin")), {"w.bin": WEIGHTS.tobytes()})
    reply = server.http.put("/models/nested-data", files=files)
    assert reply.status_code == 201, reply.text
    inputs = {"x": [[0, 0, 0, 0]]} | ({"c": True} if place is in_subgraph else {})
    assert server.infer("nested-data", inputs) == {"y": [WEIGHTS.tolist()]}


@pytest.mark.parametrize(
    ("entries", "files", "code", "words"),
    [
        ({}, {}, "external_data_missing", "multipart"),
        ({}, {"other.bin": bytes(16)}, "external_data_missing", "missing"),
        ({}, {"w.bin": bytes(15)}, "external_data_short", "15 bytes, but the model needs 16"),
        ({"offset": 4, "length": 16}, {"w.bin": bytes(16)}, "external_data_short", "needs 20"),
        (
            {"offset": 999},
            {"w.bin": b"version https://git-lfs.github.com"},
            "external_data_short",
            "lfs pull",
        ),
        ({"offset": -4}, {"w.bin": bytes(16)}, "external_data_invalid", "offset"),
        ({"length": "many"}, {"w.bin": bytes(16)}, "external_data_invalid", "length"),
    ],
)
def test_bad_data_is_refused_by_name(server, entries, files, code, words):
    reply = server.http.put(
        "/models/bad-data", files=parts(in_initializer(external("w.bin", **entries)), files)
    )
    assert reply.status_code == 422
    [problem] = reply.json()["problems"]
    assert problem["code"] == code
    assert "'w.bin'" in problem["message"]
    assert words in problem["message"]


@pytest.mark.parametrize(
    "place", [in_initializer, in_constant, in_subgraph, in_function, in_sparse_initializer]
)
def test_a_location_outside_the_upload_is_refused_wherever_it_is(server, tmp_path, place):
    private = tmp_path / "private.bin"
    private.write_bytes(WEIGHTS.tobytes())
    for location in (str(private), "../" * 12 + str(private)):
        reply = server.http.put("/models/outside", content=place(external(location)).SerializeToString())
        assert reply.status_code == 422
        assert reply.json()["problems"][0]["code"] == "external_data_outside"
        assert "private.bin" in reply.json()["error"]


def test_a_file_in_the_servers_working_directory_is_not_found(server):
    (server.store.parent / "beside-the-server.bin").write_bytes(WEIGHTS.tobytes())
    model = in_initializer(external("beside-the-server.bin"))
    reply = server.http.put("/models/outside", content=model.SerializeToString())
    assert reply.json()["problems"][0]["code"] == "external_data_missing"


@pytest.mark.parametrize("location", ["", ".", "model.onnx", "a\0b", "x" * 300, "C:\\Users\\me\\w.bin"])
def test_a_location_that_names_no_data_file(server, location):
    reply = server.http.put("/models/outside", content=in_initializer(external(location)).SerializeToString())
    assert reply.status_code == 422
    assert reply.json()["problems"][0]["code"] in ("external_data_invalid", "external_data_outside")


def test_a_second_location_cannot_hide_behind_a_good_one(server):
    tensor = external("../w.bin")
    tensor.external_data.add(key="location", value="w.bin")
    reply = server.http.put("/models/outside", files=parts(in_initializer(tensor), {"w.bin": bytes(16)}))
    assert reply.json()["problems"][0]["code"] == "external_data_invalid"


def test_missing_files_and_unknown_ops_come_at_once(server):
    model = parse("(float[N,4] x) => (float[N,4] y) { h = Sum(x, w, v) y = Rleu(h) }")
    model.graph.initializer.extend([external("w.bin"), external("v.bin", name="v")])
    problems = server.http.post("/validate", content=model.SerializeToString()).json()["problems"]
    errors = [problem["code"] for problem in problems if problem["severity"] == "error"]
    assert errors == ["external_data_missing", "external_data_missing", "unknown_op"]


def test_a_folder_of_links_as_in_the_hugging_face_cache(start_server, tmp_path):
    blobs, folder = tmp_path / "blobs", tmp_path / "models" / "linked" / "1"
    blobs.mkdir()
    folder.mkdir(parents=True)
    (blobs / "0a1b").write_bytes(in_initializer(external("model.onnx_data")).SerializeToString())
    (blobs / "2c3d").write_bytes(WEIGHTS.tobytes())
    (folder / "model.onnx").symlink_to("../../../blobs/0a1b")
    (folder / "model.onnx_data").symlink_to("../../../blobs/2c3d")
    server = start_server("--models", tmp_path / "models")
    assert server.infer("linked", {"x": [[0, 0, 0, 0]]}) == {"y": [WEIGHTS.tolist()]}


def test_a_snapshot_copies_only_what_lies_under_the_models_folder(tmp_path):
    source = tmp_path / "source"
    (source / "data").mkdir(parents=True)
    for file in (source / "data" / "w.bin", source / "unused.bin", tmp_path / "private.bin"):
        file.write_bytes(WEIGHTS.tobytes())
    model = in_initializer(external("data/w.bin"))
    model.graph.initializer.append(external("../private.bin", name="v"))
    (source / "net.onnx").write_bytes(model.SerializeToString())

    copy = tmp_path / "copies" / "copy"
    assert snapshot(source / "net.onnx", copy) == [source / "net.onnx", source / "data" / "w.bin"]
    copied = {str(file.relative_to(copy)) for file in copy.parent.rglob("*") if file.is_file()}
    assert copied == {"model.onnx", "data/w.bin"}
    with pytest.raises(InvalidModel, match="outside"):
        load_whole(copy / "model.onnx", 10_000)


def test_a_whole_model_equals_what_onnx_loads_and_counts_its_data(tmp_path):
    model = parse(ADD, w=WEIGHTS, big=np.arange(1000.0))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    ours, theirs = load_whole(path, 10_000), onnx.load(path)
    assert [t.raw_data for t in ours.graph.initializer] == [t.raw_data for t in theirs.graph.initializer]
    onnx.checker.check_model(ours)
    with pytest.raises(TooLarge):
        load_whole(path, 8_000)
