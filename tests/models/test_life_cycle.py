"""A real server under uploads, deletions, settings, kills and hang-ups in any order leaves nothing over."""

import contextlib
import itertools
import json
import time

import psutil
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from support.holding import FAULTY_OPS, HOLD, obedient
from support.models import parse
from support.raw_http import Connection, request_bytes
from support.servers import wait_for
from support.stores import write_tree
from support.versions import ask, times, traffic

NAMES, PICK = st.sampled_from(["a", "b"]), st.integers(0, 99)
DELAYS = st.sampled_from([0, 0.005, 0.03])
FACTORS = itertools.count(2)
ROW = {"inputs": {"x": [[1, 1]]}}


def hang_up(server, request, delay):
    with Connection(server).send(request):
        time.sleep(delay)


def descriptors(server):
    """Those of the server, apart from its clients' connections, and those of the fork server."""
    process = psutil.Process(server.process.pid)
    return process.num_fds() - len(process.net_connections("tcp")), process.children()[0].num_fds()


class AnyHistory(RuleBasedStateMachine):
    """It keeps its own account of the versions, and of the default wherever it has just chosen one."""

    def __init__(self, server, temporary, at_first):
        super().__init__()
        self.server, self.temporary, self.at_first = server, temporary, at_first
        self.factors, self.defaults = {}, {}

    def choose(self, pick):
        versions = [(name, number) for name, known in self.factors.items() for number in known]
        return versions[pick % len(versions)]

    @rule(name=NAMES, activate=st.booleans())
    def upload(self, name, activate):
        factor = next(FACTORS)
        content = times(factor).SerializeToString()
        reply = self.server.http.put(f"/models/{name}", content=content, params={"activate": activate})
        number = reply.raise_for_status().json()["version"]
        self.factors.setdefault(name, {})[number] = factor
        if activate or name not in self.defaults:
            self.defaults[name] = number
            assert ask(self.server, name) == (number, factor)

    @precondition(lambda self: self.factors)
    @rule(pick=PICK, whole=st.sampled_from([False, False, True]))
    def delete(self, pick, whole):
        name, number = self.choose(pick)
        path = name if whole else f"{name}/versions/{number}"
        left = self.server.http.delete(f"/models/{path}").raise_for_status().json()
        del self.factors[name][number]
        if whole or not self.factors[name]:
            del self.factors[name], self.defaults[name]
        elif self.defaults[name] == number:
            self.defaults[name] = left["default_version"]
        assert left["versions"] == sorted(self.factors.get(name, ()))
        assert ask(self.server, path) == 404

    @precondition(lambda self: self.factors)
    @rule(pick=PICK, instances=st.sampled_from([None, 1, 2]))
    def change_settings(self, pick, instances):
        name, number = self.choose(pick)
        changes = {"default_version": number, "instances": instances}
        self.server.http.patch(f"/models/{name}/settings", json=changes).raise_for_status()
        self.defaults[name] = number

    @precondition(lambda self: self.factors)
    @rule(pick=PICK)
    def call(self, pick):
        name, number = self.choose(pick)
        self.expect(f"{name}/versions/{number}", number, self.factors[name][number])

    @precondition(lambda self: self.factors)
    @rule(pick=PICK)
    def unload_and_load(self, pick):
        name = self.choose(pick)[0]
        self.server.http.post(f"/v2/repository/models/{name}/unload").raise_for_status()
        assert ask(self.server, name) == 503
        self.server.http.post(f"/v2/repository/models/{name}/load").raise_for_status()

    @rule(pick=PICK)
    def kill_a_worker(self, pick):
        with contextlib.suppress(psutil.NoSuchProcess):
            if workers := self.server.workers():
                workers[pick % len(workers)].kill()

    @precondition(lambda self: self.factors)
    @rule(pick=PICK, delay=DELAYS)
    def hang_up_on_a_call(self, pick, delay):
        path = "/models/{}/versions/{}/infer".format(*self.choose(pick))
        hang_up(self.server, request_bytes(path, ROW), delay)

    @precondition(lambda self: self.factors)
    @rule(pick=PICK, delay=DELAYS, threads=st.sampled_from([1, 2]))
    def hang_up_on_a_change(self, pick, delay, threads):
        body = json.dumps({"threads": threads}).encode()
        hang_up(self.server, request_bytes(f"/models/{self.choose(pick)[0]}/settings", body, "PATCH"), delay)

    @rule(name=NAMES, delay=DELAYS)
    def hang_up_on_an_upload(self, name, delay):
        request = request_bytes(f"/models/{name}", times(1).SerializeToString(), "PUT")
        hang_up(self.server, request[:-5], delay)

    def expect(self, path, number, factor):
        """A load that was killed gives 503 for a second, but no answer is ever another version's."""
        assert wait_for(lambda: (given := ask(self.server, path)) != 503 and given) == (number, factor)

    def teardown(self):
        server = self.server
        for name, number in self.defaults.items():
            self.expect(name, number, self.factors[name][number])
        wait_for(lambda: len(server.workers()) == len(self.defaults))
        for name in self.defaults:
            server.http.delete(f"/models/{name}").raise_for_status()
        wait_for(lambda: server.workers() == [])
        wait_for(lambda: descriptors(server) == self.at_first)
        wait_for(lambda: not list(self.temporary.glob("opserve-*/*")))
        wait_for(lambda: not [*server.store.glob("staging/*"), *server.store.glob("files/*/*")])
        assert "Traceback" not in server.log


