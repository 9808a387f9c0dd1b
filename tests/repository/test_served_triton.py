"""A Triton repository, through Triton's own client."""

import numpy as np
import pytest
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException

from support.models import parse
from support.servers import Server
from support.stores import write_tree
from support.versions import times

CLASSIFIER = """
name: "classifier"
platform: "onnxruntime_onnx"
max_batch_size: 8
input [ { name: "x" data_type: TYPE_FP32 dims: [ 1, 3 ] reshape: { shape: [ 3 ] } } ]
output [
  { name: "scores" data_type: TYPE_FP32 dims: [ 3 ] label_filename: "labels.txt" },
  { name: "best" data_type: TYPE_INT64 dims: [ 1 ] reshape: { shape: [ ] } }
]
dynamic_batching { max_queue_delay_microseconds: 500 default_queue_policy { max_queue_size: 16 } }
instance_group [ { count: 2 kind: KIND_CPU } ]
optimization { graph { level: 2 } }
parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
parameters { key: "enable_mem_arena" value: { string_value: "0" } }
response_cache { enable: true }
"""
UNBATCHED = """
input [ { name: "x" data_type: TYPE_FP32 dims: [ -1, 2 ] } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ -1, 2 ] } ]
"""
REFUSED = {
    "stateful": ("sequence_batching { oldest {} }", "sequence batching"),
    "python": ('backend: "python"', "backend 'python'"),
    "mismatch": (UNBATCHED.replace('"x"', '"input__0"'), "input__0"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    classifier = parse("""(float[N, 3] x) => (float[N, 3] scores, int64[N] best) {
        scores = Identity(x)
        best = ArgMax<axis = 1, keepdims = 0>(x)
    }""")
    files = {
        "classifier/config.pbtxt": CLASSIFIER,
        "classifier/labels.txt": "cat\ndog\ncafé\n",
        "classifier/1/model.onnx/model.onnx": classifier,
        "latest/config.pbtxt": UNBATCHED,
        "specific/config.pbtxt": "version_policy { specific { versions: [ 1, 2 ] } }",
        "huge/config.pbtxt": "instance_group { count: 1000 }",
        "managed/1/model.onnx": times(10),
        **{f"{name}/{n}/model.onnx": times(10 * n) for name in ("latest", "specific") for n in (1, 2, 3)},
        **{f"{name}/config.pbtxt": config for name, (config, _) in REFUSED.items()},
        **{f"{name}/1/model.onnx": times(1) for name in (*REFUSED, "huge")},
    }
    with Server(folder, "--models", write_tree(folder / "repository", files)) as running:
        running.repository = folder / "repository"
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as connected:
        yield connected


def infer(client, name, array, **options):
    array = np.float32(array)
    return client.infer(
        name, [triton.InferInput("x", array.shape, "FP32").set_data_from_numpy(array)], **options
    )


def factor(client, name, version=""):
    return infer(client, name, [[1, 1]], model_version=version).as_numpy("y")[0, 0]


def index(client, name):
    return [entry for entry in client.get_model_repository_index() if entry["name"] == name]


def test_metadata_and_config_show_what_the_config_declares(client):
    metadata, config = client.get_model_metadata("classifier"), client.get_model_config("classifier")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 1, 3]}]
    assert [output["shape"] for output in metadata["outputs"]] == [[-1, 3], [-1, 1]]
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (8, [1, 3])
    assert config["output"][0]["label_filename"] == "labels.txt"
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 500
    unbatched = client.get_model_config("latest")
    assert (unbatched["max_batch_size"], unbatched["input"][0]["dims"]) == (0, [-1, 2])


def test_reshape_applies_both_ways(client):
    assert infer(client, "classifier", [[[1, 3, 2]], [[5, 4, 0]]]).as_numpy("best").tolist() == [[1], [0]]
    with pytest.raises(InferenceServerException, match=r"\[400\].*'x'"):
        infer(client, "classifier", [[[1], [3], [2]]])


