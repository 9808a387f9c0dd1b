"""HTTP itself, on the direct path and through ASGI."""

import contextlib
import json
import re
import threading
import time

import psutil
import pytest

from support.models import parse
from support.raw_http import Connection, request_bytes
from support.servers import wait_for

PATH = "/models/negate/infer"
NEGATE = parse("(float[N] x) => (float[N] y) { y = Neg(x) }")
REPEAT = parse("(int64[1] n) => (float[N] y) { y = ConstantOfShape(n) }")


def body(value):
    return json.dumps({"inputs": {"x": [value]}}).encode()


def value_of(reply):
    return reply.json()["outputs"]["y"][0] if reply.status == 200 else reply.status


@pytest.fixture
def connection(either):
    if either.http.get("/models/negate").status_code == 404:
        either.upload("negate", NEGATE)
    with Connection(either) as opened:
        yield opened


def test_a_connection_stays_usable_after_errors_and_other_routes(connection):
    assert value_of(connection.send(request_bytes(PATH, body(1))).reply()) == -1
    assert connection.send(request_bytes(PATH, body(1), method="PUT")).reply().status == 405
    assert value_of(connection.send(request_bytes(PATH, body("a"))).reply()) == 400
    assert connection.send(request_bytes("/v2", method="GET")).reply().status == 200
    assert value_of(connection.send(request_bytes(PATH, body(2), origin="http://other.test")).reply()) == 403
    assert value_of(connection.send(request_bytes(PATH, body(3))).reply()) == -3


def test_a_repeated_head_is_no_reason_to_trust_what_follows_it(connection):
    for value in (1, 2, 3):
        assert value_of(connection.send(request_bytes(PATH, body(value))).reply()) == -value
    assert value_of(connection.send(request_bytes(PATH, body(4)[:-1] + b"]")).reply()) == 400
    connection.send(request_bytes(PATH, body(5)) + request_bytes(PATH, body(6)) + b"\r\n")
    assert [value_of(connection.reply()) for _ in range(2)] == [-5, -6]
    inner = request_bytes(PATH, body(7))
    connection.send(request_bytes(PATH, content_length=len(inner)))
    time.sleep(0.05)  # so that the body arrives by itself, looking like a request
    assert value_of(connection.send(inner).reply()) == 400


def test_a_repeated_request_may_be_cut_anywhere_and_followed_by_another(connection):
    first, second = request_bytes(PATH, body(1)), request_bytes(PATH, body(2))
    assert value_of(connection.send(first).reply()) == -1
    for cut in range(len(first) - len(body(1)) - 2, len(first) + 3):
        connection.send((first + second)[:cut])
        time.sleep(0.005)  # so that the parts arrive apart
        connection.send((first + second)[cut:])
        assert [value_of(connection.reply()) for _ in range(2)] == [-1, -2]


def test_large_bodies_under_one_head_stay_apart(connection):
    for value in (1, 2, 3):
        reply = connection.send(request_bytes(PATH, {"inputs": {"x": [value] * 300_000}})).reply()
        assert reply.json()["outputs"]["y"] == [-value] * 300_000


def test_a_repeated_request_that_stalls_is_dropped(start_server):
    server = start_server("--client-timeout-s", 2)
    server.upload("negate", NEGATE)
    with Connection(server) as connection:
        assert value_of(connection.send(request_bytes(PATH, body(1))).reply()) == -1
        assert connection.send(request_bytes(PATH, body(2))[:-3]).is_closed()


def test_pipelined_requests_are_answered_in_order(connection):
    values = [("bad" if index % 50 == 1 else index) for index in range(1500)]
    requests = b"".join(request_bytes(PATH, body(value)) for value in values)
    threading.Thread(target=connection.send, args=[requests]).start()
    assert [value_of(connection.reply()) for _ in values] == [400 if v == "bad" else -v for v in values]


def test_a_request_sent_byte_by_byte(connection):
    for byte in request_bytes(PATH, body(4)):
        connection.send(bytes([byte]))
    assert value_of(connection.reply()) == -4


def test_a_chunked_body(connection):
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body(5)[:9], body(5)[9:], b""))
    connection.send(request_bytes(PATH, chunks, content_length=None, transfer_encoding="chunked"))
    assert value_of(connection.reply()) == -5


