"""Compressed bodies and replies. Python's gzip and zlib modules are the oracle."""

import asyncio
import gzip
import json
import zlib

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from hypothesis import given
from hypothesis import strategies as st

from opserve.codecs.compression import Expander, decompress
from opserve.errors import BadRequest, TooLarge
from support.oip import refusal, triton_inputs
from support.raw_http import Connection, request_bytes
from support.versions import times

PATH = "/models/doubled/infer"
BODY = json.dumps({"inputs": {"x": [[1, 2]] * 1000}}).encode()
ANSWER = {"y": [[2, 4]] * 1000}
EXPAND = {None: bytes, "gzip": gzip.decompress, "deflate": zlib.decompress}


def members(*parts):
    return b"".join(map(gzip.compress, parts))


@pytest.fixture
def serving(either):
    if either.http.get("/models/doubled").status_code == 404:
        either.upload("doubled", times(2))
    return either


def post(server, content, encoding):
    return server.http.post(PATH, content=content, headers={"content-encoding": encoding})


def test_every_spelling_of_a_compressed_body(serving):
    for encoding, content in (
        ("x-gzip", members(BODY)),
        ("X-GZIP", members(BODY)),
        ("gzip, identity", members(BODY)),
        ("identity", BODY),
        ("gzip", members(b"", BODY[:9], b"", BODY[9:], b"")),
        ("gzip", members(BODY[:9], BODY[9:]) + bytes(512)),
        ("gzip", members(BODY[:-1], b" " * 3_000_000, BODY[-1:])),
        ("deflate", zlib.compress(BODY)),
        ("deflate", zlib.compress(BODY, wbits=-15)),
    ):
        assert post(serving, content, encoding).json()["outputs"] == ANSWER, encoding


def test_a_body_is_refused_though_its_first_member_is_sound(serving):
    second = members(b"  ")
    for rest in (second[:-1], second[:1], second[:-5] + b"?" + second[-4:], b"more"):
        assert "not a whole gzip stream" in refusal(post(serving, members(BODY) + rest, "gzip"))
    assert "not a whole gzip stream" in refusal(post(serving, b"", "x-gzip"))
    assert "once" in refusal(post(serving, members(members(BODY)), "gzip, gzip"))


def test_the_limit_counts_all_members():
    body = members(*[bytes(1 << 18)] * 4)
    assert decompress(body, "gzip", 1 << 20) == bytes(1 << 20)
    with pytest.raises(TooLarge, match="1 MiB"):
        decompress(body + members(b"x"), "gzip", 1 << 20)


@given(
    st.lists(
        st.tuples(st.binary(max_size=8), st.sampled_from([1, 2**15, 2**18, 2**18 + 1])),
        min_size=1,
        max_size=3,
    ),
    st.integers(1, 700),
)
def test_a_body_may_be_cut_anywhere(repeats, step):
    body = members(*(part * count for part, count in repeats))
    expander = Expander("gzip")
    pieces = [
        piece for start in range(0, len(body), step) for piece in expander.feed(body[start : start + step])
    ]
    expander.finish()
    assert b"".join(pieces) == gzip.decompress(body) == bytes(decompress(body, "gzip", 1 << 30))
    with pytest.raises(BadRequest):
        decompress(body[:-1], "gzip", 1 << 30)


def test_uploads_and_settings_may_be_compressed_within_their_limits(start_server):
    server = start_server("--max-upload-mb", 1)
    model, headers = times(3).SerializeToString(), {"content-encoding": "gzip"}

    def send(method, path, content):
        return server.http.request(method, path, content=content, headers=headers)

    assert send("PUT", "/models/m", members(model[:20], model[20:])).status_code == 201
    assert server.http.get("/models/m/onnx").content == model
    assert (
        send("PATCH", "/models/m/settings", members(b'{"max_queue": 7}')).json()["settings"]["max_queue"] == 7
    )
    assert "--max-upload-mb" in refusal(send("PUT", "/models/m", members(bytes(1 << 20), b"x")), 413)
    assert "not a whole gzip" in refusal(send("PUT", "/models/m", members(times(4).SerializeToString())[:-1]))
    assert server.describe("m")["versions"] == [1]


def test_a_reply_is_compressed_only_if_somebody_chose_that(serving):
    cases = (
        # What libraries send by themselves.
        ("gzip", "Go-http-client/1.1", None),
        ("gzip", "okhttp/4.12.0", None),
        ("gzip", "Dart/3.5 (dart:io)", None),
        ("gzip", "a-service-in-go/2", None),
        ("gzip", None, None),
        ("gzip, deflate, br", "python-requests/2.32.3", None),
        ("gzip;q=1.0,deflate;q=0.6,identity;q=0.3", "Ruby", None),
        # What they have to be told to send.
        ("gzip", "libcurl-agent/1.0", "gzip"),
        ("GZIP", "curl/8.5.0", "gzip"),
        ("deflate", "Go-http-client/1.1", "deflate"),
        ("x-gzip", None, "gzip"),
        ("gzip, identity;q=0", "Go-http-client/1.1", "gzip"),
        ("gzip;q=0.5, deflate ; Q=0.9, br, *;q=0", None, "deflate"),
        ("*, identity;q=0.000", None, "gzip"),
        ("gzip;q=0", "curl/8.5.0", None),
        ("br, identity;q=0", None, None),
        ("*", None, None),
        (",;q=", None, None),
    )
    with Connection(serving) as connection:
        for accepted, agent, expected in cases:
            reply = connection.send(
                request_bytes(PATH, BODY, accept_encoding=accepted, user_agent=agent)
            ).reply()
            assert reply.headers["content-encoding"] == expected, (accepted, agent)
            assert json.loads(EXPAND[expected](reply.body))["outputs"] == ANSWER


@pytest.mark.parametrize("algorithm", [None, "gzip", "deflate"])
def test_the_option_of_tritonclient_decides(serving, monkeypatch, algorithm):
    x, seen, read = np.ones((100, 2), "f"), [], triton.InferResult.__init__
    options = {"response_compression_algorithm": algorithm}

    def note_and_read(result, response, *arguments):
        seen.append(response.get("Content-Encoding"))
        read(result, response, *arguments)

    async def infer_with_asyncio():
        async with triton_aio.InferenceServerClient(serving.address) as client:
            return await client.infer("doubled", triton_inputs({"x": x}), **options)

    monkeypatch.setattr(triton.InferResult, "__init__", note_and_read)
    with triton.InferenceServerClient(serving.address) as client:
        results = (
            client.infer("doubled", triton_inputs({"x": x}), **options),
            asyncio.run(infer_with_asyncio()),
        )
    assert seen == [algorithm] * 2
    assert [result.as_numpy("y").tolist() for result in results] == [(2 * x).tolist()] * 2
