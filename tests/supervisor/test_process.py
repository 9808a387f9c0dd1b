"""The server as a process: starting, stopping, its children and what they may see."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from opserve.settings import ServerSettings
from opserve.system.busy_polling import may_busy_poll
from opserve.system.machine import usable_cores, usable_memory
from opserve.worker.threads import share_cores
from support.holding import FAULTY_OPS, answer, ask, held, obedient, wait_for_queue
from support.models import parse
from support.raw_http import Connection, request_bytes
from support.servers import run_cli, wait_for
from support.stores import write_tree
from support.versions import times


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_one_broken_model_is_reported_and_the_others_serve(start_server, tmp_path):
    good = times(2).SerializeToString()
    write_tree(tmp_path / "models", {"flat.onnx": good, "deep/3/model.onnx": good, "broken.onnx": b"<html>"})
    server = start_server("--models", "models")
    listed = {model["name"]: model for model in server.http.get("/models").json()["models"]}
    assert {name: (model["state"], model["version"]) for name, model in listed.items()} == {
        "broken": ("failed", 1),
        "deep": ("ready", 3),
        "flat": ("ready", 1),
    }
    assert "HTML" in listed["broken"]["error"]
    assert server.infer("deep", {"x": [[1, 2]]}) == {"y": [[2, 4]]}
    assert server.post("broken", {"x": [[1, 2]]}).status_code == 503
    assert server.http.get("/v2/models/broken/ready").status_code == 503
    assert server.http.head("/v2/health/ready").status_code == 200


@pytest.mark.parametrize("way", ["--direct-inference", "--no-direct-inference"])
def test_sigterm_finishes_accepted_requests(start_server, way):
    server = start_server("--ops", FAULTY_OPS, way)
    server.upload("slow", obedient(), instances=1)
    children = server.processes()
    with held(server, "slow"):
        queued = ask(server, "slow", 4)
        wait_for_queue(server, "slow", 1)
        server.process.terminate()
        wait_for(lambda: "Finishing" in server.log)
    assert answer(queued) == 8
    assert server.process.wait(30) == 0
    assert all(map(has_ended, children))


def test_workers_and_their_files_end_with_a_killed_server(start_server, tmp_path):
    (tmp_path / "tmp").mkdir()
    server = start_server("--ops", FAULTY_OPS, env={"TMPDIR": str(tmp_path / "tmp")})
    server.upload("stuck", obedient())
    with ask(server, "stuck", 4e6):
        wait_for((tmp_path / "holding").exists)
        children = server.processes()
        os.kill(server.process.pid, signal.SIGKILL)
        wait_for(lambda: all(map(has_ended, children)))
    assert list((tmp_path / "tmp").glob("opserve-*")) == []


def test_only_workers_load_the_runtime_and_they_get_no_secrets(start_server):
    secrets = dict.fromkeys(("OPSERVE_API_TOKEN", "OPSERVE_ADMIN_TOKEN", "AWS_SECRET_ACCESS_KEY"), "hush")
    server = start_server(env={**secrets, "ORT_DISABLE_TELEMETRY": "0", "HARMLESS": "kept"})
    server.http.headers["authorization"] = "Bearer hush"
    server.upload("m", times(2))
    assert all(
        server.http.get(path).status_code == 200 for path in ("/ops", "/models/m/spec", "/openapi.json")
    )
    assert "onnx" not in Path(f"/proc/{server.process.pid}/maps").read_text()
    wait_for(lambda: len(server.workers()) == 1)
    fork_server, worker = server.processes()
    for child in (fork_server, worker):
        assert "onnxruntime" in Path(f"/proc/{child.pid}/maps").read_text()
        assert "hush" not in child.environ().values()
        assert (child.environ()["ORT_DISABLE_TELEMETRY"], child.environ()["HARMLESS"]) == ("1", "kept")


def test_the_client_imports_no_server():
    code = "import sys; from opserve import Client, Graph; print({'fastapi', 'uvicorn'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_flags_variables_and_the_port_that_kubernetes_injects(start_server, monkeypatch):
    monkeypatch.setenv("OPSERVE_PORT", "tcp://10.0.0.1:80")
    monkeypatch.setenv("OPSERVE_MODELS", "a,b")
    assert (ServerSettings().port, ServerSettings().models) == (8000, [Path("a"), Path("b")])
    server = start_server("--replica", "flag", env={"OPSERVE_REPLICA": "variable", "OPSERVE_MODELS": ""})
    server.upload("m", times(2))
    assert server.http.get("/models/m/timings").json()["replica"] == "flag"


def test_a_start_that_cannot_work_says_why_in_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, words in (
            (["--port", taken.getsockname()[1]], "already in use"),
            (["--models", tmp_path / "absent"], "not a folder"),
            (["--max-loaded", 0], "--max-loaded"),
            (["--ops", tmp_path / "absent.py", "--port", 0], "absent.py"),
        ):
            result = run_cli("serve", *flags, cwd=tmp_path)
            assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
            assert words in result.stderr


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "max 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        (
            "2:cpu,cpuacct:/host/path",
            {"cpu/cpu.cfs_quota_us": "350000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_follow_the_cgroup_quota_on_a_large_host(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr("opserve.system.machine.allowed_cpus", lambda: 64)
    write_tree(
        tmp_path,
        {name: text.encode() for name, text in {**files, "cgroup": groups, "memory.max": "4096"}.items()},
    )
    assert usable_cores(tmp_path, tmp_path) == cores
    assert (usable_memory(tmp_path, tmp_path) == 4096) == groups.startswith("0")


def test_threads_follow_cpu_affinity(start_server):
    server = start_server(prefix=["taskset", "-c", str(min(os.sched_getaffinity(0)))])
    server.upload("wide", parse("(float[N, L] x) => (float[N, L] y) { y = Relu(x) }"))
    assert server.describe("wide")["worker"] == {"instances": 1, "threads": 1}


@pytest.mark.parametrize("cores", [1, 2, 8, 64])
@pytest.mark.parametrize("seconds", [1e-5, 1e-3, 1.0])
def test_instances_and_threads_stay_within_the_budget(cores, seconds):
    for instances, threads in ((None, None), (None, 3), (1, 1024), (cores, None)):
        chosen, pool = share_cores(cores, instances, threads, seconds)
        assert 1 <= chosen + pool - 1 <= cores


def test_workers_do_not_poll_on_rationed_cores():
    cores = len(os.sched_getaffinity(0))
    assert may_busy_poll(cores) == (cores > 1)
    assert not may_busy_poll(cores - 0.5)


def test_a_worker_sleeps_after_a_burst(start_server):
    server = start_server()
    server.upload("negate", parse("(float[N] x) => (float[N] y) { y = Neg(x) }"))
    with Connection(server) as connection:
        connection.send(request_bytes("/models/negate/infer", {"inputs": {"x": [1]}}) * 200)
        assert {connection.reply().status for _ in range(200)} == {200}
    (worker,) = server.workers()
    wait_for(lambda: worker.cpu_percent(0.2) == 0, 10)


def test_loading_and_deleting_leaves_nothing_behind(start_server):
    server = start_server()
    model = parse("(int64[N] x) => (float[N] y) { y = Gather(table, x) }", table=np.zeros(1 << 20, "f"))
    process = psutil.Process(server.process.pid)

    def cycle():
        server.upload("big", model)
        server.infer("big", {"x": [1]})
        server.http.delete("/models/big")
        wait_for(lambda: not server.workers())

    cycle()
    before = process.num_fds()
    for _ in range(8):
        cycle()
    wait_for(lambda: process.num_fds() <= before, 10)
    assert sum(file.stat().st_size for file in server.store.rglob("*") if file.is_file()) < 1 << 20


def test_variables_in_any_case_yield_to_flags_and_count_as_unset_when_empty(monkeypatch):
    for name, value in {"opserve_max_loaded": "7", "OPSERVE_THREADS": "3", "OPSERVE_HOST": ""}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OPSERVE_URL", "the client's, and no setting")
    settings = ServerSettings(threads=5)
    assert (settings.max_loaded, settings.threads, settings.host) == (7, 5, "127.0.0.1")
