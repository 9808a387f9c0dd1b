"""Versions, settings and deletion, through a server."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from opserve.store.store import Store
from support.models import parse
from support.servers import require_program, wait_for
from support.stores import add
from support.versions import ask, times, traffic


def put(server, name, model, **query):
    content = model if isinstance(model, bytes) else model.SerializeToString()
    return server.http.put(f"/models/{name}", content=content, params=query)


def change(server, name, **settings):
    return server.http.patch(f"/models/{name}/settings", json=settings)


def outcome(reply):
    return reply.status_code, reply.json()["version"], reply.json()["default_version"]


def test_no_request_fails_through_uploads_a_rollback_settings_and_a_deletion(server):
    server.upload("swapped", times(10))
    with traffic(server, "swapped") as answers:
        assert outcome(put(server, "swapped", times(20))) == (201, 2, 2)
        assert ask(server, "swapped") == (2, 20)
        assert put(server, "swapped", times(30).SerializeToString()[:-9]).status_code == 422
        assert ask(server, "swapped") == (2, 20)
        assert change(server, "swapped", default_version=1).status_code == 200
        assert ask(server, "swapped") == (1, 10)
        assert change(server, "swapped", threads=1, instances=2).status_code == 200
        assert outcome(put(server, "swapped", times(30))) == (201, 3, 3)
        wait_for(lambda: (3, 30) in answers)
        assert server.http.delete("/models/swapped/versions/3").is_success
        assert ask(server, "swapped") == (1, 10)
    assert answers <= {(1, 10), (2, 20), (3, 30)}


def test_activation(server):
    assert outcome(put(server, "staged", times(10), activate=False)) == (201, 1, 1)
    assert outcome(put(server, "staged", times(20), activate=False)) == (201, 2, 1)
    assert (ask(server, "staged"), ask(server, "staged/versions/2")) == ((1, 10), (2, 20))
    assert outcome(put(server, "staged", times(20), activate=False)) == (200, 2, 1)
    assert outcome(put(server, "staged", times(20))) == (200, 2, 2)
    assert ask(server, "staged") == (2, 20)
    assert server.describe("staged")["versions"] == [1, 2]
    assert server.http.get("/models/staged/versions/1/onnx").content == times(10).SerializeToString()


def test_refused_settings_change_nothing(server):
    server.upload("tuned", times(10), max_queue=7)
    before = server.describe("tuned")["settings"]
    assert before["max_queue"] == 7
    for refused in (
        {"default_version": 9},
        {"max_queue": 0},
        {"no_such_setting": 1},
        {"providers": ["NoSuchExecutionProvider"]},
        {"memory_mb": 1},
    ):
        assert change(server, "tuned", timeout_ms=1234, **refused).is_client_error, refused
        assert server.describe("tuned")["settings"] == before
        assert ask(server, "tuned") == (1, 10)
    assert change(server, "tuned", max_queue=None).json()["settings"]["max_queue"] == 1024
    assert change(server, "never-uploaded", max_queue=7).status_code == 404


def test_deleting_frees_the_space_and_the_settings_but_no_number(server):
    server.upload("deleted", times(10), max_queue=7)
    server.upload("deleted", times(20))
    assert server.http.delete("/models/deleted/versions/1").is_success
    assert (ask(server, "deleted/versions/1"), ask(server, "deleted")) == (404, (2, 20))
    assert server.http.delete("/models/deleted").is_success
    assert ask(server, "deleted") == server.http.delete("/models/deleted").status_code == 404
    assert list(server.store.glob("files/deleted/*")) == []
    assert server.upload("deleted", times(20))["version"] == 3
    assert server.describe("deleted")["settings"]["max_queue"] == 1024


def test_names_that_differ_in_case_collide(server):
    server.upload("Cased", times(10))
    assert put(server, "cased", times(20)).status_code == 409
    assert (ask(server, "Cased"), ask(server, "cased")) == ((1, 10), 404)


def test_racing_uploads_all_count_and_the_last_one_serves(server):
    with ThreadPoolExecutor(4) as pool:
        factors = dict(pool.map(lambda k: (server.upload("raced", times(k))["version"], k), [10, 20, 30, 40]))
    assert sorted(factors) == [1, 2, 3, 4]
    assert [ask(server, f"raced/versions/{number}") for number in factors] == list(factors.items())
    assert ask(server, "raced") == (4, factors[4])


def test_a_killed_server_loses_nothing_and_serves_nothing_corrupt(start_server):
    first = start_server()
    for name, factor in (("kept", 10), ("kept", 20), ("rotten", 10)):
        first.upload(name, times(factor))
    change(first, "kept", default_version=1, max_queue=7).raise_for_status()
    first.process.kill()
    (file,) = first.store.glob("files/rotten/*/model.onnx")
    file.write_bytes(times(11).SerializeToString())  # as valid and as long as before

    second = start_server()
    assert (ask(second, "kept"), ask(second, "kept/versions/2")) == ((1, 10), (2, 20))
    assert second.describe("kept")["settings"]["max_queue"] == 7
    for reply in (second.post("rotten", {"x": [[1, 1]]}), second.http.get("/models/rotten/onnx")):
        assert reply.is_server_error
        assert "hash" in reply.json()["error"]
        assert str(second.store) not in reply.text
    assert outcome(put(second, "rotten", times(10))) == (201, 2, 2)
    assert ask(second, "rotten") == (2, 10)


def test_versions_start_on_use_and_stop_when_idle_or_crowded_out(start_server):
    server = start_server("--max-loaded", 3, "--idle-unload-s", 0.2)
    server.upload("m0", times(10))
    server.upload("m0", times(20))
    assert ask(server, "m0/versions/1") == (1, 10)
    wait_for(lambda: len(server.workers()) == 1)
    for number in range(1, 6):
        server.upload(f"m{number}", times(number))
    with ThreadPoolExecutor(5) as pool:
        answers = list(pool.map(lambda number: ask(server, f"m{number}"), [1, 2, 3, 4, 5] * 2))
    assert answers == [(1, number) for number in range(1, 6)] * 2
    wait_for(lambda: len(server.workers()) <= 3)


@pytest.fixture
def private_mounts():
    """The start of a command that runs a shell script with mounts of its own, and then its arguments."""
    unshare = [require_program("unshare"), "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this user may not make a mount namespace")
    return lambda script: [*unshare, "sh", "-c", f'{script} && exec "$@"', "sh"]


def test_a_full_disk_refuses_uploads_and_allows_the_deletion_that_frees_it(start_server, private_mounts):
    server = start_server(prefix=private_mounts("mkdir store && mount -t tmpfs -o size=1m small store"))
    heavy = parse("(float[N, 1] x) => (float[N, 150000] y) { y = Mul(x, k) }", k=np.ones(150_000, np.float32))
    server.upload("small", times(10))
    server.upload("heavy", heavy)
    reply = put(server, "small", heavy)
    assert (reply.status_code, reply.json()["code"]) == (503, "disk_full")
    assert ask(server, "small") == (1, 10)

    with pytest.raises(OSError, match="No space"):
        Path(f"/proc/{server.process.pid}/cwd/store/filler").write_bytes(bytes(1 << 20))
    assert server.http.delete("/models/heavy").is_success
    assert outcome(put(server, "small", times(20))) == (201, 2, 2)


def test_a_read_only_store_serves_and_validates(start_server, private_mounts):
    start_server().upload("m", times(10))
    server = start_server(prefix=private_mounts("mount --bind -o ro store store"))
    assert ask(server, "m") == (1, 10)
    assert server.http.post("/validate", content=times(20).SerializeToString()).json()["valid"]
    for reply in (
        put(server, "m", times(20)),
        change(server, "m", max_queue=7),
        server.http.delete("/models/m"),
    ):
        assert (reply.status_code, reply.json()["code"]) == (403, "store_read_only")
    assert ask(server, "m") == (1, 10)


@pytest.mark.slow
def test_a_thousand_stored_models_serve_with_four_workers(start_server, tmp_path):
    first = start_server()
    first.upload("m0", times(0))
    first.stop()
    store = Store(str(first.store), tmp_path)
    info = store.read("m0").versions[1].info
    for number in range(1, 1000):
        add(store, f"m{number}", times(number).SerializeToString(), info=info)

    server = start_server("--max-loaded", 4)
    assert len(server.http.get("/v2/models").json()["models"]) == 1000
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda number: ask(server, f"m{number}"), range(1000)))
    assert answers == [(1, number) for number in range(1000)]
    wait_for(lambda: len(server.workers()) <= 4)
