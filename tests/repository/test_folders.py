"""Which models a --models folder holds, and when a change shows."""

import json
import os
from pathlib import Path

import pytest

from opserve.repository import folders, snapshot
from opserve.repository.folders import ModelFolders
from support.stores import write_tree
from support.versions import ask, times_with_data


def found(root, *paths, model_name=None):
    write_tree(root, dict.fromkeys(paths, ""))
    return {
        name: model.error or {n: str(version.path.relative_to(root)) for n, version in model.versions.items()}
        for name, model in ModelFolders([root], model_name).scan().items()
    }


def test_layouts(tmp_path):
    expected = {
        "flat": {1: "flat.onnx"},
        "v1.2": {1: "v1.2.onnx"},
        "spec": {1: "spec.json"},
        "plain": {1: "plain/model.onnx"},
        "numbered": {0: "numbered/0/model.onnx", 2: "numbered/2/model.json", 10: "numbered/10/model.onnx"},
        "weights": {1: "weights/1/model.onnx/model.onnx"},
        "export": {1: "export/resnet50.onnx"},
        "7": {1: "7/1/model.onnx"},
    }
    clutter = [
        *(
            "README.md",
            "config.json",
            "tokenizer.json",
            "tokenizer_config.json",
            "._flat.onnx",
            ".git/1/model.onnx",
        ),
        *("ops/cube.py", "numbered/03/model.onnx", "numbered/old/model.onnx", "numbered/11/.model.onnx.part"),
    ]
    paths = [path for versions in expected.values() for path in versions.values()]
    assert found(tmp_path, *paths, *clutter) == expected


@pytest.mark.parametrize(
    ("paths", "unnamed", "number"),
    [
        (["model.onnx", "config.json"], "model", 1),
        (["3/model.onnx", "lost+found/x"], "mounted", 3),
        (["3/model.onnx", "config.pbtxt"], "mounted", 3),
    ],
)
def test_a_folder_that_is_one_model(tmp_path, paths, unnamed, number):
    assert found(tmp_path / "mounted", *paths) == {unnamed: {number: paths[0]}}
    assert found(tmp_path / "mounted", model_name="iris") == {"iris": {number: paths[0]}}


def test_a_repository_keeps_its_names_whatever_the_model_name(tmp_path):
    assert list(found(tmp_path, "a/1/model.onnx", model_name="iris")) == ["a"]


def test_what_cannot_be_served_says_why(tmp_path):
    models = found(
        tmp_path, "my model.onnx", "\udcff.onnx", "torch/1/model.pt", "two/a.onnx", "two/b.onnx", "ok.onnx"
    )
    assert "cannot name a model" in models["my model"]
    assert "cannot name a model" in models["?"]
    assert "1/model.onnx" in models["torch"]
    assert "a.onnx, b.onnx" in models["two"]
    assert models["ok"] == {1: "ok.onnx"}


def test_the_first_of_two_models_with_one_name_wins_and_the_log_says_so_once(tmp_path, caplog):
    write_tree(tmp_path, {"a/m.onnx": "", "a/m.json": "", "b/m/1/model.onnx": ""})
    watched = ModelFolders([tmp_path / "a", tmp_path / "b", tmp_path / "typo"])
    assert watched.scan()["m"].versions[1].path == tmp_path / "a/m.onnx"
    watched.scan()
    assert caplog.text.count("Another model named 'm'") == 2
    assert caplog.text.count("typo is not a folder") == 1


def test_links_are_followed_and_loops_do_no_harm(tmp_path):
    write_tree(tmp_path, {"blobs/1": "one", "blobs/2": "two", "models/m/1/notes": ""})
    models, link = tmp_path / "models", tmp_path / "models/m/1/model.onnx"
    link.symlink_to("../../../blobs/1")
    (models / "m/1/again").symlink_to(".")
    (models / "loop.onnx").symlink_to("loop.onnx")
    os.mkfifo(models / "pipe.onnx")
    watched = ModelFolders([models])
    before = watched.scan()
    assert list(before) == ["m"]
    link.unlink()
    link.symlink_to("../../../blobs/2")
    assert watched.scan(settle=False) != before


