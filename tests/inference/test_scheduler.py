"""The scheduler alone, with a fake clock and a model whose answer shows whose rows it was given."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from opserve.errors import BadRequest, DeadlineExceeded, Unavailable, WorkerDied
from opserve.inference.cost import Cost
from opserve.inference.request import Request
from opserve.inference.scheduler import MAX_QUEUE_BYTES, Scheduler
from opserve.ipc.merging import Padding, Verdict
from opserve.ipc.messages import Tokens
from opserve.settings import ModelSettings

MERGES = Verdict(True, "", batched_inputs=frozenset({"x"}), shared_outputs=frozenset({"k_again"}))
REJECTED, FATAL = -1, -2


def job(rows=1, width=1, k=1, first=0, outputs=("y",), arrived=0.0, deadline=math.inf):
    made = Request()
    made.inputs = {
        "x": np.arange(first, first + rows * width, dtype=float).reshape(rows, width),
        "k": np.array(k),
    }
    made.outputs, made.arrived, made.deadline = outputs, arrived, deadline
    return made


def model(inputs, names):
    outputs = {"y": inputs["x"] * inputs["k"], "sums": inputs["x"].sum(axis=1), "k_again": inputs["k"]}
    return {name: outputs[name] for name in names}


def scheduler_with(cost=None, **given):
    return Scheduler(MERGES, ModelSettings(**given), cost or Cost(), "x")


def drain(scheduler, now=0.0):
    """Runs all that is waiting, and gives the rows of each run."""
    sizes = []
    while batch := scheduler.take(now):
        sizes.append(batch.run.rows)
        scheduler.finish(batch, model(batch.inputs(), batch.outputs), 1e-6)
    return sizes


class AnyHistory(RuleBasedStateMachine):
    @initialize(
        limit=st.none() | st.integers(1, 6), delay=st.sampled_from([0, 5]), instances=st.integers(1, 3)
    )
    def start(self, limit, delay, instances):
        self.scheduler = scheduler_with(max_batch_rows=limit, max_delay_ms=delay, max_queue=8)
        self.limit, self.instances, self.now = limit, instances, 0.0
        self.jobs, self.cancelled, self.replies = [], [], []
        self.rows_are_capped = True

    @rule(
        rows=st.integers(0, 9),
        width=st.integers(1, 2),
        k=st.integers(1, 2),
        outputs=st.sampled_from([("y",), ("sums", "k_again"), ("k_again", "y")]),
        poison=st.sampled_from([None, None, None, REJECTED, FATAL]),
        seconds=st.sampled_from([0.01, 1e9]),
    )
    def submit(self, rows, width, k, outputs, poison, seconds):
        made = job(rows, width, k, 100 * len(self.jobs), outputs, self.now, self.now + seconds)
        if poison and rows:
            made.inputs["x"][-1] = poison
        if self.scheduler.waiting == 8:
            with pytest.raises(Unavailable):
                self.scheduler.submit(made)
        else:
            self.scheduler.submit(made)
            self.jobs.append(made)

    @rule()
    def take(self):
        while len(self.scheduler.running) < self.instances and (batch := self.scheduler.take(self.now)):
            assert len(batch.inputs()["x"]) == batch.run.rows
            assert not self.rows_are_capped or batch.run.rows <= (self.limit or math.inf)

    @precondition(lambda self: self.scheduler.running)
    @rule(instance=st.integers(0, 2), trouble=st.sampled_from([None] * 5 + ["stopped", "mismatch"]))
    def end_a_run(self, instance, trouble):
        batch = self.scheduler.running[instance % len(self.scheduler.running)]
        inputs = batch.inputs() if batch.verdict.enabled else batch.requests[0].inputs
        if trouble == "stopped":
            self.scheduler.interrupt(batch)
        elif trouble == "mismatch" and len(batch.requests) > 1:
            self.scheduler.distrust(batch)
            self.scheduler.change_verdict(Verdict(False, ""))
            self.rows_are_capped = False
        elif (inputs["x"] == FATAL).any():
            self.scheduler.crash(WorkerDied("died"))
        elif (inputs["x"] == REJECTED).any():
            self.scheduler.fail(batch, BadRequest("rejected"))
        else:
            self.scheduler.finish(batch, model(inputs, batch.outputs), 0.001)

    @precondition(lambda self: self.jobs)
    @rule(index=st.integers(0, 99))
    def cancel(self, index):
        if not (chosen := self.jobs[index % len(self.jobs)]).done:
            self.scheduler.cancel(chosen)
            self.cancelled.append(chosen)

    @rule()
    def wait(self):
        self.now += 0.006
        assert self.scheduler.expire(self.now) > self.now

    @invariant()
    def each_reply_is_its_own(self):
        settled, self.scheduler.settled = self.scheduler.settled, []
        self.replies += settled
        for done in settled:
            if isinstance(done.result, DeadlineExceeded):
                assert done.deadline <= self.now
            elif isinstance(done.result, Exception):
                assert (FATAL if isinstance(done.result, WorkerDied) else REJECTED) in done.inputs["x"]
            else:
                for name, expected in model(done.inputs, done.outputs).items():
                    np.testing.assert_array_equal(done.result[name], expected, strict=True)

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        self.now += 1
        for _ in range(2000):
            self.take()
            if not self.scheduler.running:
                break
            self.end_a_run(0, None)
        self.each_reply_is_its_own()
        assert sorted(map(id, self.replies + self.cancelled)) == sorted(map(id, self.jobs))
        assert (self.scheduler.waiting, self.scheduler.has_callers) == (0, False)


TestEveryRequestGetsExactlyOneReplyItsOwn = AnyHistory.TestCase
TestEveryRequestGetsExactlyOneReplyItsOwn.settings = settings(max_examples=200, stateful_step_count=50)


def test_a_lone_request_waits_only_if_a_delay_is_set():
    eager, patient = scheduler_with(), scheduler_with(max_delay_ms=5, max_batch_rows=3)
    for scheduler in (eager, patient):
        scheduler.submit(job(arrived=1.0))
    assert (drain(eager, 1.0), drain(patient, 1.004), patient.next_ready()) == ([1], [], 1.005)
    assert drain(patient, 1.005) == [1]
    patient.submit(job(rows=3, arrived=2.0))
    assert drain(patient, 2.0) == [3], "a full batch has nothing to wait for"


def test_a_busy_group_does_not_starve_another():
    scheduler = scheduler_with(max_batch_rows=2)
    for _ in range(20):
        scheduler.submit(job(rows=2))
    scheduler.submit(job(width=2))
    assert drain(scheduler)[:3] == [2, 1, 2]


def test_a_large_request_lets_small_ones_in_between_its_parts():
    scheduler = scheduler_with(max_batch_rows=8)
    for rows in (20, 1):
        scheduler.submit(job(rows))
    assert drain(scheduler) == [8, 1, 8, 4]


@pytest.mark.parametrize(
    ("fixed", "per_row", "least", "most"), [(0, 0.01, 4, 5), (0, 1e-5, 200, 200), (0.2, 0.002, 50, 200)]
)
def test_batch_size_follows_the_measured_cost(fixed, per_row, least, most):
    scheduler = scheduler_with(Cost(fixed + per_row, job().inputs["x"].nbytes + 8))
    for _ in range(30):
        while scheduler.waiting < 200:
            scheduler.submit(job())
        batch = scheduler.take(0)
        scheduler.finish(batch, model(batch.inputs(), batch.outputs), fixed + per_row * batch.run.rows)
    assert least <= batch.run.rows <= most


def test_the_queue_is_bounded_in_bytes():
    scheduler, large = scheduler_with(), job()
    large.inputs["x"] = np.broadcast_to(0.0, (1, MAX_QUEUE_BYTES // 8))
    scheduler.submit(large)
    with pytest.raises(Unavailable):
        scheduler.submit(job())
    scheduler.cancel(large)
    scheduler.submit(job())


def test_outputs_without_the_batchs_rows_are_never_cut():
    scheduler, jobs = scheduler_with(), [job(first=1), job(first=2)]
    for each in jobs:
        scheduler.submit(each)
    withdrawn = scheduler.finish(scheduler.take(0), {"y": np.zeros((3, 1))}, 0.001)
    assert (withdrawn.enabled, "'y'" in withdrawn.reason) == (False, True), "the next could match by chance"
    assert drain(scheduler) == [1, 1]
    assert [each.result["y"].item() for each in jobs] == [1, 2]


def test_a_padded_batch_is_not_lost_when_padding_is_withdrawn_before_it_runs_again():
    inputs = frozenset({"mask"})
    padding = Verdict(True, "", batched_inputs=inputs, padding=Padding("mask", inputs, frozenset()))
    scheduler, requests = Scheduler(padding, ModelSettings(), Cost(), "mask"), [job() for _ in range(4)]
    for length, request in enumerate(requests, 1):
        request.inputs = {"mask": np.ones((1, length))}
        scheduler.submit(request)
    batch = scheduler.take(0)
    assert batch.requests == requests
    scheduler.change_verdict(replace(padding, padding=None))
    scheduler.fail(batch, BadRequest("One of them was rejected."))
    while batch := scheduler.take(0):
        scheduler.finish(batch, {"y": batch.inputs()["mask"].sum(axis=1)}, 1e-6)
    assert [request.result["y"].tolist() for request in requests] == [[1], [2], [3], [4]]


def test_a_crowded_group_does_not_fall_behind_many_small_ones_nor_starve_them():
    scheduler = scheduler_with(max_batch_rows=1)
    for number, width in enumerate([1] * 12 + list(range(2, 14))):
        scheduler.submit(job(width=width, arrived=number))
    drain(scheduler)
    widths = [request.inputs["x"].shape[1] for request in scheduler.settled]
    assert widths[:18].count(1) == 12
    assert widths.index(2) <= 3


def texts(counts):
    """Each row holds its number of tokens."""
    made = job(len(counts))
    made.inputs["x"][:, 0], made.tokens = counts, Tokens(list(counts), [], 512)
    return made


def test_many_texts_neither_block_a_query_nor_pad_to_their_longest():
    counts = np.random.default_rng(0).integers(3, 300, 2000).tolist()
    scheduler, large, query = scheduler_with(max_batch_rows=32), texts(counts), texts([5])
    scheduler.submit(large)
    runs = []
    while batch := scheduler.take(0.0):
        runs.append(batch.inputs()["x"].copy())
        if len(runs) == 1:
            scheduler.submit(query)
        scheduler.finish(batch, model(batch.inputs(), batch.outputs), 1e-6)
        assert query.done or len(runs) < 3
    assert sum(len(run) * run.max() for run in runs) < 1.05 * sum(counts)
    assert large.result["y"].ravel().tolist() == counts
