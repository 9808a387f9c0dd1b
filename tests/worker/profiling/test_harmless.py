"""Profiling fails no request, and holds up none that did not ask for it."""

import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from opserve.inference.batches import Batch
from opserve.inference.cost import Cost
from opserve.inference.profiling_time import MOST_SECONDS, ProfilingTime
from opserve.inference.request import Request
from opserve.inference.scheduler import Scheduler
from opserve.ipc.merging import Verdict
from opserve.ipc.messages import RunBatch
from opserve.settings import ModelSettings
from opserve.worker.profiling import profiled_runs
from opserve.worker.profiling.profile_reader import ProfileReader
from opserve.worker.profiling.profiler import Profiler
from opserve.worker.profiling.sampler import RunSampler
from support.holding import metric
from support.models import parse
from support.servers import wait_for
from support.timings import profile, read_timings, sampled

SINE = "(float[N] x) => (float[N] y) { [sine] y = Sin(x) }"
LOOP = """(float[1] x, int64 turns) => (float[1] y) {
    y = Loop(turns, , x) <body = b (int64 i, bool go, float[1] s) => (bool on, float[1] t) {
        on = Identity(go) [step] t = Neg(s)
    }>
}"""


def negations(nodes):
    model = parse("(float[N] t0) => (float[N] y) { y = Abs(t0) }")
    chain = [helper.make_node("Neg", [f"t{at}"], [f"t{at + 1}"], f"n{at}") for at in range(nodes - 1)]
    model.graph.CopyFrom(
        helper.make_graph(
            [*chain, helper.make_node("Abs", [f"t{nodes - 1}"], ["y"], "last")],
            "chain",
            model.graph.input,
            model.graph.output,
        )
    )
    return model


def test_ten_thousand_nodes_meet_their_deadline_and_have_timings(server):
    server.upload("long", negations(10_000), timeout_ms=200)
    for _ in range(12):
        assert server.infer("long", {"t0": [-2]}) == {"y": [2]}
    asked = server.post("long", {"t0": [-2]}, timings="true").json()
    assert (asked["outputs"], asked["timings"]["nodes"]) == ({"y": [2]}, [])
    assert "timeout_ms" in asked["timings"]["unavailable"]
    assert metric(server, "opserve_worker_restarts_total", model="long") == 0

    report = sampled(server, "long")
    assert (len(report["nodes"]), report["all_runs"]) == (10_000, 13)
    # The profiler makes such nodes several times slower, which the runs without it put right.
    assert report["run_us"] <= report["stages"]["run"]["mean_us"]
    server.http.delete("/models/long")


def test_a_large_graph_is_profiled_for_a_caller_with_time(server):
    server.upload("patient", negations(1500))
    assert len(profile(server, "patient", {"t0": [1]})[0]) == 1500


def test_repeats_give_way_to_parallel_runs_without_a_crash(server):
    """The first profiled node would crash any run that is using the thread pool."""
    model = negations(1500)
    square = parse("""(float[N] t0) => (float[1,1] z) <int64[2] size = {384, 384}> {
        a = Expand(t0, size) b = MatMul(a, a) z = ReduceMax(b)
    }""").graph
    for field in ("node", "initializer", "output"):
        getattr(model.graph, field).extend(getattr(square, field))
    server.upload("mixed", model, instances=2, threads=2)

    for _ in range(5):
        with ThreadPoolExecutor(3) as pool:
            replies = pool.map(server.infer, ["mixed"] * 3, [{"t0": [1]}] * 3)
            assert list(replies) == [{"y": [1], "z": [[384]]}] * 3
        time.sleep(0.06)  # a repeat has just begun when the next requests come
    sampled(server, "mixed")
    assert metric(server, "opserve_worker_restarts_total", model="mixed") == 0


def test_a_loop_that_turns_out_long_meets_its_deadline(server):
    server.upload("looping", parse(LOOP), timeout_ms=300)
    for turns in (2, 2, 6000, 2, 6000):
        assert server.infer("looping", {"x": [3], "turns": turns}) == {"y": [3]}


def test_sampling_goes_on_after_its_folder_is_removed(start_server, tmp_path):
    (tmp_path / "scratch").mkdir()
    server = start_server(env={"TMPDIR": str(tmp_path / "scratch")})
    server.upload("swept", parse(SINE))
    [folder] = tmp_path.glob("scratch/**/profiler")
    shutil.rmtree(folder)
    folder.write_text("in the way")
    reply = server.post("swept", {"x": [0]}, timings="true").json()
    assert (reply["outputs"], reply["timings"]["nodes"]) == ({"y": [0]}, [])
    folder.unlink()
    assert list(profile(server, "swept", {"x": [0]})[0]) == ["sine"]


