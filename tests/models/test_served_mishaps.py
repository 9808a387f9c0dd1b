"""Changes that meet a model while something else is wrong with it."""

import hashlib

import numpy as np
import pytest

from opserve.store.store import Store
from support.models import parse
from support.servers import Server, wait_for
from support.stores import add, write_tree
from support.versions import ask, times

HALF = times(20).SerializeToString()[:40]
BREAKAGES = {
    "overwritten": {"1/model.onnx": HALF},
    "superseded": {"2/model.onnx": HALF, "config.pbtxt": "max_batch_size: 3"},
    "misconfigured": {"config.pbtxt": "max_batch"},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mishaps")
    files = {
        **{f"{name}/1/model.onnx": times(10) for name in (*BREAKAGES, "fallen", "unloaded", "gone")},
        **{f"{name}/config.pbtxt": "max_batch_size: 8" for name in BREAKAGES},
        "fallen/2/model.onnx": HALF,
        "half.onnx": HALF,
        "text.onnx": b"plain text",
        "empty.onnx": b"",
    }
    with Server(folder, "--models", write_tree(folder / "models", files), "--max-loaded", 20) as running:
        running.models = folder / "models"
        yield running


def change(server, name, **settings):
    return server.http.patch(f"/models/{name}/settings", json=settings)


def load(server, name):
    return server.http.post(f"/v2/repository/models/{name}/load")


@pytest.mark.parametrize("name", BREAKAGES)
def test_settings_reach_a_version_that_has_outlived_its_files(server, name):
    write_tree(server.models / name, BREAKAGES[name])
    assert load(server, name).status_code == 400
    described = change(server, name, instances=3, labels={"y": ["a", "b"]}).json()
    assert described["worker"]["instances"] == 3
    assert described["error"]
    assert described["settings"]["max_batch_rows"] == 8
    assert server.http.get(f"/models/{name}/onnx").content == times(10).SerializeToString()
    request = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}],
        "outputs": [{"name": "y", "parameters": {"classification": 1}}],
    }
    reply = server.http.post(f"/v2/models/{name}/infer", json=request).json()
    assert reply["outputs"][0]["data"] == ["20.000000:1:b"]


def test_the_version_that_stands_in_for_a_broken_one_can_be_replaced(server):
    assert ask(server, "fallen") == (1, 10)
    write_tree(server.models, {"fallen/1/model.onnx": times(30)})
    load(server, "fallen")
    assert ask(server, "fallen") == (1, 30)


def test_settings_do_not_load_an_unloaded_model(server):
    server.http.post("/v2/repository/models/unloaded/unload").raise_for_status()
    change(server, "unloaded", instances=3).raise_for_status()
    assert ask(server, "unloaded") == 503
    load(server, "unloaded").raise_for_status()
    assert server.describe("unloaded")["worker"]["instances"] == 3


def test_only_an_upload_gets_advice_on_uploading(server):
    for name in ("half", "text", "empty"):
        assert not any(word in server.describe(name)["error"] for word in ("curl", "send", "sent"))
    for content in (HALF, b"plain text"):
        assert "curl -T" in server.http.put("/models/sent", content=content).json()["error"]


def test_the_settings_that_a_folders_model_leaves_behind_are_tried_and_can_be_deleted(server):
    change(server, "gone", example={"inputs": {"x": [[1, 2]]}}).raise_for_status()
    (server.models / "gone").rename(server.models / ".gone")
    assert load(server, "gone").status_code == 404
    assert server.http.delete("/models/gone").status_code == 200
    assert server.upload("Gone", times(10))["settings"]["example"] is None


def test_a_rollback_to_a_damaged_version_can_be_undone(start_server):
    first = start_server()
    first.upload("m", times(10))
    (file,) = first.store.glob("files/m/*/model.onnx")
    first.upload("m", times(20), default_version=1)
    first.stop()
    file.write_bytes(HALF)
    second = start_server()
    assert change(second, "m", default_version=None).status_code == 200
    assert ask(second, "m") == (2, 20)


def test_a_request_for_a_default_that_another_replica_has_just_deleted(start_server):
    writer, reader = start_server(), start_server("--max-loaded", 1)
    for name, factor in (("m", 10), ("m", 20), ("crowding", 1)):
        reader.upload(name, times(factor))
    writer.http.delete("/models/m/versions/2").raise_for_status()
    assert ask(reader, "m") == (1, 10)


def test_a_server_outlasts_a_time_without_its_temporary_folder(start_server, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    (models := tmp_path / "models").mkdir()
    server = start_server("--models", models, env={"TMPDIR": str(temporary)})
    temporary.rename(tmp_path / "away")
    write_tree(models, {"m.onnx": times(10)})
    assert load(server, "m").status_code in (400, 503)
    assert ask(server, "m") == server.http.post("/build", json={}).status_code == 503
    (tmp_path / "away").rename(temporary)
    wait_for(lambda: server.http.get("/models").json()["models"][0]["state"] == "ready")
    assert server.describe("m")["error"] is None
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    "body",
    [
        '{"example": {"inputs": {"x": [[1, 99999999999999999999999]]}}}',
        '{"example": {"inputs": ' + "[" * 300 + "]" * 300 + "}}",
        '{"example": {}}',
        '{"padding_mask": ""}',
    ],
    ids=["huge integer", "deep", "empty example", "empty mask"],
)
def test_settings_that_could_not_work_are_refused(server, body):
    server.upload("particular", times(10))
    reply = server.http.patch("/models/particular/settings", content=body)
    assert (reply.status_code, reply.json()["code"]) == (400, "invalid_settings")


def test_a_stored_setting_that_this_release_does_not_know_is_passed_over(server, tmp_path):
    server.upload("modern", times(10))
    Store(str(server.store), tmp_path).change_settings("modern", {"batching": "adaptive", "max_queue": 7})
    described = change(server, "modern", timeout_ms=5000).json()
    assert (described["error"], described["settings"]["max_queue"]) == (None, 7)


def test_an_example_can_be_given_before_the_first_upload(server):
    # Integer division of the lowest value by -1 ends the process, and only x = 7 avoids it.
    model = parse(
        """(int32[1] x) => (int32[1] y) {
            suits = Equal(x, seven)
            divisor = Where(suits, seven, minus_one)
            y = Div(lowest, divisor)
        }""",
        seven=np.int32([7]),
        minus_one=np.int32([-1]),
        lowest=np.int32([-(2**31)]),
    )
    reply = server.http.put("/models/touchy", content=model.SerializeToString())
    assert reply.status_code == 422
    assert "settings?before_upload=true" in reply.json()["error"]
    example = {"example": {"inputs": {"x": [7]}}}
    assert change(server, "touchy", **example).status_code == 404
    reply = server.http.patch("/models/touchy/settings?before_upload=true", json=example)
    assert reply.json()["settings"]["example"] == example["example"]
    assert server.http.get("/models/touchy").status_code == 404
    server.upload("touchy", model)
    assert server.infer("touchy", {"x": [7]}) == {"y": [-(2**31 // 7)]}


def test_a_log_entry_that_makes_no_sense_stops_no_poll(server, tmp_path):
    garbled = b"[]"  # whose hash is right, so that only a fault of the writer explains it
    entry = garbled + b"\n" + hashlib.sha256(garbled).hexdigest().encode() + b"\n"
    write_tree(server.store, {"logs/odd/0000000001": entry, "notices/odd.0000000001": b""})
    add(Store(str(server.store), tmp_path), "later", times(10).SerializeToString())
    wait_for(lambda: "later" in server.http.get("/v2/models").json()["models"])
    assert "'odd' is malformed" in server.log
