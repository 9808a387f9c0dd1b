"""A client that has finished sending gets its reply, and one that has gone is not served."""

import socket
import time

import pytest

from support.holding import FAULTY_OPS, answer, ask, held, metric, obedient, wait_for_queue
from support.models import parse
from support.raw_http import Connection, request_bytes
from support.servers import Server
from support.versions import times

PATH = "/models/doubled/infer"
ROW = {"inputs": {"x": [[1, 2]]}}


@pytest.fixture(scope="module", params=["--direct-inference", "--no-direct-inference"])
def serving(request, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("half"), request.param, "--ops", FAULTY_OPS) as running:
        running.upload("doubled", times(2))
        running.upload("slow", obedient(), instances=1, batching="off")
        yield running
        assert "Traceback" not in running.log


def finish(connection):
    connection.socket.shutdown(socket.SHUT_WR)
    return connection


def replies(server, data, count=1):
    with finish(Connection(server).send(data)) as connection:
        found = [connection.reply() for _ in range(count)]
        assert connection.is_closed()
    return found


@pytest.mark.parametrize("rows", [1, 200_000])
@pytest.mark.parametrize("options", [{}, {"connection": "close"}, {"version": "1.0"}])
def test_inference(serving, rows, options):
    (reply,) = replies(serving, request_bytes(PATH, {"inputs": {"x": [[1, 2]] * rows}}, **options))
    assert reply.json()["outputs"] == {"y": [[2, 4]] * rows}


def test_other_routes_and_errors(serving):
    for request, status in (
        (request_bytes("/models/uploaded", times(3).SerializeToString(), "PUT"), 201),
        (request_bytes("/models/uploaded/spec", method="GET"), 200),
        (request_bytes("/models/absent/infer", ROW), 404),
        (request_bytes(PATH, b"{"), 400),
    ):
        (reply,) = replies(serving, request)
        assert (reply.status, type(reply.json())) == (status, dict)


@pytest.mark.parametrize("rest", [b"", b"\n", b"POST /mod", b"\x00 not HTTP"])
def test_every_whole_request_is_answered_whatever_follows(serving, rest):
    for count in (1, 3):
        found = replies(serving, request_bytes(PATH, ROW) * count + rest, count)
        assert [reply.json()["outputs"] for reply in found] == [{"y": [[2, 4]]}] * count


def test_a_request_that_is_cut_short_is_not_waited_for(serving):
    for size in (1, 100_000):
        request = request_bytes(PATH, {"inputs": {"x": [[1, 2]] * size}})
        assert replies(serving, request[:-1], 0) == []


def test_of_those_who_wait_only_the_ones_who_have_gone_are_dropped(serving):
    with held(serving, "slow"):
        staying, leaving, leaving_later = (ask(serving, "slow", value) for value in (1, 2, 3))
        wait_for_queue(serving, "slow", 3)
        finish(staying)
        finish(leaving_later)
        leaving.close()
        wait_for_queue(serving, "slow", 2)
        assert leaving_later.socket.recv(1) == b"H"
        leaving_later.close()
        wait_for_queue(serving, "slow", 1)
    assert answer(staying) == 2
    assert metric(serving, "opserve_requests_total", model="slow", outcome="cancelled") == 2


def test_a_long_reply_after_a_wait(serving):
    model = parse("(int64[1] n) => (float[N] y) { y = ConstantOfShape(n) }")
    serving.upload("long", model)
    with finish(
        Connection(serving).send(request_bytes("/models/long/infer", {"inputs": {"n": [3_000_000]}}))
    ) as connection:
        time.sleep(0.2)  # so that the reply is more than the socket holds
        assert connection.reply().json()["outputs"] == {"y": [0] * 3_000_000}
