"""Cores follow the load: the budget alone, the runtime's helper threads, and a real server."""

import math
import sys
import threading

import numpy as np
import onnxruntime
import psutil
import pytest

from opserve.inference.cores import Cores
from opserve.worker.helpers import Helpers
from support.holding import FAULTY_OPS, answer, ask, held, obedient
from support.models import parse
from support.servers import wait_for


class Model:
    def __init__(self, cores, seconds):
        self.cores, self.seconds = cores, seconds
        self.wanted, self.claims, self.most_helpers = 0, [], math.inf

    def want(self, runs, now=0.0):
        self.wanted += runs
        self.advance(now)
        return self

    def advance(self, now):
        while (
            self.wanted and self.cores.turn_at(self, self.seconds, now, is_running=bool(self.claims)) <= now
        ):
            self.wanted -= 1
            self.claims.append(self.cores.claim(self, 1, self.seconds, now))

    def end_a_run(self, now=0.0):
        self.cores.release(self.claims.pop(0), now)
        self.advance(now)

    def limit_helpers(self, each):
        self.most_helpers = each


@pytest.mark.parametrize(
    ("wanted", "runs", "helpers"), [(1, 1, 7), (2, 2, 3), (3, 3, 1), (8, 8, 0), (64, 8, 0)]
)
def test_a_lone_caller_gets_all_cores_and_a_crowd_one_run_a_core(wanted, runs, helpers):
    cores = Cores(8)
    assert (len(Model(cores, 0.01).want(wanted).claims), cores.helpers(0, 0)) == (runs, helpers)


def test_a_lone_caller_has_all_cores_again_after_a_crowd():
    cores = Cores(4)
    model = Model(cores, 0.01).want(4)
    for _ in range(4):
        model.end_a_run(0.01)
    model.want(1, 1.0)
    assert cores.helpers(0, 1.0) == 3


def test_a_run_gives_up_helpers_when_another_model_starts():
    cores = Cores(4)
    first = Model(cores, 1).want(1)
    Model(cores, 1).want(1)
    assert first.most_helpers == 1


def test_busy_models_take_turns_and_never_exceed_the_cores():
    cores = Cores(2)
    models = [Model(cores, 0.01).want(1000) for _ in range(5)]
    for turn in range(500):
        running = [model for model in models if model.claims]
        assert sum(len(model.claims) for model in running) == 2
        min(running, key=lambda model: model.claims[0].started).end_a_run(0.005 * (turn + 1))
    assert max(model.wanted for model in models) - min(model.wanted for model in models) <= 3


def test_a_quick_model_does_not_wait_for_slow_or_stuck_ones():
    cores = Cores(2)
    Model(cores, 0.1).want(2)
    quick, alike = Model(cores, 0.001).want(2), Model(cores, 0.1).want(1)
    assert (len(quick.claims), len(alike.claims)) == (1, 0)
    quick.wanted = 0
    quick.end_a_run()
    assert len(alike.want(0, now=1.0).claims) == 1


def test_a_helper_that_is_not_allowed_takes_no_part_in_runs():
    """Notices if the runtime changes what `Helpers` leans on."""
    weights = np.random.default_rng(0).standard_normal((1024, 1024)).astype("f")
    model = parse("(float[N, 1024] x) => (float[N, 1024] y) { y = MatMul(x, w) }", w=weights)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    before = {thread.id for thread in psutil.Process().threads()}
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (helper,) = {thread.id for thread in psutil.Process().threads()} - before
    helpers = Helpers(session, 1)

    def is_parked():
        return any(frame.f_code.co_name == "wait" for frame in frames_of_foreign_threads())

    def helper_seconds_in_runs():
        def spent():
            return next(t.user_time for t in psutil.Process().threads() if t.id == helper)

        start = spent()
        for _ in range(20):
            np.testing.assert_allclose(session.run(None, {"x": weights[:512]})[0], expected, atol=1e-3)
        return spent() - start

    expected = weights[:512] @ weights
    helpers.allow(0)
    try:
        wait_for(is_parked)
        assert helper_seconds_in_runs() == 0
    finally:
        helpers.allow(1)
    wait_for(helper_seconds_in_runs)


def frames_of_foreign_threads():
    known = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
    return [frame for ident, frame in sys._current_frames().items() if ident not in known]


def test_the_plan_is_elastic_unless_settings_fix_it(start_server):
    server, wide = start_server("--threads", 4), parse("(float[N, L] x) => (float[N, L] y) { y = Relu(x) }")
    plans = {
        (): (4, 4),
        (("instances", 2),): (2, 2),
        (("threads", 1),): (4, 1),
        (("instances", 1), ("threads", 2)): (1, 2),
    }
    for number, (settings, (instances, threads)) in enumerate(plans.items()):
        server.upload(f"m{number}", wide, **dict(settings))
        assert server.describe(f"m{number}")["worker"] == {"instances": instances, "threads": threads}
        assert server.infer(f"m{number}", {"x": [[-1, 2]]}) == {"y": [[0, 2]]}


def test_with_no_setting_a_run_that_is_held_up_blocks_neither_its_model_nor_another(start_server):
    server = start_server("--ops", FAULTY_OPS, "--threads", 2)
    server.upload("held", obedient())
    server.upload("other", obedient("Sleeps"))
    with held(server, "held"):
        assert answer(ask(server, "held", 4)) == 8
        assert answer(ask(server, "other", 5)) == 10