@pytest.fixture
def exact_clock(monkeypatch):
    """Takes stamps at their word at once, as a scan does for files that are some seconds old."""
    monkeypatch.setattr(snapshot, "_CLOCK_TICK_NS", 0)


@pytest.mark.parametrize(
    ("path", "changed"),
    [
        ("a.onnx", {"a"}),
        ("a.onnx.data", {"a"}),
        ("a_int8.onnx_data", {"a_int8"}),
        ("weights.bin", {"a", "a_int8"}),
        ("server.log", set()),
        ("b/1/weights/part", {"b"}),
        ("b/1/new", {"b"}),
        ("b/2/model.onnx", {"b"}),
        ("b/3/notes.txt", set()),
        ("c.onnx", {"c"}),
    ],
)
def test_a_change_touches_only_its_model(tmp_path, exact_clock, path, changed):
    paths = ["a.onnx", "a.onnx.data", "a_int8.onnx", "s.json", "b/1/model.onnx", "b/1/weights/part"]
    write_tree(tmp_path, dict.fromkeys(paths, "old"))
    for old in (tmp_path, *tmp_path.rglob("*")):
        os.utime(old, (0, 0))
    watched = ModelFolders([tmp_path])
    before = watched.scan()
    write_tree(tmp_path, {path: "new"})
    after = watched.scan(settle=False)
    assert {name for name in after if after[name] != before.get(name)} == changed


def test_an_idle_scan_lists_no_folder_and_opens_no_file(tmp_path, exact_clock, monkeypatch):
    watched = ModelFolders([write_tree(tmp_path, {"m/1/model.onnx": "", "m/config.pbtxt": ""})])
    before = watched.scan()
    with monkeypatch.context() as idle:
        idle.delattr(Path, "iterdir")
        idle.delattr(Path, "open")
        assert watched.scan() is before


def test_a_very_large_folder_is_checked_less_often_unless_asked(tmp_path, exact_clock, monkeypatch):
    monkeypatch.setattr(snapshot, "_STAMPS_A_SECOND", 1)
    monkeypatch.setattr(folders, "QUIET_SECONDS", 0)
    watched = ModelFolders([write_tree(tmp_path, {f"m{number}.onnx": "" for number in range(20)})])
    before = watched.scan()
    write_tree(tmp_path, {"m0.onnx": "new"})
    assert watched.scan() is before
    assert watched.scan(settle=False) != before


def test_a_change_shows_when_it_has_been_quiet(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "QUIET_SECONDS", 1e-9)
    watched = ModelFolders([write_tree(tmp_path, {"m.onnx": "old"})])
    before = watched.scan()
    (tmp_path / "m.onnx").unlink()
    assert watched.scan() is before
    for growing in ("n", "ne", "new"):
        (tmp_path / "m.onnx").write_text(growing)
        assert watched.scan() is before
    assert watched.scan()["m"] != before["m"]
    (tmp_path / "m.onnx").unlink()
    watched.scan()
    assert watched.scan() == {}


def test_a_folder_that_cannot_be_read_for_a_while_keeps_its_models(tmp_path, monkeypatch, caplog):
    def fail(_):
        raise OSError(5, "Input/output error")

    watched = ModelFolders([write_tree(tmp_path, {"m.onnx": ""})])
    before = watched.scan()
    monkeypatch.setattr(Path, "iterdir", fail)
    assert watched.scan(settle=False) == before
    assert "Input/output error" in caplog.text


def mlflow_files(folder="", model="model.onnx"):
    """What mlflow.onnx.save_model writes for a model with an input example."""
    example = {"input_example.json": "[[1, 1]]", "serving_input_example.json": '{"inputs": [[1, 1]]}'}
    others = ["MLmodel", "metadata/MLmodel", "conda.yaml", "python_env.yaml", "requirements.txt", model]
    return {f"{folder}{name}": text for name, text in (dict.fromkeys(others, "") | example).items()}


@pytest.mark.parametrize(
    ("folder", "name", "number"),
    [
        ("", "model", 1),
        ("iris/", "iris", 1),
        ("iris/3/", "iris", 3),
        ("iris/model/", "iris", 1),
        ("iris/artifacts/", "iris", 1),
        ("iris/3/artifacts/model/", "iris", 3),
        ("iris/artifacts/onnx_model/", "iris", 1),
    ],
)
def test_an_mlflow_model_is_one_model(tmp_path, folder, name, number):
    write_tree(tmp_path, mlflow_files(folder))
    assert found(tmp_path, f"{folder}notes.json", f"{folder}code/model.json") == {
        name: {number: f"{folder}model.onnx"}
    }


