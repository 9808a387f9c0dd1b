"""The commands that manage a server's models, and those that check a store or many files."""

import importlib
import json
import os
import shutil

import pytest
import typer

from opserve import cli
from support.servers import run_cli
from support.stores import write_tree
from support.tabular import WEIGHTS, dense
from support.versions import ask, times, times_with_data


@pytest.fixture
def run(server, tmp_path):
    def command(*arguments, status=0):
        result = run_cli(*arguments, cwd=tmp_path, env={**os.environ, "OPSERVE_URL": server.url}, input="")
        assert result.returncode == status, result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout + result.stderr

    return command


def test_a_days_work(server, run, tmp_path):
    write_tree(tmp_path, {"two.onnx": times(2).SerializeToString(), **times_with_data(3, "w.bin")})
    assert run("upload", "m", "model.onnx", "--note", "first\x1b[2J", "--json")["version"] == 1
    run("upload", "m", "two.onnx")
    assert run("list").splitlines()[1].split() == ["m", "ready", "2", "1,", "2", "on"]
    assert r"note      first\x1b[2J" in run("show", "m", "--version", 1)

    run("activate", "m", 1)
    assert ask(server, "m") == (1, 3)
    changed = run("settings", "m", "batching=off", "max_queue=7", "--json")
    assert (changed["batching"], changed["max_queue"]) == ("off", 7)
    assert "is unknown" in run("settings", "m", "queue=7", status=1)

    run("download", "m")
    assert (tmp_path / "m/w.bin").read_bytes() == (tmp_path / "w.bin").read_bytes()
    run("delete", "m", "--version", 2)
    assert [event["action"] for event in run("history", "m", "--limit", 3, "--json")["events"]] == [
        "delete",
        "settings",
        "activate",
    ]
    run("delete", "m")
    assert "absent.onnx" in run("upload", "m", "absent.onnx", "--json", status=2)["error"]
    assert run("show", "m", "--json", status=1)["code"] == "unknown_model"


def test_every_command_but_serve_takes_json():
    for name, place in cli._COMMANDS.items():
        module, function = place.split(".")
        (app := typer.Typer()).command()(getattr(importlib.import_module(f"opserve.cli.{module}"), function))
        flags = [flag for parameter in typer.main.get_command(app).params for flag in parameter.opts]
        assert ("--json" in flags) == (name != "serve"), name


def test_validate_takes_files_and_folders(run, tmp_path):
    inlining = {"inputs": [{"name": "x", "datatype": "FP32", "shape": ["N", 2]}], "outputs": ["y"]}
    inlining["nodes"] = [{"model": "good", "inputs": {"x": "x"}, "outputs": {"y": "y"}}]
    files = {
        "models/good.onnx": times(2).SerializeToString(),
        "models/outer.json": json.dumps(inlining),
        "models/labels.json": '["a"]',
        "models/bad/1/model.onnx": dense(WEIGHTS.T).SerializeToString(),
        "empty/notes.txt": "",
    }
    write_tree(tmp_path, files)
    found = {each["file"]: each["valid"] for each in run("validate", "models", "--json", status=1)["files"]}
    assert found == {"models/bad/1/model.onnx": False, "models/good.onnx": True, "models/outer.json": True}
    assert "Valid: 1 of 2." in run("validate", "models/bad/1/model.onnx", "models/good.onnx", status=1)
    assert "holds no .onnx file" in run("validate", "empty", status=1)


def test_verify_names_each_fault_and_writes_nothing(start_server, run, tmp_path):
    server = start_server()
    for name in ("flipped", "gap", "logless", "whole"):
        server.upload(name, times(2), max_queue=3)
    for count in range(70):  # past a checkpoint, before which a server no longer reads
        server.http.patch("/models/gap/settings", json={"max_queue": 10 + count}).raise_for_status()
    backup = shutil.copytree(server.store, tmp_path / "backup", ignore=shutil.ignore_patterns("checkpoints"))
    before = sorted(backup.rglob("*"))
    assert "backup is whole. Models: 4. Versions: 4. Log entries: 78." in run("verify", "backup")
    assert sorted(backup.rglob("*")) == before

    server.stop()
    [model] = server.store.glob("files/flipped/*/model.onnx")
    model.write_bytes(model.read_bytes()[::-1])
    (server.store / "logs/gap/0000000002").unlink()
    shutil.rmtree(server.store / "logs/logless")
    said = " ".join(problem["message"] for problem in run("verify", "store", "--json", status=1)["problems"])
    for fault in (
        "model 'flipped', version 1",
        "Entry 2 in the stored log of model 'gap'",
        "'logless' has files",
    ):
        assert fault in said
    assert "There is no store" in run("verify", "absent", status=1)