def test_at_rest_only_the_wanted_versions_run(start_server, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    server = start_server("--idle-unload-s", 0.2, "--max-loaded", 3, env={"TMPDIR": str(temporary)})
    time.sleep(0.5)  # the socket of the worker that the start tries is closed a little after it
    at_first = descriptors(server)
    run_state_machine_as_test(
        lambda: AnyHistory(server, temporary, at_first),
        settings=settings(
            max_examples=4,
            stateful_step_count=40,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )


def test_callers_that_hang_up_do_not_keep_a_replica_on_an_old_version(start_server):
    def slow_to_load(factor):
        body = f"<float k = {{{factor}}}> {{ h = user.Sleeps(x) y = Mul(h, k) }}"
        return parse(f"(float[1, 2] x) => (float[1, 2] y) {body}")

    writer, reader = (start_server("--ops", FAULTY_OPS, "--idle-unload-s", 0.2) for _ in range(2))
    writer.upload("m", slow_to_load(1))
    assert ask(reader, "m") == (1, 2)
    for number in range(2, 8):
        writer.upload("m", slow_to_load(number))
        hang_up(reader, request_bytes(f"/models/m/versions/{number}/infer", ROW), 0.05)
    wait_for(lambda: ask(reader, "m") == (7, 14), 20)
    wait_for(lambda: len(reader.workers()) == 1, 20)


def test_changes_end_though_requests_keep_versions_loading(start_server):
    server = start_server("--max-loaded", 1)
    server.http.timeout = 30
    for factor in range(1, 5):
        server.upload("m", times(factor))
    with contextlib.ExitStack() as callers:
        answers = [callers.enter_context(traffic(server, f"m/versions/{n}", 2)) for n in range(1, 5)]
        assert server.upload("m", times(5), max_queue=7)["default_version"] == 5
        server.http.delete("/models/m/versions/5").raise_for_status()
    assert answers == [{(number, number)} for number in range(1, 5)]


def test_a_load_that_hangs_holds_up_neither_its_deletion_nor_another_versions_refusal(start_server, tmp_path):
    server = start_server("--ops", FAULTY_OPS, "--load-timeout-s", 3600)
    (tmp_path / "go").touch()
    server.upload("m", obedient("Sleeps"))
    (damaged,) = server.store.glob("files/m/*/model.onnx")
    server.upload("m", obedient())
    server.upload("m", obedient("Dawdle"), example={"inputs": {"x": [[HOLD]]}})
    damaged.write_bytes(b"")
    (tmp_path / "go").unlink()
    with Connection(server).send(
        request_bytes("/models/m/versions/2/infer", {"inputs": {"x": [[1]]}})
    ) as held:
        wait_for((tmp_path / "holding").exists)
        assert server.post("m/versions/1", {"x": [[1]]}, timeout_ms=20_000).status_code == 503
        server.http.delete("/models/m/versions/2", timeout=20).raise_for_status()
        assert held.reply().status == 404
    wait_for(lambda: len(server.workers()) == 1)


def test_an_idle_version_keeps_its_copy_while_its_files_are_broken(start_server, tmp_path):
    models = write_tree(tmp_path / "models", {"m/1/model.onnx": times(10), "m/2/model.onnx": times(20)})
    server = start_server("--models", models, "--idle-unload-s", 0.5)
    with traffic(server, "m/versions/1", 1):
        write_tree(models, {"m/1/model.onnx": b"junk"})
        wait_for(lambda: server.describe("m")["error"])
    wait_for(lambda: len(server.workers()) == 1)
    assert ask(server, "m/versions/1") == (1, 10)
