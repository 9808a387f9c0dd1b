"""Requests that are queued at the same moment get the answers that they would get alone."""

import numpy as np
import pytest

from support.holding import answer, ask, held, obedient, wait_for_queue
from support.merging import GATHER, run_together
from support.models import parse
from support.oip import tensor
from support.raw_http import together


def rows(*values):
    return [{"x": np.float32(value)} for value in values]


def test_each_gets_its_own_rows_outputs_and_id(server):
    server.upload(
        "own", parse("(float[N, 1] x) => (float[N, 1] a, float[N, 1] b) { a = Neg(x) b = Abs(x) }"), **GATHER
    )
    asked = [([1], "a"), ([-2, -3, -4], "b"), ([5, 6], "ab")]
    bodies = [
        {"id": names, "inputs": [tensor("x", [len(x), 1], x)], "outputs": [{"name": name} for name in names]}
        for x, names in asked
    ]
    replies = [reply.json() for reply in together(server, "/v2/models/own/infer?timings=true", bodies)]
    assert [(r["id"], {o["name"]: o["data"] for o in r["outputs"]}) for r in replies] == [
        ("a", {"a": [-1]}),
        ("b", {"b": [2, 3, 4]}),
        ("ab", {"a": [-5, -6], "b": [5, 6]}),
    ]
    assert [reply["timings"]["batch_rows"] for reply in replies] == [6, 6, 6]


@pytest.mark.parametrize(
    ("graph", "requests", "culprit"),
    [
        (
            "(float[N, 2] x) => (float[N, 2] y) "
            "{ q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }",
            rows([[0.1, 0.2]], [[1000, 0]]),
            "DynamicQuantizeLinear",
        ),
        (
            "(float[N, 2] x) => (float[N, 2] y) { y = Softmax <axis = 0> (x) }",
            rows([[1, 2]], [[3, 0]]),
            "Softmax",
        ),
        (
            "(float[N, 3] x) => (int64[N, 2] y) { n = NonZero(x) y = Transpose(n) }",
            rows([[1, 1, 0]], [[0, 0, 0]]),
            "NonZero",
        ),
        (
            "(float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }",
            rows([[1, 2, 3, 4]], [[5, 6, 7, 8]]),
            "first axis",
        ),
        (
            "(float[N, 2, 2] x) => (float[1, 4] y) <int64[2] s = {1, 4}> { y = Reshape(x, s) }",
            rows([[[1, 2], [3, 4]]], [[[5, 6], [7, 8]]]),
            "Reshape",
        ),
        (
            "(float[T, N, 2] x) => (float[T, N, 2] y) <int64 a = {0}> { y = CumSum(x, a) }",
            rows([[[1, 2]]], [[[3, 4]]]),
            "CumSum",
        ),
    ],
)
def test_a_model_that_mixes_rows_is_served_singly_and_says_why(server, graph, requests, culprit):
    assert run_together(server, "mixer", parse(graph), requests) == [1, 1]
    batching = server.describe("mixer")["batching"]
    assert (batching["enabled"], culprit in batching["reason"]) == (False, True), batching


def test_only_the_culprit_of_a_failing_batch_fails(server):
    model = parse("(int64[N] x) => (float[N] y) { y = Gather(table, x) }", table=np.float32([5, 6, 7, 8]))
    outcomes = run_together(server, "gather", model, [{"x": np.int64([index])} for index in (1, 2, 9, 3)])
    assert outcomes == [2, 2, 400, 1]


def test_requests_are_grouped_by_shape_and_never_padded_unasked(server):
    model = parse("(float[N, L] x) => (float[N, 1] y) <int64[1] a = {1}> { y = ReduceMean(x, a) }")
    assert run_together(server, "mean", model, rows([[2, 4]], [[3, 3, 3, 3]], [[1, 1]])) == [2, 1, 2]


def test_requests_are_grouped_by_the_values_of_unbatched_inputs(server):
    model = parse("(float[N] x, float k) => (float[N] y) { y = Mul(x, k) }")
    requests = [{"x": np.float32([1]), "k": np.array(k, np.float32)} for k in (2, 3, 2)]
    assert run_together(server, "scaled", model, requests) == [2, 1, 2]


def test_no_run_exceeds_the_limit_and_a_large_request_is_rejoined(server):
    requests = rows(*(np.arange(size) + 100 * index for index, size in enumerate((6, 6, 6, 6, 20))))
    run_together(
        server, "capped", parse("(float[N] x) => (float[N] y) { y = Neg(x) }"), requests, max_batch_rows=8
    )
    (stats,) = server.http.get("/v2/models/capped/stats").json()["model_stats"]
    assert {b["batch_size"]: b["compute_infer"]["count"] for b in stats["batch_stats"]} == {4: 1, 6: 4, 8: 2}


@pytest.mark.parametrize(("pooling", "mask", "merged"), [("ReduceSum", "m", 2), ("ReduceMean", None, 1)])
def test_padding_needs_a_mask_and_a_probe_that_it_changes_nothing(server, pooling, mask, merged):
    graph = f"""(float[N, L] x, float[N, L] m) => (float[N, 1] y, float[N, L] h) <int64[1] a = {{1}}> {{
        h = Mul(x, m) y = {pooling}(h, a) }}"""
    requests = [{"x": np.float32([x]), "m": np.ones((1, len(x)), "f")} for x in ([2, 4], [3, 3, 3])]
    assert run_together(server, pooling, parse(graph), requests) == [1, 1]
    assert run_together(server, pooling, parse(graph), requests, padding_mask="m") == [merged] * 2
    assert server.describe(pooling)["batching"]["padding_mask"] == mask
    assert run_together(server, pooling, parse(graph), requests, padding_mask=False) == [1, 1]


@pytest.mark.parametrize("pooling", ["ReduceMax", "ReduceMin"])
def test_padding_is_refused_where_zeros_would_win_over_values_of_one_sign(server, pooling):
    graph = f"""(float[N, L] x, float[N, L] attention_mask) => (float[N, 1] y) <int64[1] a = {{1}}> {{
        h = Mul(x, attention_mask) y = {pooling}(h, a) }}"""
    batching = server.upload(pooling, parse(graph))["batching"]
    assert (batching["enabled"], batching["padding_mask"]) == (True, None)


def test_the_setting_forces_batching_off_or_on(server):
    assert run_together(
        server, "off", parse("(float[N] x) => (float[N] y) { y = Neg(x) }"), rows([1], [2]), batching="off"
    ) == [1, 1]
    server.upload(
        "on", parse("(float[N] x) => (float[N] y) { y = Softmax <axis = 0> (x) }"), batching="on", **GATHER
    )
    replies = together(server, "/models/on/infer", [{"inputs": {"x": [1]}}] * 2)
    assert [reply.json()["outputs"]["y"] for reply in replies] == [[0.5], [0.5]]


def test_a_free_worker_takes_all_that_waits_with_no_setting(faulty):
    faulty.upload("natural", obedient(), instances=1)
    with held(faulty, "natural"):
        waiting = [ask(faulty, "natural", value) for value in range(5)]
        wait_for_queue(faulty, "natural", 5)
    assert [answer(connection) for connection in waiting] == [0, 2, 4, 6, 8]
    assert faulty.http.get("/models/natural/timings").json()["batch_rows"]["max"] == 5


def test_instances_run_at_once(faulty):
    faulty.upload("instances", obedient(), instances=2)
    with held(faulty, "instances"):
        assert answer(ask(faulty, "instances", 4)) == 8
