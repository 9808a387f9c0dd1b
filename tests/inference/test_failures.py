"""Crashes, deadlines, callers that leave and full queues cost only those at fault."""

import os
import signal

import numpy as np
import pytest

from support.holding import (
    ABORT,
    FAULTY_OPS,
    HANG,
    RAISE,
    answer,
    ask,
    held,
    metric,
    obedient,
    wait_for_queue,
)
from support.models import parse
from support.oip import post, refusal, tensor
from support.raw_http import Connection, request_bytes
from support.servers import wait_for

SPIN = parse(
    """(int64 turns) => (float y) <bool go = {1}, float zero = {0}, float one = {1}> {
        y = Loop(turns, go, zero) <body = turn (int64 i, bool c, float s) => (bool d, float t) {
            d = Identity(c) t = Add(s, one) }> }"""
)
ENDLESS = {"turns": 10**15}


def restarts(server, name):
    return metric(server, "opserve_worker_restarts_total", model=name)


@pytest.mark.parametrize(("order", "status"), [(ABORT, 500), (RAISE, 400)])
def test_batch_mates_of_a_fatal_request_are_answered(faulty, order, status):
    name = f"mates-{status}"
    faulty.upload(name, obedient(), instances=1)
    with held(faulty, name):
        waiting = [ask(faulty, name, value) for value in (1, order, 3, 4)]
        wait_for_queue(faulty, name, 4)
    assert [answer(connection) for connection in waiting] == [2, status, 6, 8]


def test_a_crash_in_one_instance_does_not_fail_a_run_in_another(faulty):
    faulty.upload("two", obedient(), instances=2)
    with held(faulty, "two"):
        fatal = ask(faulty, "two", ABORT)
        wait_for(lambda: restarts(faulty, "two"))
    assert answer(fatal) == 500


def test_the_runtimes_own_crashes(server):
    server.upload("divide", parse("(int32[N] a, int32[N] b) => (int32[N] c) { c = Div(a, b) }"))
    weights = {"w": np.ones((1, 4, 1), "f"), "r": np.ones((1, 4, 1), "f")}
    server.upload(
        "lstm", parse("(float[T, N, 1] x) => (y) { y = LSTM <hidden_size = 1> (x, w, r) }", **weights)
    )
    assert "SIGFPE" in refusal(server.post("divide", {"a": [-(2**31)], "b": [-1]}), 500)
    assert "SIGABRT" in refusal(post(server, "lstm", tensor("x", [2, 0, 1], [])), 500)
    assert server.infer("divide", {"a": [6], "b": [3]}) == {"c": [2]}
    assert server.post("lstm", {"x": [[[1]]]}).status_code == 200


def test_a_worker_killed_from_outside_fails_nobody(start_server):
    server = start_server("--ops", FAULTY_OPS)
    server.upload("victim", obedient())
    for choose in (server.workers, lambda: server.processes()[:1]):  # the worker, then the fork server
        with held(server, "victim"):
            before = restarts(server, "victim")
            for process in choose():
                os.kill(process.pid, signal.SIGKILL)
            wait_for(lambda before=before: restarts(server, "victim") > before)


def test_a_real_time_signal_ends_only_its_worker(start_server):
    server = start_server("--ops", FAULTY_OPS)
    server.upload("victim", obedient())
    (worker,) = server.workers()
    server.upload("bystander", obedient())
    others = set(server.processes()) - {worker}
    worker.send_signal(signal.SIGRTMIN + 3)
    wait_for(lambda: f"signal {signal.SIGRTMIN + 3}" in server.log, 20)
    assert answer(ask(server, "victim", 1)) == answer(ask(server, "bystander", 1)) == 2
    assert others < set(server.processes())


@pytest.mark.parametrize("instances", [1, 2])
@pytest.mark.parametrize("own_timeout_ms", [1000, 6000], ids=["stuck one leaves", "equal deadlines"])
def test_a_request_stuck_in_one_node_does_not_hold_up_its_batch_mate(faulty, instances, own_timeout_ms):
    name = f"mate-{instances}-{own_timeout_ms}"
    faulty.upload(name, obedient(), instances=instances, max_batch_rows=2, max_delay_ms=60_000)
    stuck = ask(faulty, name, HANG, f"timeout_ms={own_timeout_ms}")
    wait_for_queue(faulty, name, 1)
    assert answer(ask(faulty, name, 3, "timeout_ms=6000")) == 6
    assert answer(stuck) == 504
    faulty.http.delete(f"/models/{name}").raise_for_status()


