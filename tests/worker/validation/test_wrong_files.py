"""A file that is not a model is refused with what it is and what to do."""

import gzip
import io
import pickle
import random
import struct
import zipfile

import numpy as np
import pytest

from support.models import parse

MODEL = parse(
    "(float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=np.eye(64, dtype=np.float32)
).SerializeToString()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def safetensors():
    header = b'{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
    return struct.pack("<Q", len(header)) + header + bytes(4)


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90387606\n"
WRONG_FILES = {
    "empty": (b"", "empty_file", "empty"),
    "blank": (b"\xef\xbb\xbf\r\n", "empty_file", "empty"),
    "lfs": (LFS_POINTER, "git_lfs_pointer", "git lfs pull"),
    "html": (b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>", "web_page", "raw file"),
    "half": (MODEL[: len(MODEL) // 2], "truncated_model", f"{len(MODEL) // 2:,} bytes"),
    "torch": (zipped({"archive/data.pkl": pickle.dumps({}, 2)}), "other_format", "torch.onnx.export"),
    "old-torch": (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "other_format", "torch.onnx.export"),
    "pickle": (pickle.dumps({"coef_": [1.0]}), "other_format", "skl2onnx"),
    "safetensors": (safetensors(), "other_format", "safetensors"),
    "zip": (zipped({"model.onnx": MODEL}), "archive", "unpack"),
    "gzip": (gzip.compress(MODEL), "archive", "unpack"),
    "spec": (b'{"inputs": [], "nodes": []}', "other_format", "/spec"),
    "fenced": (b'Here it is:\n```json\n{"nodes": []}\n```', "other_format", "Markdown code fence"),
    "commented": (b'// doubles x\n{"nodes": []}', "other_format", "remove the comment"),
    "commented-inside": (b'{ /* doubles x */ "nodes": []}', "other_format", "remove the comment"),
    "text": (b'<\n  ir_version: 10,\n  opset_import: ["" : 21]\n>', "other_format", "written as text"),
    "noise": (random.Random(1).randbytes(5000), "not_onnx", "not an ONNX model"),
}


@pytest.mark.parametrize("kind", WRONG_FILES)
def test_upload_and_validation_say_what_the_file_is(server, kind):
    content, code, words = WRONG_FILES[kind]
    reply = server.http.put("/models/wrong-file", content=content)
    assert reply.status_code == 422
    assert words in reply.json()["error"]
    assert [problem["code"] for problem in reply.json()["problems"]] == [code]
    assert server.http.get("/models/wrong-file").status_code == 404

    report = server.http.post("/validate", content=content)
    assert report.status_code == 200
    assert report.json()["valid"] is False
    assert report.json()["problems"] == reply.json()["problems"]


def test_a_file_cut_between_the_graph_and_the_opsets(server):
    model = parse("(float[N] x) => (float[N] y) { y = Relu(x) }")
    whole = model.SerializeToString()
    del model.opset_import[:]
    assert whole.startswith(model.SerializeToString())
    reply = server.http.put("/models/cut", content=model.SerializeToString())
    assert reply.status_code == 422
    assert "cut short" in reply.json()["error"]


def test_names_that_are_not_text(server):
    model = parse("(float[N] PORT) => (float[N] y) { [NODE] y = Relu(PORT) }").SerializeToString()
    reply = server.http.put("/models/garbled", content=model.replace(b"PORT", b"\xb5\xc4\xb5\xc4"))
    assert (reply.status_code, reply.json()["problems"][0]["code"]) == (422, "invalid_name")

    server.upload("garbled", model.replace(b"NODE", b"\xb5\xc4\xb5\xc4"))
    assert server.infer("garbled", {"PORT": [-1, 2]}) == {"y": [0, 2]}


def test_damaged_models_get_a_report_and_never_a_server_error(server):
    whole = parse("""(float[N,2] x, bool c) => (float[N,2] y) <float[2] w = {1, 2}> {
        h = Add(x, w)
        y = If(c) <then_branch = a () => (float[N,2] p) { p = Neg(h) },
                   else_branch = b () => (float[N,2] q) { q = Abs(h) }>
    }""").SerializeToString()
    rng = random.Random(0)
    verdicts = set()
    for _ in range(40):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        reply = server.http.post("/validate", content=bytes(damaged))
        assert reply.status_code == 200, (bytes(damaged), reply.text)
        report = reply.json()
        assert report["valid"] == all(problem["severity"] == "warning" for problem in report["problems"])
        assert "onnxruntime" not in reply.text
        assert str(server.store.parent) not in reply.text
        verdicts.add(report["valid"])
    assert verdicts == {True, False}
