"""Kubernetes' probes, which have no token and open a new connection each time."""

import contextlib
import time

import pytest

from support.raw_http import Connection, request_bytes
from support.servers import wait_for
from support.versions import times

READY = ("/v2/models/{}/ready", "/v2/models/{}/versions/1/ready", "/v1/models/{}")
PROBES = ("/", "/v2/health/live", "/v2/health/ready?from=kubelet", *(path.format("m") for path in READY))


def get(server, path, method="GET"):
    with Connection(server) as connection:
        return connection.send(request_bytes(path, method=method, connection="close")).reply()


@contextlib.contextmanager
def taken(server, count):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Connection(server)) for _ in range(count)]


@pytest.mark.parametrize("way", ["--direct-inference", "--no-direct-inference"])
def test_probes_are_answered_when_all_connections_are_taken(start_server, way):
    server = start_server("--max-connections", 3, way)
    server.upload("m", times(2))
    inference = request_bytes("/models/m/infer", {"inputs": {"x": [[1, 2]]}})
    with taken(server, 3):
        for path in PROBES:
            assert (get(server, path).status, get(server, path, "HEAD").status) == (200, 200), path
        for method, path in (("GET", "/models"), ("GET", "/v2/models/m"), ("POST", "/v1/models/m:predict")):
            reply = get(server, path, method)
            assert (reply.json()["code"], "date" in reply.headers) == ("overloaded", True)
        refused = get(server, "/models", "HEAD")
        assert (refused.status, refused.body) == (503, b"")
        with Connection(server) as late:  # a probe is no way to get a connection for other work
            time.sleep(1.1)  # so that the server has inspected it
            assert late.send(request_bytes("/v2/health/live", method="GET") + inference).reply().status == 200
            assert late.is_closed()


def test_connections_leave_open_files_for_a_probe(start_server):
    server = start_server(prefix=("prlimit", "--nofile=256"))
    assert "192 connections" in server.log
    with taken(server, 300):
        wait_for(lambda: _is_answered(server))
        assert get(server, "/models").status == 503


def _is_answered(server):
    with contextlib.suppress(ConnectionError, IndexError):  # until the silent ones over the limit are closed
        return get(server, "/v2/health/live").status == 200


def test_a_models_readiness_needs_no_token_but_its_reasons_do(start_server, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/broken.onnx").write_bytes(b"<html>")
    (tmp_path / "models/m.onnx").write_bytes(times(2).SerializeToString())
    server = start_server("--models", "models", env={"OPSERVE_API_TOKEN": "secret"})
    for path in READY:
        for headers in ({}, {"authorization": "Bearer wrong"}):
            ready, broken, absent = (
                server.http.get(path.format(name), headers=headers) for name in ("m", "broken", "absent")
            )
            assert (ready.status_code, broken.status_code, absent.status_code) == (200, 503, 404)
            assert ready.json() == {"name": "m", "ready": True}
            assert (broken.json()["ready"], "HTML" in broken.text) == (False, False)
        assert (
            "HTML" in server.http.get(path.format("broken"), headers={"authorization": "Bearer secret"}).text
        )
    other_version = server.http.get("/v2/models/m/versions/7/ready")
    assert (other_version.json()["code"], "1" in other_version.text) == ("unknown_version", False)
