import gzip
import json
import zlib

import pytest

from support.models import parse
from support.oip import outputs_of, post, refusal, tensor
from support.raw_http import Connection, request_bytes

X = tensor("x", [1, 2], [1, -2])


@pytest.fixture
def relu(either):
    if either.http.get("/models/relu").status_code == 404:
        either.upload("relu", parse("(float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }"))
    return either


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"datatype": "FP64"}, ["'x'", "FP32", "FP64"]),
        ({"shape": [1, 3], "data": [1, 2, 3]}, ["'x'", "[N, 2]", "[1, 3]"]),
        ({"shape": [-1, 2]}, ["'x'", "whole numbers"]),
        ({"shape": [10**9, 2]}, ["'x'", "2000000000", "2 arrived"]),
        ({"shape": [2**62, 2]}, ["'x'", "too large"]),
        ({"data": None}, ["'x'", "data"]),
        ({"data": {"a": 1}}, ["'x'", "an object arrived"]),
        ({"data": None, "parameters": {"binary_data_size": 8}}, ["'x'", "8 bytes"]),
        ({"parameters": {"shared_memory_region": "r"}}, ["Shared memory"]),
    ],
)
def test_an_error_names_the_tensor_what_was_expected_and_what_arrived(relu, change, words):
    message = refusal(post(relu, "relu", X | change))
    assert all(word in message for word in words), message


@pytest.mark.parametrize("path", ["/models/relu/infer", "/v2/models/relu/infer", "/v1/models/relu:predict"])
def test_bodies_that_are_no_request(relu, path):
    for body in (b"", b"[1]", b"{}", b"{", b'{"inputs": 3}', b'{"inputs": [1]}', b"\xff\xfe{\0"):
        assert refusal(relu.http.post(path, content=body))
    for body in (b"[" * 100_000, b'{"a":' * 100_000):
        assert "64 levels" in refusal(relu.http.post(path, content=body), 413)


def test_what_clients_add_or_leave_out_does_no_harm(relu):
    extras = {
        "id": "",
        "model_name": "other",
        "outputs": None,
        "parameters": {"content_type": "np", "priority": 1},
    }
    assert outputs_of(post(relu, "relu", X | {"name": "input-1", "parameters": None}, **extras))["y"][1] == [
        1,
        0,
    ]
    with_mark = (
        b"\xef\xbb\xbf" + json.dumps({"inputs": {"x": [[1, -2]]}}, indent=1).replace("\n", "\r\n").encode()
    )
    assert relu.http.post("/models/relu/infer", content=with_mark).json()["outputs"] == {"y": [[1, 0]]}


def test_unknown_things(relu):
    assert "'y'" in refusal(post(relu, "relu", X, outputs=[{"name": "z"}]))
    assert "GET /models" in refusal(post(relu, "nothing", X), 404)
    assert "[1]" in refusal(post(relu, "relu/versions/7", X), 404)
    assert "numbers" in refusal(post(relu, "relu/versions/latest", X), 404)
    for query in ({"timeout_ms": "soon"}, {"timeout_ms": -1}, {"timings": "maybe"}):
        assert next(iter(query)) in refusal(relu.post("relu", {"x": [[1, 2]]}, **query))
    assert relu.http.get("/models/relu/infer").status_code == 405


def test_a_bare_tensor_as_the_body(relu):
    body = b"\0\0\x80\x3f\0\0\x80\xbf" * 2
    reply = relu.http.post(
        "/v2/models/relu/infer", content=body, headers={"inference-header-content-length": "0"}
    )
    length = int(reply.headers["inference-header-content-length"])
    assert json.loads(reply.content[:length])["outputs"][0]["shape"] == [2, 2]
    assert reply.content[length:] == b"\0\0\x80\x3f\0\0\0\0" * 2


def test_a_body_over_the_limit_is_refused_before_it_is_sent(relu):
    with Connection(relu) as connection:
        reply = connection.send(request_bytes("/models/relu/infer", content_length=(128 << 20) + 1)).reply()
    assert (reply.status, "--max-body-mb" in reply.json()["error"]) == (413, True)


@pytest.mark.parametrize("way", ["--direct-inference", "--no-direct-inference"])
def test_the_limit_counts_chunks_and_what_a_body_expands_to(start_server, way):
    server = start_server("--max-body-mb", 1, way)
    server.upload("relu", parse("(float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }"))
    small = b'{"inputs": {"x": [[1, 2]]}}'
    large = small + b" " * (1 << 20)

    def send(content, **headers):
        return server.http.post("/models/relu/infer", content=content, headers=headers)

    assert "1 MiB" in refusal(send(iter([large[:500_000], large[500_000:]])), 413)
    assert "expands" in refusal(send(gzip.compress(large), **{"content-encoding": "gzip"}), 413)
    assert "gzip" in refusal(send(gzip.compress(small)[:-9], **{"content-encoding": "gzip"}))
    assert "gzip or deflate" in refusal(send(small, **{"content-encoding": "br"}))
    assert send(zlib.compress(large[: 1 << 20]), **{"content-encoding": "deflate"}).status_code == 200
