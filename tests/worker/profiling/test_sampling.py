"""Sampling is always on, takes a small share of the runs, and leaves nothing behind."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from opserve.inference.statistics import IDLE_WINDOWS
from opserve.inference.timings import TRACE_RUNS, WINDOW_RUNS, WINDOW_SPANS, NodeTimings
from opserve.inference.timings_report import summarise, trace
from opserve.ipc.run_profile import ProfiledNodes, RunProfile, SampledRun
from opserve.worker.profiling.profiler import Profiler
from opserve.worker.profiling.sampling import BUDGET, FIRST_RUNS, SamplingBudget
from opserve_ops import _bridge
from support.models import parse
from support.servers import wait_for
from support.timings import read_timings, sampled

SINE = "(float[N] x) => (float[N] y) { [sine] y = Sin(x) }"


def test_the_first_runs_show_at_once_and_again_after_a_reset(server):
    server.upload("fresh", parse(SINE))
    assert (read_timings(server, "fresh")["runs"], read_timings(server, "fresh")["nodes"]) == (0, [])
    for length in (1, 2):
        for _ in range(FIRST_RUNS):
            server.infer("fresh", {"x": [0] * length})
        [node] = sampled(server, "fresh", FIRST_RUNS)["nodes"]
        assert (node["count"], node["output_shapes"]) == (FIRST_RUNS, [[length]])
        assert server.http.delete("/models/fresh/timings").is_success
        assert read_timings(server, "fresh")["runs"] == 0


def test_later_runs_are_sampled_and_not_all_of_them(server):
    server.upload("busy", parse(SINE))
    for _ in range(300):
        server.infer("busy", {"x": [0]})
    assert FIRST_RUNS <= read_timings(server, "busy")["runs"] < 200

    def shows_the_latest_shape():
        server.infer("busy", {"x": [0, 0]})
        return read_timings(server, "busy")["nodes"][0]["output_shapes"] == [[2]]

    wait_for(shows_the_latest_shape)


@pytest.mark.parametrize(
    "requests", [600, pytest.param(20_000, marks=[pytest.mark.slow, pytest.mark.timeout(900)])]
)
def test_memory_and_disk_stay_flat(start_server, tmp_path, requests):
    (tmp_path / "scratch").mkdir()
    server = start_server(env={"TMPDIR": str(tmp_path / "scratch")})
    server.upload("steady", parse(SINE))
    processes = [*server.workers(), *server.workers()[0].parents()[:2]]

    def usage_after_traffic():
        for turn in range(requests // 2):
            assert server.post("steady", {"x": [0]}, timings="true").status_code == 200
            if turn % 50 == 0:
                read_timings(server, "steady")
        files = [file for file in tmp_path.rglob("*") if file.is_file()]
        return sum(process.memory_info().rss for process in processes), len(files)

    (memory, files), (memory_later, files_later) = usage_after_traffic(), usage_after_traffic()
    assert read_timings(server, "steady")["runs"] == WINDOW_RUNS
    assert files_later == files
    assert memory_later - memory < 4 << 20


def test_only_the_versions_that_stopped_last_keep_their_timings(server):
    for number in range(1, IDLE_WINDOWS + 3):
        server.upload("renewed", parse(SINE.replace("sine", f"sine{number}")))
        server.infer("renewed", {"x": [0]}, timings="true")
    wait_for(lambda: read_timings(server, "renewed/versions/1")["runs"] == 0)
    for kept in (number - 8, number - 1, number):  # other tests' models may stop meanwhile
        assert read_timings(server, f"renewed/versions/{kept}")["runs"] == 1
    server.http.delete("/models/renewed")


def test_the_first_profile_among_parallel_runs_does_not_crash_the_worker(server):
    graph = """(float[1,1] x) => (float[1,1] y) <int64[2] size = {512, 512}> {
        a = Expand(x, size) b = MatMul(a, a) c = MatMul(b, a) y = ReduceMax(c)
    }"""
    for attempt in range(4):
        server.upload(f"parallel-{attempt}", parse(graph), instances=3, threads=2)
        with ThreadPoolExecutor(6) as pool:
            replies = pool.map(server.infer, [f"parallel-{attempt}"] * 18, [{"x": [[1]]}] * 18)
            assert list(replies) == [{"y": [[512 * 512]]}] * 18
        assert len(sampled(server, f"parallel-{attempt}")["nodes"]) == 4
        server.http.delete(f"/models/parallel-{attempt}")


def test_switched_off_it_still_serves_and_says_why(start_server):
    server = start_server(env={"OPSERVE_SAMPLE_TIMINGS": "false"})
    server.upload("untimed", parse(SINE))
    reply = server.post("untimed", {"x": [0]}, timings="true").json()
    assert (reply["outputs"], reply["timings"]["nodes"]) == ({"y": [0]}, [])
    for report in (reply["timings"], read_timings(server, "untimed")):
        assert "OPSERVE_SAMPLE_TIMINGS" in report["unavailable"]


def test_a_runtime_that_cannot_profile_still_runs_and_says_why(monkeypatch, tmp_path):
    def refuse(*_):
        raise RuntimeError("no such function")

    monkeypatch.setattr(_bridge, "enable_profiling", refuse)
    profiler = Profiler(parse(SINE), tmp_path / "model.onnx", tmp_path)
    options = onnxruntime.SessionOptions()
    session = onnxruntime.InferenceSession(profiler.session_source(options), options)
    profiler.session_ready()

    assert "cannot profile" in profiler.unavailable
    assert session.run(None, {"x": np.float32([0])}) == [0]


@pytest.mark.parametrize("cost", [0.0005, 0.01, 0.2])
def test_samples_take_the_budgets_share_of_the_time(cost):
    budget, seconds, samples = SamplingBudget(), 1000, 0
    for now in np.arange(0, seconds, 0.005):
        if budget.due(now):
            budget.spend(now)
            budget.record_cost(cost)
            samples += 1
    assert (samples - FIRST_RUNS) * cost / seconds == pytest.approx(BUDGET, rel=0.1)


def test_models_in_use_divide_the_budget():
    budgets, seconds, cost, samples = [SamplingBudget() for _ in range(10)], 1000, 0.002, 0
    for budget in budgets:
        budget.sharers = len(budgets)
        for now in np.arange(0, seconds, 0.05):
            if budget.due(now):
                budget.spend(now)
                budget.record_cost(cost)
                samples += 1
    assert (samples - len(budgets) * FIRST_RUNS) * cost / seconds == pytest.approx(BUDGET, rel=0.1)


def test_profiles_that_callers_ask_for_do_not_stop_the_sampling():
    budget = SamplingBudget()
    for _ in range(10_000):
        budget.spend(0)
        budget.record_cost(0.001)
    assert budget.due(0.001 / BUDGET)


def run_of(microseconds, nodes=1):
    names = tuple(f"n{at}" for at in range(nodes))
    described = tuple(json.dumps({"name": name, "op": "Op", "group": ""}).encode() for name in names)
    totals = np.array([(1, microseconds)] * nodes)
    spans = np.array([(at, 0, microseconds, microseconds) for at in range(nodes)])
    return RunProfile(
        SampledRun(0.0, time.monotonic(), microseconds * nodes / 1e6, 1, 4, False),
        ProfiledNodes(microseconds * nodes, names, described, ("Op",) * nodes, totals, spans),
    )


def test_the_window_holds_the_latest_runs_and_the_counter_all_of_them():
    timings, durations = NodeTimings(), np.random.default_rng(0).integers(1, 1000, 3 * WINDOW_RUNS).tolist()
    for microseconds in durations:
        timings.add(run_of(microseconds))
    [node], latest = summarise(timings.window())["nodes"], durations[-WINDOW_RUNS:]
    assert node["mean_us"] == pytest.approx(np.mean(latest), abs=0.01)
    assert [node["p50_us"], node["p99_us"]] == np.percentile(latest, [50, 99], method="inverted_cdf").tolist()
    assert len({event["tid"] for event in trace(timings.traced())["traceEvents"]}) == TRACE_RUNS
    timings.reset()
    assert timings.seconds_by_op() == {"Op": sum(durations) / 1e6}


def test_the_window_of_a_large_graph_holds_fewer_runs():
    timings, run = NodeTimings(), run_of(1, nodes=WINDOW_SPANS // 20)
    for _ in range(25):
        timings.add(run)
    assert summarise(timings.window())["runs"] == 20
