"""Replicas over a large store and an unreachable one. tests/store has the rules of sharing."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from opserve.store.store import Store
from support.minio import Minio
from support.relay import Relay
from support.servers import wait_for
from support.stores import add, write_tree
from support.versions import ask, times, traffic


@pytest.fixture
def minio(tmp_path):
    with Minio(tmp_path / "minio") as running:
        yield running


def readiness(server):
    return server.http.get("/v2/health/ready").status_code


def test_statistics_and_timings_are_each_replicas_own(start_server):
    a, b = start_server("--replica", "a"), start_server("--replica", "b")
    a.upload("m", times(10))
    for replica, name, requests in (a, "a", 2), (b, "b", 3):
        assert [ask(replica, "m") for _ in range(requests)] == [(1, 10)] * requests
        (statistics,) = replica.http.get("/v2/models/m/stats").json()["model_stats"]
        assert (statistics["replica"], statistics["inference_count"]) == (name, requests)
        assert replica.http.get("/models/m/timings").json()["replica"] == name


def test_a_replica_that_starts_in_an_outage_is_ready_only_with_something_to_serve(
    start_server, minio, tmp_path
):
    flags = "--store", minio.url
    start_server(*flags, env=minio.env).upload("m", times(10))
    minio.stop()
    empty = start_server(*flags, env=minio.env, wait=False)
    folder = write_tree(tmp_path / "models", {"own.onnx": times(3)})
    with_folder = start_server(*flags, "--models", folder, env=minio.env)

    assert ask(with_folder, "own") == (1, 3)
    assert ask(with_folder, "m") == ask(empty, "m") == 503  # not 404: it may well exist
    assert readiness(empty) == 503
    assert empty.http.get("/v2/health/live").status_code == 200
    minio.start()
    wait_for(lambda: readiness(empty) == 200)
    assert ask(with_folder, "m") == ask(empty, "m") == (1, 10)


@pytest.mark.slow
def test_a_store_that_hangs_holds_up_no_loaded_model(start_server, minio):
    server = start_server("--store", minio.url, env=minio.env)
    server.upload("m", times(10))
    minio.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(48) as pool, traffic(server, "m", callers=1) as answers:
        lookups = [pool.submit(ask, server, f"unseen-{number}") for number in range(47)]
        upload = pool.submit(server.http.put, "/models/m", content=times(20).SerializeToString())
        assert {ask(server, "m") for _ in range(50)} == {(1, 10)}
        assert readiness(server) == 200
        assert not any(lookup.done() for lookup in lookups)
        assert {lookup.result() for lookup in lookups} == {upload.result().status_code} == {503}
    assert answers == {(1, 10)}
    minio.process.send_signal(signal.SIGCONT)
    assert server.upload("m", times(20))["version"] == 2


@pytest.mark.slow
def test_a_poll_is_one_request_at_1000_models(start_server, minio, tmp_path, monkeypatch):
    writer = start_server("--store", minio.url, env=minio.env)
    writer.upload("m0", times(0))
    writer.stop()
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    store = Store(minio.url, tmp_path / "cache")
    info = store.read("m0").versions[1].info
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda k: add(store, f"m{k}", times(k).SerializeToString(), info=info), range(1, 1000)))

    with Relay(minio.port) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.server_address[1]}"}
        replica = start_server("--store", minio.url, "--max-loaded", 4, env=minio.env | endpoint)
        wait_for(lambda: len(replica.http.get("/models").json()["models"]) == 1000)
        assert ask(replica, "m500") == (1, 500)

        # Whatever the start left to do, five polls in a row soon ask for nothing but the token.
        def only_polls():
            return all(line.startswith("GET /models/changed ") for line in relay.requests[-5:])

        wait_for(only_polls)
        relay.requests.clear()
        add(store, "m500", times(7).SerializeToString(), info=info)
        wait_for(lambda: ask(replica, "m500") == (2, 7))
        assert len([line for line in relay.requests if "/logs/" in line]) <= 2
        relay.shutdown()