def test_a_deadline_stops_the_run_without_a_restart(server):
    server.upload("spin", SPIN, instances=1)
    reply = server.post("spin", ENDLESS, timeout_ms=100)
    assert "100 ms" in refusal(reply, 504)
    assert (
        post(server, "spin", tensor("turns", [], [10**15], "INT64"), parameters={"timeout": 1000}).status_code
        == 504
    )
    assert server.infer("spin", {"turns": 3}) == {"y": 3}
    assert restarts(server, "spin") == 0


@pytest.mark.parametrize("way", ["--direct-inference", "--no-direct-inference"])
def test_work_whose_callers_hang_up_is_dropped_or_stopped(start_server, way):
    server = start_server(way)
    server.upload("spin", SPIN, instances=1)
    leaving = [
        Connection(server).send(request_bytes("/models/spin/infer", {"inputs": ENDLESS})) for _ in range(3)
    ]
    wait_for_queue(server, "spin", 2)
    for connection in leaving:
        connection.close()
    assert server.infer("spin", {"turns": 3}, timeout_ms=20_000) == {"y": 3}
    assert metric(server, "opserve_requests_total", outcome="cancelled") == 3


def test_a_caller_is_not_held_up_by_a_batch_mate_that_left_early(faulty):
    chain = " ".join(f"h{i + 1} = user.Dawdle(h{i})" for i in range(200))
    model = parse(f"(float[N, 1] x) => (float[N, 1] y) {{ h0 = Identity(x) {chain} y = Neg(h200) }}")
    faulty.upload("left", model, max_batch_rows=2, max_delay_ms=60_000)
    staying = ask(faulty, "left", 1, "timeout_ms=10000")
    wait_for_queue(faulty, "left", 1)
    ask(faulty, "left", HANG).close()
    assert answer(staying) == -1


def test_a_probe_on_real_requests_that_ends_the_worker_fails_nobody_and_is_not_repeated(faulty):
    assert "first requests" in faulty.upload("fragile", obedient("DiesWhenMerged"))["batching"]["reason"]
    assert [answer(ask(faulty, "fragile", value)) for value in range(8)] == list(range(0, 16, 2))
    assert (
        "SIGABRT"
        in wait_for(lambda: restarts(faulty, "fragile") and faulty.describe("fragile"))["batching"]["reason"]
    )


def test_the_limit_on_outputs_holds_for_a_request_that_is_split(start_server):
    server = start_server(prefix=["prlimit", f"--fsize={32 << 20}"])  # which lowers that limit to 16 MiB
    model = parse("(int64[N] x) => (float[N, 1024] y) { y = Gather(t, x) }", t=np.ones((2, 1024), "f"))
    server.upload("wide", model, max_batch_rows=1000)

    def ask_for(rows):
        return post(
            server, "wide", tensor("x", [rows], [0] * rows, "INT64"), parameters={"binary_data_output": True}
        )

    assert "16 MiB" in refusal(ask_for(5000), 413)
    assert ask_for(4000).status_code == 200


def test_a_stuck_worker_is_killed_at_the_models_deadline_and_not_a_callers(faulty):
    faulty.upload("stuck", obedient(), instances=1)
    with held(faulty, "stuck"):
        assert answer(ask(faulty, "stuck", 1, "timeout_ms=50")) == 504
    assert answer(ask(faulty, "stuck", HANG, "timeout_ms=50")) == 504
    patient = ask(faulty, "stuck", 2)
    wait_for_queue(faulty, "stuck", 1)
    assert restarts(faulty, "stuck") == 0
    faulty.http.patch("/models/stuck/settings", json={"timeout_ms": 500})
    assert answer(ask(faulty, "stuck", 1)) in (2, 504)
    assert (answer(patient), restarts(faulty, "stuck")) == (4, 1)


def test_a_full_queue_refuses_at_once_and_starves_no_other_model(faulty):
    faulty.upload("flooded", obedient(), instances=1, max_queue=3)
    faulty.upload("calm", obedient())
    with held(faulty, "flooded"):
        waiting = [ask(faulty, "flooded", value) for value in range(3)]
        wait_for_queue(faulty, "flooded", 3)
        reply = faulty.post("flooded", {"x": [[1]]})
        assert ("queue is full" in refusal(reply, 503), reply.headers["retry-after"]) == (True, "1")
        assert answer(ask(faulty, "calm", 4)) == 8
    assert [answer(connection) for connection in waiting] == [0, 2, 4]


def test_a_model_cannot_take_more_than_its_memory(server):
    server.upload(
        "hungry",
        parse("(int64[1] n) => (float y) { z = ConstantOfShape(n) y = ReduceMax <keepdims = 0> (z) }"),
        memory_mb=200,
    )
    assert "memory_mb" in refusal(server.post("hungry", {"n": [10**8]}), 500)
    assert server.post("hungry", {"n": [10**8]}).json()["code"] == "out_of_memory"
    assert server.infer("hungry", {"n": [10**6]}) == {"y": 0}
