"""Uploading and managing models with `Client`, and the errors that it raises."""

import http.server
import json
import socket
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import opserve
from opserve import Client, Graph
from support.models import oracle, parse
from support.servers import ROOT
from support.specs import node, spec

X = np.array([[1, -2]], np.float32)
NEGATE = parse("(float[N,2] x) => (float[N,2] y) { y = Neg(x) }")


def with_external_data(folder):
    weights = np.arange(1200, dtype=np.float32).reshape(2, 600)
    model = parse("(float[N,2] x) => (float[N,600] y) { y = MatMul(x, w) }", w=weights)
    (folder / "data").mkdir(parents=True)
    onnx.save(model, folder / "net.onnx", save_as_external_data=True, location="data/wé ights #1.bin")
    return folder / "net.onnx", X @ weights


def test_every_form_of_a_model_uploads(client, tmp_path):
    document = spec(node("Mul", ["x", "k"]), constants={"k": np.float32([-1, -1])})
    onnx.save(NEGATE, tmp_path / "m.onnx")
    (tmp_path / "m.JSON").write_text(json.dumps(spec(node("Neg", ["x"]))), encoding="utf-8-sig")
    forms = [NEGATE, NEGATE.SerializeToString(), str(tmp_path / "m.onnx"), tmp_path / "m.JSON", document]
    for model in (*forms, Graph.from_onnx(NEGATE)):
        reports = []
        served = client.upload("client-forms", model, progress=lambda *report, to=reports: to.append(report))
        assert reports[-1][0] == reports[-1][1] > 0
        assert_array_equal(client.infer("client-forms", {"x": X}, version=served["version"])["y"], -X)


def test_external_data_goes_up_and_comes_down(client, tmp_path):
    path, expected = with_external_data(tmp_path / "up")
    client.upload("client-external", path)
    assert_array_equal(client.infer("client-external", {"x": X})["y"], expected)
    assert_array_equal(
        oracle(str(client.download("client-external", tmp_path / "down")), {"x": X})["y"], expected
    )
    (path.parent / "data/wé ights #1.bin").unlink()
    with pytest.raises(opserve.InvalidModel, match="ights"):
        client.upload("client-external", path)


def test_versions_settings_and_deletion(client):
    client.upload("client-life", NEGATE)
    second = client.upload("client-life", spec(node("Abs", ["x"])), activate=False)
    assert (second["version"], second["default_version"]) == (2, 1)
    assert client.configure("client-life", default_version=2, example={"inputs": {"x": X}})["version"] == 2
    assert client.infer("client-life", {"x": X})["y"].tolist() == [[1, 2]]
    assert [step["op"] for step in client.spec("client-life", 1)["nodes"]] == ["Neg"]
    assert "nodes" in client.timings("client-life")
    client.delete("client-life", 1)
    assert client.model("client-life")["versions"] == [2]
    client.delete("client-life")
    assert "client-life" not in [model["name"] for model in client.models()]


def test_validate_and_build(client):
    faulty = spec(node("Reluu", ["x"]))
    assert [client.validate(model)["valid"] for model in (NEGATE, ROOT / "models/svm.json", b"")] == [
        True,
        True,
        False,
    ]
    assert [problem["path"] for problem in client.validate(faulty)["problems"]] == ["/nodes/0/op"]
    built = onnx.load_from_string(client.build(ROOT / "models/add_vectors.json", portable=True))
    assert [step.op_type for step in built.graph.node] == ["Add"]
    g = Graph.from_spec((ROOT / "models/add_vectors.json").read_text())
    assert onnx.load_from_string(client.build(g, portable=True)).graph.node == built.graph.node


def test_errors_carry_the_problems(client):
    with pytest.raises(opserve.InvalidModel) as raised:
        client.upload("client-faulty", spec(node("Reluu", ["x"], "h"), node("Neg", ["hh"])))
    assert [(p.code, p.path) for p in raised.value.problems] == [
        ("unknown_op", "/nodes/0/op"),
        ("unknown_reference", "/nodes/1/inputs/0"),
    ]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda client: client.delete(".."), "name"),
        (lambda client: client.delete("a/versions/1"), "name"),
        (lambda client: client.upload("m", "no-such-file.onnx"), "no-such-file.onnx cannot be read"),
        (lambda client: client.upload("m", ROOT), "not a regular file"),
        (lambda client: client.upload("m", 7), "is no model"),
        (lambda client: client.upload("m", {"outputs": {"y"}}), "holds a set"),
        (lambda client: Client("http://127.0.0.1:port"), "URL is not valid"),
        (lambda client: Client(token="two\nlines"), "line break"),
    ],
)
def test_mistakes_in_a_call(client, call, words):
    with pytest.raises(opserve.BadRequest, match=words):
        call(client)


def test_tokens_limits_and_folder_models(start_server):
    tokens = {"OPSERVE_ADMIN_TOKEN": "a" * 32, "OPSERVE_API_TOKEN": "b" * 32}
    guarded = start_server("--models", ROOT / "models", "--max-upload-mb", 1, env=tokens)
    nobody, admin, user = (
        Client(guarded.address, token and token + "\n") for token in (None, *tokens.values())
    )
    assert user.infer("add_vectors", {"a": [[1, 2, 3]], "b": [[1, 1, 1]]})["c"].tolist() == [[2, 3, 4]]
    large = bytes(20 << 20)  # the refusal arrives while this is still being sent
    for caller, name, model, error in (
        (nobody, "m", large, opserve.Unauthorized),
        (user, "m", NEGATE, opserve.Unauthorized),
        (admin, "svm", NEGATE, opserve.Conflict),
        (admin, "m", large, opserve.TooLarge),
    ):
        with pytest.raises(error):
            caller.upload(name, model)


def test_a_version_that_has_not_been_loaded_yet(start_server, tmp_path):
    for number in ("1", "2"):
        (folder := tmp_path / "folder/negate" / number).mkdir(parents=True)
        onnx.save(NEGATE, folder / "model.onnx")
    client = Client(start_server("--models", tmp_path / "folder").url)
    assert_array_equal(client.infer("negate", {"x": X}, version=1)["y"], -X)


def test_a_server_that_is_not_there():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(opserve.Unavailable, match=r"No answer from http://127\.0\.0\.1:"):
            Client(f"http://user:secret@127.0.0.1:{reserved.getsockname()[1]}").models()


class Impostor(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, body = {
            "/models/page": (200, "<html>"),
            "/models/gateway": (502, "<html>"),
            "/models/newer": (404, '{"error": "Gone.", "code": "c", "problems": [], "more": 1}'),
            "/models/escape": (200, '{"version": 1, "files": ["../outside"]}'),
        }[self.path]
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())


def test_answers_that_are_not_opserves(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Impostor) as impostor:
        threading.Thread(target=impostor.serve_forever, args=[0.01], daemon=True).start()
        client = Client(f"127.0.0.1:{impostor.server_port}")
        for name, words in (
            ("page", "JSON object"),
            ("gateway", "502"),
            ("newer", "Gone"),
            ("escape", "outside"),
        ):
            with pytest.raises(opserve.OpserveError, match=words):
                client.download(name, tmp_path / "inside")
        impostor.shutdown()
    assert not list(tmp_path.iterdir())


def test_the_client_imports_neither_the_server_nor_onnx():
    code = "import sys; from opserve import Client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"fastapi", "uvicorn", "onnx", "onnxruntime", "opserve.http", "opserve.models"} & set(
        loaded.split()
    )
