"""The upload, infer, build and ops commands, and the Python example of docs/client.md."""

import doctest
import json
import os
import pty
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest

from support.servers import OPSERVE, ROOT, run_cli
from support.specs import node, spec

PAGE = (ROOT / "docs/client.md").read_text()
ADD_VECTORS = ROOT / "models/add_vectors.json"
SUM = {"outputs": {"c": [[11, 22, 33]]}}


@pytest.fixture
def infer(server):
    server.upload("cli-add", json.loads(ADD_VECTORS.read_text()))
    return lambda *arguments, **options: run_cli(
        "infer", "cli-add", *arguments, "--url", server.url, **options
    )


def failure(result):
    assert (result.returncode, result.stdout, "Traceback" in result.stderr) == (1, "", False)
    return result.stderr


def test_the_pages_python(start_server, monkeypatch):
    server = start_server()  # the page shows version 1, and a shared server never uses a number twice
    monkeypatch.chdir(ROOT)
    text = PAGE.replace("http://127.0.0.1:8000", server.url)
    outcome = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {}, "client.md", None, 0))
    assert (outcome.failed, outcome.attempted > 4) == (0, True)


def test_infer_takes_files_a_body_or_standard_input(infer, tmp_path):
    body = json.dumps({"inputs": {"a": [[1, 2, 3]], "b": [[10, 20, 30]]}, "outputs": ["c"]})
    np.save(tmp_path / "a.npy", np.array([[1, 2, 3]]))
    (tmp_path / "b.json").write_text("[[10, 20, 30]]\r\n", encoding="utf-8-sig")
    (tmp_path / "body.json").write_text(body, encoding="utf-16")
    for result in (
        infer("a=@a.npy", "b=@b.json", cwd=tmp_path),
        infer("body.json", cwd=tmp_path),
        infer(json.dumps(json.loads(body)["inputs"]), "--output", "c", "--version", 1),
        infer(input=body),
    ):
        assert json.loads(result.stdout) == SUM, result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a=[[1,2,3]]", "b=hello"], "hello is not JSON"),
        (["a=[[1,2,3]]", "a=[[1,2,3]]"], "given twice"),
        (["[[1,2,3]]"], "has no name"),
        (["a=@missing.npy"], "missing.npy cannot be read"),
        (["a=[[1,2,3]]", "b=[[1,2]]"], "must have the shape [N, 3]"),
    ],
)
def test_infer_names_the_mistake(infer, arguments, words):
    assert words in failure(infer(*arguments))


def test_upload_draws_a_progress_bar_on_a_terminal(server):
    screen, terminal = pty.openpty()
    command = [OPSERVE, "upload", "cli-bar", ADD_VECTORS, "--url", server.url]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as process:
        os.close(terminal)
        assert b"Validating" in b"".join(read_until_closed(screen))
        assert b"cli-bar version 1 is serving" in process.stdout.read()


def read_until_closed(screen):
    try:
        yield from iter(lambda: os.read(screen, 4096), b"")
    except OSError:  # how Linux reports that the other end has closed
        os.close(screen)


def test_upload_and_build_list_every_problem_and_write_nothing(server, tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps(spec(node("Reluu", ["x"], "h"), node("Neg", ["hh"]))))
    (tmp_path / "old.onnx").write_text("kept")
    for arguments in (
        ("upload", "cli-bad", "bad.json", "--url", server.url),
        ("build", "bad.json", "-o", "old.onnx"),
    ):
        assert failure(run_cli(*arguments, cwd=tmp_path)).splitlines() == [
            "error at /nodes/0/op: There is no op 'Reluu': did you mean 'Relu'? [unknown_op]",
            "error at /nodes/1/inputs/0: Nothing is called 'hh': did you mean 'h'? [unknown_reference]",
        ]
    assert (tmp_path / "old.onnx").read_text() == "kept"


def test_build_inlines_a_folders_model_and_can_be_portable(tmp_path):
    step = {"model": "add_vectors", "inputs": {"a": "x", "b": "x"}, "outputs": {"c": "y"}}
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 3]}]
    (tmp_path / "twice.json").write_text(json.dumps(spec(step, inputs=inputs)))
    result = run_cli(
        "build", "twice.json", "-o", "t.onnx", "--portable", "--models", ROOT / "models", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    onnx.checker.check_model(tmp_path / "t.onnx", full_check=True)
    (y,) = onnxruntime.InferenceSession(tmp_path / "t.onnx").run(None, {"x": np.float32([[1, 2, 3]])})
    assert y.tolist() == [[2, 4, 6]]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["t.onnx", "twice.json"]


def test_build_never_overwrites_its_spec(tmp_path):
    (path := tmp_path / "spec.json").write_bytes(ADD_VECTORS.read_bytes())
    assert "is the spec itself" in failure(run_cli("build", path, "-o", path))


def test_ops_lists_filters_and_suggests():
    listed = [line.split()[:3] for line in run_cli("ops").stdout.splitlines()]
    assert ["Relu", "ai.onnx", "onnxruntime"] in listed
    assert ["AddVectors", "ai.opserve", "cpp"] in listed
    assert [op["name"] for op in json.loads(run_cli("ops", "svm", "--json").stdout)] == [
        "SVMClassifier",
        "SVMRegressor",
    ]
    assert "did you mean 'Softmax'" in failure(run_cli("ops", "Sofmax"))