def test_classification_uses_the_label_file(client):
    top = [triton.InferRequestedOutput("scores", class_count=2)]
    classes = infer(client, "classifier", [[[0.25, 0.5, 1]]], outputs=top).as_numpy("scores")
    assert classes.tolist() == [["1.000000:2:café".encode(), b"0.500000:1:dog"]]


def test_the_config_gives_settings_and_stored_ones_win(server):
    def settings():
        return server.describe("classifier")["settings"]

    from_config = {"max_batch_rows": 8, "max_delay_ms": 0.5, "max_queue": 16, "instances": 2, "threads": 1}
    assert from_config.items() <= settings().items()
    server.http.patch("/models/classifier/settings", json={"max_queue": 5}).raise_for_status()
    assert (settings()["max_queue"], settings()["max_batch_rows"]) == (5, 8)
    server.http.patch("/models/classifier/settings", json={"max_queue": None}).raise_for_status()
    assert settings()["max_queue"] == 16
    assert not server.describe("latest")["batching"]["enabled"]
    assert server.log.count("ignored in config.pbtxt: response_cache") == 1


def test_version_policies(client):
    assert client.get_model_metadata("latest")["versions"] == ["3"]
    assert not client.is_model_ready("latest", "2")
    assert client.get_model_metadata("specific")["versions"] == ["1", "2"]
    assert (factor(client, "latest"), factor(client, "specific"), factor(client, "specific", "1")) == (
        30,
        20,
        10,
    )


@pytest.mark.parametrize(
    ("name", "reason"), [*((name, why) for name, (_, why) in REFUSED.items()), ("huge", "instances")]
)
def test_what_cannot_be_served_is_refused_by_name(client, name, reason):
    (entry,) = index(client, name)
    assert (entry["state"], reason in entry["reason"]) == ("UNAVAILABLE", True), entry
    assert not client.is_model_ready(name)
    for attempt in (lambda: factor(client, name), lambda: client.load_model(name)):
        with pytest.raises(InferenceServerException, match=reason):
            attempt()


def test_shared_memory_is_refused_by_name(client):
    shared = triton.InferInput("x", [1, 2], "FP32").set_shared_memory("region", 8)
    for attempt in (
        lambda: client.register_system_shared_memory("region", "/region", 8),
        lambda: client.infer("latest", [shared]),
    ):
        with pytest.raises(InferenceServerException, match=r"(?i)shared memory"):
            attempt()


def test_unload_and_load(server, client):
    assert index(client, "managed") == [{"name": "managed", "version": "1", "state": "READY", "reason": ""}]
    client.unload_model("managed")
    assert not client.is_model_ready("managed")
    assert index(client, "managed")[0]["state"] == "UNAVAILABLE"
    with pytest.raises(InferenceServerException, match="load"):
        factor(client, "managed")
    ready = {entry["name"] for entry in server.http.post("/v2/repository/index", json={"ready": True}).json()}
    assert ready == {"classifier", "latest", "specific"}
    assert client.is_server_ready()

    write_tree(server.repository, {"managed/2/model.onnx": times(20), "added/1/model.onnx": times(5)})
    for name in ("managed", "added"):
        client.load_model(name)  # reads the folder at once
    assert (factor(client, "managed"), factor(client, "added")) == (20, 5)
    with pytest.raises(InferenceServerException, match="404"):
        client.load_model("absent")


def test_load_with_files_is_an_upload_and_a_config_with_effect_is_refused(client):
    files = {"file:1/model.onnx": times(7).SerializeToString()}
    with pytest.raises(InferenceServerException, match=r"'max_batch_size' is not supported"):
        client.load_model("sent", config='{"max_batch_size": 4}', files=files)
    with pytest.raises(InferenceServerException, match="relative path"):
        client.load_model("sent", config="{}", files=files | {"file:1/../up": b""})
    client.load_model("sent", config='{"backend": "onnxruntime"}', files=files)
    assert factor(client, "sent") == 7