@pytest.mark.parametrize("folder", ["", "iris/"])
@pytest.mark.parametrize("model", ["model.pkl", "model.json"])
def test_an_mlflow_model_of_another_flavour_says_so(tmp_path, folder, model):
    [error] = found(write_tree(tmp_path, mlflow_files(folder, model))).values()
    assert "save it with mlflow.onnx" in error


def test_mlflow_models_are_served_with_their_external_data(start_server, tmp_path):
    data = "0b5e3f6c-8a1d-11ef-9d3a-0242ac110002"
    alone = write_tree(tmp_path / "alone", mlflow_files() | times_with_data(2, data))
    write_tree(tmp_path / "many/inner", mlflow_files() | times_with_data(3, f"{data}.data"))
    server = start_server("--models", alone, "--models", tmp_path / "many", "--model-name", "iris")
    assert [model["name"] for model in server.http.get("/models").json()["models"]] == ["inner", "iris"]
    assert (ask(server, "iris"), ask(server, "inner")) == ((1, 2), (1, 3))


PORT = {"name": "x", "datatype": "FP32", "shape": [1]}
OTHER_JSON = {
    "labels.json": json.dumps(["cat", "dog"]),
    "words.json": json.dumps({"nodes": 7, "op": 8, "inputs": 9}),
    "large.json": json.dumps({str(number): number for number in range(100_000)}),
    "metrics.json": json.dumps({"accuracy": 0.9}).encode("utf-16"),
    "request.json": json.dumps({"inputs": {"x": [1]}, "outputs": ["y"]}),
    "v2-request.json": json.dumps({"inputs": [PORT | {"data": [1]}]}),
    "metadata.json": json.dumps({"platform": "onnx", "inputs": [PORT], "outputs": [PORT]}),
    "lines.json": '{"text": "a"}\n{"text": "b"}\n',
}


@pytest.mark.parametrize("model", ["model.onnx", "3/model.onnx"])
def test_other_json_beside_a_model_is_no_spec(tmp_path, model):
    write_tree(tmp_path, OTHER_JSON)
    assert list(found(tmp_path, model, model_name="iris")) == ["iris"]


def test_a_model_json_that_is_no_spec_does_not_hide_an_export(tmp_path):
    write_tree(tmp_path, {"export/model.json": '{"epochs": 3}'})
    assert found(tmp_path, "export/net.onnx") == {"export": {1: "export/net.onnx"}}


def test_what_may_be_a_spec_is_listed_so_that_its_faults_are(tmp_path):
    specs = {
        "no-nodes.json": json.dumps({"inputs": [PORT], "outputs": ["x"]}),
        "misspelt.json": json.dumps({"input": [], "node": [{"op": "Relu"}]}),
        "wide.json": json.dumps({"nodes": []}).encode("utf-16"),
        "half.json": '{"inputs": [',
    }
    assert found(write_tree(tmp_path, specs), "m.onnx").keys() == {
        "m",
        "no-nodes",
        "misspelt",
        "wide",
        "half",
    }


def test_a_spec_stays_a_model_whatever_is_written_over_it(tmp_path):
    watched = ModelFolders([write_tree(tmp_path, {"m.onnx": "", "s.json": '{"nodes": []}'})])
    watched.scan()
    write_tree(tmp_path, {"s.json": '{"error": "not found"}'})
    assert watched.scan(settle=False).keys() == {"m", "s"}


@pytest.mark.parametrize("text", ["", "\n", "\ufeff \r\n"])
def test_an_empty_label_file_is_no_labels(tmp_path, text):
    config = 'output { name: "y" label_filename: "labels.txt" }'
    write_tree(tmp_path, {"m/1/model.onnx": "", "m/config.pbtxt": config, "m/labels.txt": text})
    model = ModelFolders([tmp_path]).scan()["m"]
    assert (model.error, model.settings.get("labels")) == (None, None)
