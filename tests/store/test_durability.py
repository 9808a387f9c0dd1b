"""A kill or a full disk at every step of every write, and the order in which things reach the disk."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from opserve.store import store as store_module
from opserve.store.store import Store
from support.stores import add, everything

HERE = Path(__file__).parent


def interrupted_copies(fault, action, folder):
    """The stores that interrupt.py leaves, each with what its writer was told."""
    environment = {**os.environ, "PYTHONPATH": str(HERE.parent)}
    subprocess.run(
        [sys.executable, HERE / "interrupt.py", fault, action, folder], env=environment, check=True
    )
    reports = sorted(folder.glob("*.told"), key=lambda path: int(path.stem))
    return [(path.with_suffix(""), path.read_text()) for path in reports]


@pytest.mark.parametrize("fault", ["kill", "full"])
@pytest.mark.parametrize(("action", "versions"), [("add", 0), ("add", 2), ("set", 2), ("delete", 2)])
def test_an_interrupted_write_leaves_the_old_state_or_the_new(tmp_path, monkeypatch, fault, action, versions):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # no test here cuts the power
    for number in range(versions):
        add(Store(str(tmp_path / "before"), tmp_path), "m", b"old %d" % number)
    copies = interrupted_copies(fault, action, tmp_path)
    old, new = everything(tmp_path / "before"), everything(copies[-1][0])
    assert old != new
    assert len(copies) > 10
    for root, told in copies:
        state = everything(root)
        assert told in (("done", "") if fault == "kill" else ("done", "disk_full"))
        assert state in ((new,) if told == "done" else (old, new)), root.name

        store = Store(str(root), tmp_path)
        if fault == "kill":
            with monkeypatch.context() as hours_later:
                hours_later.setattr(store_module, "LITTER_SECONDS", -1)
                store.sweep()
        assert everything(root) == state
        assert list(root.glob("staging/*")) == [], root.name
        if fault == "kill" or action == "add":
            assert len(list(root.glob("files/m/*"))) == (len(state["m"][2]) if state else 0), root.name
        assert add(store, "m", b"next")[2]


def test_everything_is_on_disk_before_the_log_names_it_and_the_log_before_the_reply(tmp_path, monkeypatch):
    root, synced, synced_at_commit = tmp_path / "new" / "store", [], []
    real_link = os.link

    def fsync(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        synced.extend(path.iterdir() if path.is_dir() else [path.stat().st_ino])  # names, or content

    def link(source, target):
        if "logs" in target.parts[-3:]:
            synced_at_commit.extend(synced)
        real_link(source, target)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "link", link)
    add(Store(str(root), tmp_path), "m", {"model.onnx": b"graph", "a/b/data": b"weights"})

    entry = root / "logs/m/0000000001"
    files = [root / "format", *(path for path in root.glob("files/**/*") if path.is_file())]
    assert len(files) == 3
    assert {path.stat().st_ino for path in (*files, entry)} <= set(synced_at_commit)
    for paths, seen in ((files, synced_at_commit), ([entry], synced)):
        names = {part for path in paths for part in (path, *path.parents) if tmp_path in part.parents}
        assert names <= set(seen)