def test_expect_continue(connection):
    connection.send(request_bytes(PATH, content_length=len(body(6)), expect="100-continue"))
    assert connection.reply().status == 100
    assert value_of(connection.send(body(6)).reply()) == -6


def test_an_offer_of_http2_is_declined_and_the_request_answered(connection):
    """Java's client and `curl --http2` make it."""
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2_settings": "AAMAAABkAAQCAAAA"}
    for value in (7, 8):
        assert value_of(connection.send(request_bytes(PATH, body(value), **offer)).reply()) == -value


@pytest.mark.parametrize("options", [{"connection": "close"}, {"version": "1.0"}])
def test_a_connection_that_asks_to_be_closed(connection, options):
    assert value_of(connection.send(request_bytes(PATH, body(8), **options)).reply()) == -8
    assert connection.is_closed()


def test_what_is_not_http_and_endless_headers(either, connection):
    assert connection.send(b"\x16\x03\x01 hello").reply().json()["code"] == "bad_request"
    with Connection(either) as other:
        assert other.send(request_bytes(PATH, body(1), padding="a" * 70_000)).reply().status == 413


def test_replies_carry_the_requests_id_and_its_stages(connection):
    stages = r"decode;dur=[\d.]+, queue;dur=[\d.]+, run;dur=[\d.]+, encode;dur=[\d.]+"
    for value in (1, "bad"):
        reply = connection.send(request_bytes(PATH, body(value), x_request_id="trace-1")).reply()
        assert reply.headers["x-request-id"] == "trace-1"
        assert re.fullmatch(stages, reply.headers["server-timing"])
    unfit = request_bytes("/v2/models/negate/infer", {"inputs": []}, x_request_id='a"b')
    first, second = (connection.send(unfit).reply().headers["x-request-id"] for _ in range(2))
    assert '"' not in first
    assert first != second


def test_a_client_that_reads_late_gets_every_reply(either, connection):
    either.upload("repeat", REPEAT)
    connection.send(request_bytes("/models/repeat/infer", {"inputs": {"n": [1_000_000]}}) * 4)
    assert either.infer("negate", {"x": [1]}) == {"y": [-1]}
    assert [len(connection.reply().json()["outputs"]["y"]) for _ in range(4)] == [1_000_000] * 4


def test_replies_that_nobody_reads_are_bounded(start_server):
    server = start_server("--max-body-mb", 1)  # so 64 MiB may be under way
    server.upload("repeat", REPEAT)
    large = request_bytes("/models/repeat/infer", {"inputs": {"n": [10_000_000]}})
    with contextlib.ExitStack() as stack:
        unread = [stack.enter_context(Connection(server)).send(large) for _ in range(4)]
        statuses = [connection.socket.recv(12)[-3:] for connection in unread]
        assert set(statuses) == {b"200", b"503"}
        assert server.infer("repeat", {"n": [1]}) == {"y": [0]}
    wait_for(lambda: server.post("repeat", {"n": [100_000]}).status_code == 200)


@pytest.mark.parametrize("way", ["--direct-inference", "--no-direct-inference"])
def test_stalled_clients_are_dropped_and_connections_are_bounded(start_server, way):
    server = start_server("--client-timeout-s", 2, "--max-connections", 6, way)
    server.upload("repeat", REPEAT)
    request = request_bytes("/models/repeat/infer", {"inputs": {"n": [10_000_000]}})
    upload = request_bytes("/models/stalled", b"abc", method="PUT", content_length=9)
    silent, *stalled = (Connection(server).send(part) for part in (b"", request[:20], request[:-3], upload))
    unread = Connection(server).send(request)
    with Connection(server) as surplus:
        reply = surplus.send(request).reply()
    assert (reply.status, reply.headers["retry-after"]) == (503, "1")
    assert all(connection.is_closed() for connection in (silent, *stalled))
    process = psutil.Process(server.process.pid)
    port = unread.socket.getsockname()[1]
    wait_for(lambda: all(not c.raddr or c.raddr.port != port for c in process.net_connections()))
    assert server.infer("repeat", {"n": [1]}) == {"y": [0]}
