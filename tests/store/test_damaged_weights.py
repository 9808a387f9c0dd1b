"""Whatever happens to the files of a model's weights, it answers rightly or not at all."""

import asyncio
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import pytest

from opserve.errors import OpserveError, Unavailable
from opserve.graph.model_files import snapshot
from opserve.models.files import FileContext, VersionFiles
from opserve.store.store import Store
from support.models import parse
from support.servers import wait_for
from support.stores import add, write_tree
from support.versions import ask, times_with_data

ROWS = 300_000  # the table is several megabytes, and ends inside a page
INPUTS = {"i": [0, ROWS // 2, ROWS - 1], "c": True}
ANSWER = {"y": [[3 * (4 * row + column) + 1 for column in range(4)] for row in INPUTS["i"]]}
DAMAGES = {
    "emptied": lambda content: b"",
    "halved": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A model with external weights that are read in place, repacked, in an attribute and in a subgraph."""
    table = np.arange(4 * ROWS, dtype="f4").reshape(ROWS, 4)
    model = parse(
        """(int64[N] i, bool c) => (float[N,4] y) {
            one = Constant<value = float[4] {1, 1, 1, 1}>()
            rows = Gather(table, i)
            same = MatMul(rows, eye)
            scaled = If(c) <then_branch = a () => (float[N,4] p) { p = Mul(same, three) },
                            else_branch = b () => (float[N,4] q) { q = Neg(same) }>
            y = Add(scaled, one)
        }""",
        table=table,
        eye=np.eye(4, dtype="f4"),
    )
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.ones(4, "f4")))
    three = onnx.numpy_helper.from_array(np.full(4, 3, "f4"), "three")
    model.graph.node[3].attribute[0].g.initializer.append(three)
    folder = tmp_path_factory.mktemp("weights")
    options = {"location": "my weights", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, **options)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def damage(folder, how):
    """Writes into the file itself, as cp does."""
    [path] = folder.rglob("my weights")
    path.write_bytes(DAMAGES[how](path.read_bytes()))


def upload(server, name, files):
    reply = server.http.put(f"/models/{name}", files=[("file", item) for item in files.items()])
    assert reply.status_code == 201, reply.text


def kill_workers(server):
    for worker in server.workers():
        worker.kill()
        wait_for(lambda worker=worker: not worker.is_running())


@pytest.mark.parametrize("restarted", [False, True], ids=["the upload's worker", "a later worker"])
@pytest.mark.parametrize("how", DAMAGES)
def test_a_loaded_model_outlives_damage_and_is_never_loaded_from_it(server, files, how, restarted):
    upload(server, "m", files)
    if restarted:
        kill_workers(server)
        assert server.infer("m", INPUTS) == ANSWER
    damage(server.store, how)
    assert server.infer("m", INPUTS) == ANSWER
    for worker in server.workers():
        assert str(server.store) not in Path(f"/proc/{worker.pid}/maps").read_text()

    kill_workers(server)
    reply = server.post("m", INPUTS)
    assert reply.status_code >= 500
    assert "upload the model again" in reply.json()["error"]
    assert server.http.delete("/models/m").status_code == 200


def test_a_damaged_copy_of_a_folders_model_is_made_again(start_server, tmp_path, files):
    (scratch := tmp_path / "odd\nscratch").mkdir()
    server = start_server("--models", write_tree(tmp_path / "models", files), env={"TMPDIR": str(scratch)})
    damage(scratch, "zeroed")
    assert server.infer("model", INPUTS) == ANSWER
    kill_workers(server)
    assert server.infer("model", INPUTS) == ANSWER


def test_a_folders_model_outlives_the_loss_of_its_weights(start_server, tmp_path):
    folder = write_tree(tmp_path / "models", times_with_data(2, "my weights"))
    server = start_server("--models", folder)
    damage(folder, "halved")
    assert "my weights" in wait_for(lambda: server.describe("model")["error"])
    kill_workers(server)
    assert ask(server, "model") == (1, 2)


def test_damage_between_the_check_and_the_end_of_a_load_is_found(tmp_path):
    store, loaded = Store(str(tmp_path / "store"), tmp_path / "cache"), Mock()
    version = add(store, "m", times_with_data(2, "my weights"))[0].versions[1]

    async def start(path):
        await asyncio.sleep(0.02)  # past the tick of the file system's clock
        damage(path.parent, "zeroed")
        return loaded

    with pytest.raises(OpserveError, match="does not match its hash"):
        asyncio.run(VersionFiles(FileContext(store, None, None), "m", 1, version).load(start))
    loaded.worker.discard.assert_called_once()


def test_weights_that_are_written_while_they_are_copied_are_not_used(tmp_path, monkeypatch):
    folder, copy = write_tree(tmp_path / "models", times_with_data(2, "my weights")), shutil.copyfile

    def copy_during_a_write(source, target):
        copy(source, target)
        if source.name == "my weights":
            damage(folder, "halved")

    monkeypatch.setattr(shutil, "copyfile", copy_during_a_write)
    with pytest.raises(Unavailable, match="'my weights' was written to"):
        snapshot(folder / "model.onnx", tmp_path / "copy")
