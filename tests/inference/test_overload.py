"""More arrives than a model can serve: the scheduler on a simulated clock, and then a real server."""

import heapq
import itertools
import random
from collections import Counter

import numpy as np
import pytest

from opserve.errors import OpserveError
from opserve.inference.cost import Cost
from opserve.inference.request import Request
from opserve.inference.scheduler import Scheduler
from opserve.ipc.merging import Verdict
from opserve.settings import ModelSettings
from support.holding import answer, ask, held, metric, obedient, wait_for_queue
from support.oip import refusal
from support.servers import wait_for

INSTANCES, ROW = 2, np.zeros((1, 16), "f")


class Flood:
    """A run takes `fixed + per_row * rows` seconds, give or take a tenth, or until its callers have gone."""

    def __init__(self, fixed, per_row, merges=True, rows=1):
        verdict = Verdict(merges, "", batched_inputs=frozenset({"x"}))
        # As in a trial on made-up input, the first measurement is far too low.
        cost = Cost((fixed + per_row) / 4, ROW.nbytes)
        self.scheduler = Scheduler(verdict, ModelSettings(), cost, "x", sheds=True, instances=INSTANCES)
        self.fixed, self.per_row, self.random = fixed, per_row, random.Random(0)
        self.events, self.order, self.now = [], itertools.count(), 0.0
        self.outcomes, self.stopped_runs, self.rows = [], 0, rows

    def at(self, moment, action, *arguments):
        heapq.heappush(self.events, (moment, next(self.order), action, arguments))

    def play(self, rate, seconds, deadline=60, hang_up_after=None):
        """Random arrivals. Gives how many of those after the first fifth had each outcome, a second."""
        start = moment = self.now
        while (moment := moment + self.random.expovariate(rate)) < start + seconds:
            self.at(moment, self.arrive, deadline, hang_up_after)
        while self.events:
            self.now, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)
            self.advance()
        counted = Counter(
            what for when, what in self.outcomes if start + seconds / 5 < when < start + seconds
        )
        return {what: count / (seconds * 0.8) for what, count in counted.items()}

    def arrive(self, deadline, hang_up_after, x=None):
        request = Request()
        request.inputs, request.outputs = {"x": ROW.repeat(self.rows, 0) if x is None else x}, ("y",)
        request.began = request.arrived = self.now
        request.deadline = self.now + deadline
        try:
            self.scheduler.submit(request)
        except OpserveError:
            self.outcomes.append((self.now, "refused at once"))
            return
        self.at(request.deadline, lambda: request.done or self.scheduler.expire(self.now))
        if hang_up_after:
            self.at(self.now + hang_up_after, self.hang_up, request)

    def hang_up(self, request):
        if not request.done:
            self.scheduler.cancel(request)
            self.scheduler.hang_ups.hung_up(request, self.now)

    def end(self, batch):
        if batch in self.scheduler.running:
            self.scheduler.finish(batch, {"y": batch.inputs()["x"]}, self.now - batch.run.started)

    def advance(self):
        scheduler = self.scheduler
        for batch in [batch for batch in scheduler.running if scheduler.stop_at(batch) <= self.now]:
            self.stopped_runs += 1
            scheduler.cost.record_stopped(self.now - batch.run.started, batch.size)
            scheduler.interrupt(batch)
        while len(scheduler.running) < INSTANCES and (batch := scheduler.take(self.now)):
            seconds = (self.fixed + self.per_row * batch.run.rows) * self.random.uniform(0.9, 1.1)
            self.at(self.now + seconds, self.end, batch)
        settled, scheduler.settled = scheduler.settled, []
        self.outcomes += [(self.now, getattr(request.result, "code", "answered")) for request in settled]


MODELS = {  # the cost, and the rate with batches that suit a wait of one second
    "in proportion": ((0, 0.06), INSTANCES / 0.06),
    "slow": ((0, 0.3), INSTANCES / 0.3),
    "partly fixed": ((0.01, 0.02), INSTANCES * 8 / 0.17),
    "mostly fixed": ((0.1, 0.01), INSTANCES * 15 / 0.25),
    "split": ((0, 0.01, True, 30), INSTANCES / 0.3),
    "not merged": ((0.06, 0, False), INSTANCES / 0.06),
}