@pytest.mark.parametrize("short_of", ["disk", "memory"])
def test_a_worker_with_no_room_for_a_profile_answers(server, short_of):
    others = set(server.workers())
    server.upload(short_of, negations(400))
    [worker] = set(server.workers()) - others
    if short_of == "disk":
        worker.rlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    else:
        worker.rlimit(resource.RLIMIT_DATA, (worker.memory_info().data + (512 << 10),) * 2)
    for asks in ("false", "true") * 2:
        assert server.infer(short_of, {"t0": [-2]}, timings=asks) == {"y": [2]}
    assert read_timings(server, short_of)["runs"] == 0
    assert worker.is_running()


@pytest.fixture
def sampler(tmp_path):
    """On a real session, whose profiles are gathered in `sent`."""
    profiler, options = Profiler(parse(SINE), tmp_path / "model.onnx", tmp_path), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    runtime = onnxruntime.InferenceSession(profiler.session_source(options), options)
    profiler.session_ready()
    session = SimpleNamespace(run=lambda inputs, names, given: {"y": runtime.run(names, inputs, given)[0]})
    sent = []
    made = RunSampler(profiler, session, SimpleNamespace(send=sent.append), 0)
    made.sent = sent
    return made


def run(sampler, inputs, *, seconds, asks=False):
    order = RunBatch(1, ("y",), asks, [], None, 1, 4, seconds)
    outputs, _, sample = sampler.run(order, inputs, lambda _: onnxruntime.RunOptions(), 0)
    return outputs["y"].tolist(), sample and sampler.read(sample)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), MemoryError(), KeyError("args")])
@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (profiled_runs.PoolLog, "clear"),
        (profiled_runs.ProfileFiles, "request"),
        (profiled_runs.ProfileFiles, "take"),
        (ProfileReader, "read"),
    ],
)
def test_a_fault_in_the_profiler_loses_only_the_profile(sampler, monkeypatch, owner, step, error):
    def fail(*_):
        raise error

    assert run(sampler, {"x": np.float32([0])}, seconds=1)[1].nodes.names == ("sine",)
    monkeypatch.setattr(owner, step, fail)
    for asks in (False, True):
        assert run(sampler, {"x": np.float32([0])}, seconds=1, asks=asks) == ([0], None)
    sampler.tidy()


def test_a_run_with_no_time_to_spare_is_repeated_on_a_copy_of_its_input(sampler):
    assert run(sampler, {"x": np.float32([0, 0, 0])}, seconds=0) == ([0, 0, 0], None)
    [repeat] = wait_for(lambda: sampler.sent)
    assert repeat.run.is_repeat
    assert b'"output_shapes":[[3]]' in repeat.nodes.descriptions[0]


def allowed(*, run_seconds=0.01, waited=0, batch=((60, False),), queued=(), earlier=()):
    """Each request is its timeout, and whether it asks for timings."""
    verdict = Verdict(False, "")
    scheduler = Scheduler(verdict, ModelSettings(), Cost(run_seconds, 4))
    limits = ProfilingTime(scheduler)

    def request(timeout, asks, began=100):
        made = Request()
        made.inputs, made.outputs, made.wants_profile = {"x": np.float32([0])}, ("y",), asks
        made.began, made.deadline, made.size, made.rows, made.length = began, began + timeout, 4, 1, 0
        limits.note(made)
        return made

    for timeout, began in earlier:
        request(timeout, False, began)
    members = [request(*each) for each in batch]
    for each in queued:
        scheduler.submit(request(*each))
    return limits.allowed(Batch(members, verdict, 100 + waited), 100 + waited)


def test_the_bounds_of_the_manual():
    asks, does_not = (60, True), (60, False)
    assert allowed() == MOST_SECONDS == 0.025
    assert allowed(run_seconds=2) == pytest.approx(0.2)
    assert allowed(batch=[(0.05, False)]) == pytest.approx(0.04 / 4)
    assert allowed(batch=[(0.05, False)], waited=0.045) < 0
    assert allowed(queued=[(0.06, False)]) == pytest.approx(0.04 / 4)

    assert allowed(batch=[asks], queued=[asks]) == pytest.approx(15, abs=0.01)
    assert allowed(batch=[asks, does_not]) == allowed(batch=[asks], queued=[does_not]) == MOST_SECONDS
    assert allowed(batch=[asks], earlier=[(0.21, 95)]) == pytest.approx(0.2 / 4)
    assert allowed(batch=[asks], earlier=[(0.21, 80)]) == pytest.approx(15, abs=0.01)
