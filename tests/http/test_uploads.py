"""The body of an upload, its limits, trial runs, and getting the files back."""

import numpy as np
import onnx
import psutil
import pytest

from support.models import parse
from support.oip import refusal
from support.raw_http import Connection, request_bytes
from support.servers import wait_for
from support.versions import ask, times, times_with_data, traffic

MODEL = times(2).SerializeToString()
LOOP = """(float[1] x) => (float[1] y) <bool go = {{1}}> {{ {condition}
    y = Loop("", c, x) <body = turn (int64 i, bool a, float[1] s) => (bool b, float[1] t) {{
        b = Identity(a) t = Neg(s) }}> }}"""


def parts(files):
    return [("file", (name, content)) for name, content in files]


def test_external_data_goes_up_and_comes_down_again(server):
    files = times_with_data(3, "weights/é 1.bin")
    uploaded = [("net.onnx", files["model.onnx"]), *list(files.items())[1:], ("unused.txt", b"x")]
    assert server.http.put("/models/parted", files=parts(uploaded)).status_code == 201
    assert ask(server, "parted") == (1, 3)
    names = server.describe("parted")["files"]
    assert {name: server.http.get(f"/models/parted/files/{name}").content for name in names} == files
    assert server.http.get("/models/parted/versions/1/onnx").content == files["model.onnx"]
    for outside in ("unused.txt", "..%2F..%2Fformat", "%2Fetc%2Fpasswd", "weights"):
        assert server.http.get(f"/models/parted/files/{outside}").status_code == 404


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ([("m.onnx", MODEL), ("../up.bin", b"")], "relative path"),
        ([("m.onnx", MODEL), ("/root.bin", b"")], "relative path"),
        ([("m.onnx", MODEL), ("w", b""), ("w", b"")], "collides"),
        ([("m.onnx", MODEL), ("w", b""), ("w/x", b"")], "collides"),
        ([("a.onnx", MODEL), ("b.onnx", MODEL)], "which part"),
    ],
)
def test_parts_that_would_escape_or_collide(server, files, words):
    assert words in refusal(server.http.put("/models/unfit", files=parts(files)))
    assert server.http.get("/models/unfit").status_code == 404


def test_a_broken_multipart_body(server):
    cut = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\n' + MODEL
    for content_type, body in (("; boundary=b", cut), ("; boundary=b", b"nonsense"), ("", cut)):
        headers = {"content-type": f"multipart/form-data{content_type}"}
        assert "multipart" in refusal(server.http.put("/models/unfit", content=body, headers=headers))


@pytest.mark.parametrize("name", ["stats", ".hidden", "a%20b", "%2E%2E", "é", "a%0Ab", "x" * 129])
def test_names_that_cannot_be_a_models(server, name):
    assert "cannot name a model" in refusal(server.http.put(f"/models/{name}", content=MODEL))


def test_the_size_limit_and_an_abandoned_upload_leave_nothing(start_server):
    server = start_server("--max-upload-mb", 1)
    assert "--max-upload-mb" in refusal(server.http.put("/models/m", content=iter([bytes(600_000)] * 2)), 413)
    with Connection(server) as connection:
        announced = request_bytes("/models/m", method="PUT", content_length=2 << 20, expect="100-continue")
        assert connection.send(announced).reply().status == 413
    with Connection(server) as connection:
        connection.send(request_bytes("/models/m", MODEL, method="PUT", content_length=len(MODEL) + 1))
        wait_for(lambda: list(server.store.rglob("model.onnx")))
    wait_for(lambda: not list(server.store.rglob("model.onnx")))
    assert server.http.get("/models/m").status_code == 404


def test_a_broken_version_under_traffic(server):
    server.upload("steady", times(1))
    with traffic(server, "steady") as answers:
        server.upload("steady", times(2))
        assert server.http.put("/models/steady", content=MODEL[:20]).status_code == 422
        wait_for(lambda: (2, 2) in answers)
    assert answers == {(1, 1), (2, 2)}


def test_a_model_that_never_ends_is_refused_unless_made_up_input_is_why(start_server):
    server = start_server("--load-timeout-s", 16)
    endless = parse(LOOP.format(condition="c = Identity(go)"))
    reply = server.http.put("/models/endless", content=endless.SerializeToString())
    assert "endless Loop" in refusal(reply, 422)
    unless_one = parse(
        LOOP.format(condition="e = Equal(x, one) n = Not(e) c = Squeeze(n)"), one=np.float32([1])
    )
    assert "trial_failed" in [problem["code"] for problem in server.upload("picky", unless_one)["problems"]]
    assert server.infer("picky", {"x": [1]}) == {"y": [1]}


@pytest.mark.slow
def test_a_model_above_2_gb_streams_through_the_server(start_server, tmp_path):
    server, size = start_server(), 2_300_000_000
    model = parse("(int64[N] x) => (uint8[N] y) { y = Gather(table, x) }")
    table = model.graph.initializer.add(
        name="table", data_type=onnx.TensorProto.UINT8, dims=[size], data_location=1
    )
    table.external_data.add(key="location", value="table.bin")
    with (tmp_path / "table.bin").open("w+b") as data:
        data.seek(size - 1)
        data.write(b"\7")
        data.flush()
        before = psutil.Process(server.process.pid).memory_info().rss
        files = {"model": ("m.onnx", model.SerializeToString()), "data": ("table.bin", data)}
        assert server.http.put("/models/huge", files=files, timeout=600).status_code == 201
    assert server.infer("huge", {"x": [0, size - 1]}) == {"y": [0, 7]}
    assert psutil.Process(server.process.pid).memory_info().rss - before < 100e6