@pytest.mark.parametrize("callers", [{"deadline": 1}, {"hang_up_after": 1}], ids=["deadline", "hang up"])
@pytest.mark.parametrize("load", [2, 10])
@pytest.mark.parametrize("model", MODELS)
def test_a_flood_is_served_at_nearly_the_full_rate(model, load, callers):
    cost, capacity = MODELS[model]
    assert Flood(*cost).play(load * capacity, 20, **callers)["answered"] >= 0.9 * capacity


def test_callers_who_state_nothing_and_wait_are_served_at_the_full_rate_past_the_default_deadline():
    assert Flood(0, 0.3).play(2 * INSTANCES / 0.3, 300)["answered"] >= 0.95 * INSTANCES / 0.3


@pytest.mark.parametrize("model", MODELS)
def test_most_of_what_cannot_be_served_is_refused_at_once_and_no_run_is_wasted(model):
    cost, capacity = MODELS[model]
    flood = Flood(*cost)
    rates = flood.play(10 * capacity, 20, deadline=1)
    assert rates["refused at once"] > 8 * capacity
    assert flood.stopped_runs <= (5 if model == "split" else 2)  # a split takes six runs


@pytest.mark.parametrize("model", MODELS)
def test_nothing_is_refused_at_a_light_load_even_after_a_flood(model):
    cost, capacity = MODELS[model]
    flood = Flood(*cost)
    flood.play(10 * capacity, 5, deadline=1)
    assert set(flood.play(0.3 * capacity, 20, deadline=2)) == {"answered"}


def test_a_patient_caller_among_impatient_ones_is_answered():
    flood = Flood(0, 0.06)
    flood.at(5, flood.arrive, 60, None)
    waited = []
    flood.at(5, lambda: waited.append(max(flood.scheduler.queue, key=lambda request: request.began)))
    flood.play(300, 20, hang_up_after=1)
    assert waited[0].run.ended < 8


@pytest.mark.parametrize("bulk", [[(1000, 16)] * 2, [(1, 17)] * 800], ids=["one large", "another shape"])
def test_work_that_a_request_would_overtake_does_not_get_it_refused(bulk):
    flood = Flood(0, 0.01)
    for shape in bulk:
        flood.at(0, flood.arrive, 60, None, np.zeros(shape, "f"))
    assert set(flood.play(5, 3, deadline=1)) == {"answered"}


@pytest.mark.parametrize("slow_runs", [1, 3])
def test_a_size_whose_runs_were_held_up_is_not_refused_for_ever(slow_runs):
    cost = Cost()
    for _ in range(slow_runs):
        cost.record(1, 400)
    for _ in range(1 if slow_runs == 1 else 4100):
        cost.record(0.01, 100)
    assert cost.least_seconds(400) == pytest.approx(0.04)


def test_a_request_that_cannot_be_served_in_time_gets_503_but_one_that_is_alone_gets_its_try(faulty):
    faulty.upload("sleepy", obedient("Sleeps"), instances=1, batching="off")
    assert [answer(ask(faulty, "sleepy", value)) for value in range(3)] == [0, 2, 4]
    waiting = [ask(faulty, "sleepy", value) for value in range(12)]
    wait_for(lambda: metric(faulty, "opserve_queue_depth", model="sleepy") >= 6)
    reply = faulty.post("sleepy", {"x": [[1]]}, timeout_ms=500)
    assert ("too much work" in refusal(reply, 503), reply.headers["retry-after"]) == (True, "1")
    assert [answer(connection) for connection in waiting] == list(range(0, 24, 2))
    assert "50 ms" in refusal(faulty.post("sleepy", {"x": [[1]]}, timeout_ms=50), 504)


def test_one_run_that_was_held_up_refuses_nobody(faulty):
    faulty.upload("hiccup", obedient(), instances=1, batching="off")
    assert [answer(ask(faulty, "hiccup", value)) for value in range(4)] == [0, 2, 4, 6]
    for _ in range(2):
        with held(faulty, "hiccup"):
            waiting = [ask(faulty, "hiccup", 1, "timeout_ms=20000") for _ in range(200)]
            wait_for_queue(faulty, "hiccup", 200)
        assert [answer(connection) for connection in waiting] == [2] * 200


def test_the_queue_timeout_limits_the_wait_and_not_the_run(faulty):
    faulty.upload("brief", obedient(), instances=1, queue_timeout_ms=30, max_delay_ms=1000)
    with held(faulty, "brief"):  # which checks that the held run is answered, long after the limit
        reply = faulty.post("brief", {"x": [[1]]})
    assert (reply.status_code, "queue_timeout_ms" in reply.text) == (504, True)
