"""Model folders that change under a server."""

import shutil

from support.servers import wait_for
from support.stores import write_tree
from support.versions import ask, times, times_with_data, traffic


def inside(folder, files):
    return {f"{folder}/{path}": content for path, content in files.items()}


def test_changes_are_picked_up_and_broken_ones_disturb_nothing(start_server, tmp_path):
    models = write_tree(
        tmp_path / "models",
        {
            "flat.onnx": times(10),
            "policy/config.pbtxt": "",
            "policy/1/model.onnx": times(10),
            "configured/config.pbtxt": "",
            "configured/1/model.onnx": times(10),
            **inside("data/1", times_with_data(10, "k.bin")),
            "leaving/1/model.onnx": times(10),
        },
    )
    server = start_server("--models", models)
    names = ["flat", "policy", "configured", "data"]
    half = times(20).SerializeToString()[:40]
    with traffic(server, "flat", 1) as flat, traffic(server, "policy", 1) as policy:
        broken = {"flat.onnx": half, "policy/2/model.onnx": half, "data/1/k.bin": b""}
        write_tree(models, {**broken, "configured/config.pbtxt": "max_batch", "new.onnx": times(5)})
        shutil.rmtree(models / "leaving")
        wait_for(lambda: (ask(server, "new"), ask(server, "leaving")) == ((1, 5), 404))
        wait_for(lambda: all(text in server.log for text in ("cut short", "k.bin", "protobuf text")))
        assert [ask(server, name) for name in names] == [(1, 10)] * 4

        mended = {"flat.onnx": times(20), "policy/2/model.onnx": times(20), "configured/config.pbtxt": ""}
        write_tree(models, {**mended, "data/1/k.bin": times_with_data(20, "k.bin")["k.bin"]})
        wait_for(lambda: [ask(server, name) for name in names] == [(1, 20), (2, 20), (1, 10), (1, 20)])
    assert flat <= {(1, 10), (1, 20)}
    assert policy <= {(1, 10), (2, 20)}
    assert ask(server, "policy/versions/1") == 404


def test_a_worker_restarts_from_the_files_that_it_had(start_server, tmp_path):
    models = write_tree(tmp_path / "models", inside("m", times_with_data(10, "k.bin")))
    server = start_server("--models", models)
    write_tree(models, {"m/k.bin": b""})
    wait_for(lambda: "k.bin" in server.log and len(server.workers()) == 1)
    (worker,) = server.workers()
    worker.kill()
    wait_for(lambda: not worker.is_running())
    assert ask(server, "m") == (1, 10)


def test_a_folders_model_has_settings_but_cannot_be_replaced(start_server, tmp_path):
    files = {"m/1/model.onnx": times(10), "m/2/model.onnx": times(20), "broken.onnx": b"<html></html>"}
    models = write_tree(tmp_path / "models", files)
    first = start_server("--models", models)
    assert (ask(first, "m"), ask(first, "broken")) == ((2, 20), 503)
    assert "HTML" in first.post("broken", {}).json()["error"]
    assert not first.store.exists()
    for name in ("m", "M"):
        assert first.http.put(f"/models/{name}", content=times(30).SerializeToString()).status_code == 409
    assert first.http.delete("/models/m").status_code == 409
    assert first.http.patch("/models/m/settings", json={"default_version": 3}).is_client_error
    first.http.patch("/models/m/settings", json={"default_version": 1}).raise_for_status()
    assert ask(first, "m") == ask(start_server("--models", models), "m") == (1, 10)
