"""The figures are right, by an op's own clock and by the runtime's session profiler."""

import json
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from support.holding import metric
from support.models import parse
from support.timings import profile, read_timings, sampled

# A busy machine may take the core away between an op's own clock and the profiler's.
SLACK_US = 15_000

LOOP = """(float[1] x, int64 turns) => (float[1] y) {{
    [loop] y = Loop(turns, , x) <body = b (int64 i, bool go, float[1] s) => (bool on, float[1] t) {{
        [keep] on = Identity(go)
        [step] t = {}(s)
    }}>
}}"""


def test_an_op_of_known_duration(op_server):
    graph = """(float[1] x) => (float[1] long, float[1] short) {
        [long] long = user.Nap<ms = 60.0>(x) [short] short = user.Nap<ms = 20.0>(x)
    }"""
    op_server.upload("naps", parse(graph))
    outputs = [op_server.infer("naps", {"x": [0]}) for _ in range(5)]
    report = sampled(op_server, "naps", 5)

    assert report["runs"] == 5
    assert [node["name"] for node in report["nodes"]] == ["long", "short"]
    for node in report["nodes"]:
        slept = [output[node["name"]][0] for output in outputs]
        assert node["count"] == 5
        for figure, measure in (("mean_us", statistics.mean), ("p50_us", statistics.median), ("p99_us", max)):
            assert -2 <= node[figure] - measure(slept) < SLACK_US
        assert node["share"] == pytest.approx(node["run_us"] / report["run_us"], abs=1e-4)
    [naps] = report["ops"]
    assert (naps["op"], naps["nodes"], naps["count"], naps["share"]) == ("Nap", 2, 10, 1)


def test_a_loop_body_is_counted_once(op_server):
    op_server.upload("napping-loop", parse(LOOP.format("user.Nap<ms = 20.0>")))
    nodes, outputs = profile(op_server, "napping-loop", {"x": [0], "turns": 5})
    assert (nodes["step"]["count"], nodes["step"]["parent"]) == (5, "loop")
    assert -10 <= nodes["step"]["run_us"] - outputs["y"][0] < 2 * SLACK_US
    assert (nodes["loop"]["count"], nodes["loop"]["parent"]) == (1, None)
    assert nodes["loop"]["run_us"] < nodes["step"]["run_us"] / 2
    assert sum(node["share"] for node in nodes.values()) == pytest.approx(1)


def test_only_the_branch_that_ran_is_shown(server):
    graph = """(float[N] x, bool c) => (float[N] y) {
        [choice] y = If(c) <then_branch = a () => (float[N] p) { [yes] p = Sin(x) },
                            else_branch = b () => (float[N] q) { [no] q = Sin(x) }>
    }"""
    server.upload("branches", parse(graph))
    assert list(profile(server, "branches", {"x": [1], "c": False})[0]) == ["choice", "no"]
    assert list(profile(server, "branches", {"x": [1], "c": True})[0]) == ["choice", "yes"]


def test_a_loop_too_long_to_profile_is_answered_in_bounded_memory(server):
    server.upload("long-loop", parse(LOOP.format("Neg")))
    assert server.infer("long-loop", {"x": [3], "turns": 50_001}) == {"y": [-3]}
    memory = metric(server, "opserve_worker_memory_bytes", model="long-loop")
    for _ in range(3):
        reply = server.post("long-loop", {"x": [3], "turns": 50_001}, timings="true").json()
        assert reply["outputs"] == {"y": [-3]}
        assert reply["timings"]["nodes"] == []
        assert reply["timings"]["unavailable"]
    assert metric(server, "opserve_worker_memory_bytes", model="long-loop") - memory < 50 << 20
    assert profile(server, "long-loop", {"x": [3], "turns": 100})[0]["step"]["count"] == 100


def test_a_short_loop_over_large_tensors_is_profiled(server):
    graph = """(float[1] x, int64[1] size) => (float[1] y) <int64 turns = {5}> {
        wide = Expand(x, size)
        z = Loop(turns, , wide) <body = b (int64 i, bool go, float[K] s) => (bool on, float[K] t) {
            on = Identity(go) [step] t = Neg(s)
        }>
        y = ReduceMax(z)
    }"""
    server.upload("wide-loop", parse(graph))
    assert profile(server, "wide-loop", {"x": [1], "size": [10_000_000]})[0]["step"]["count"] == 5
    server.http.delete("/models/wide-loop")


def session_profile(model, feeds, folder, runs):
    """The runtime's own events, by node name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "oracle")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for _ in range(runs):
        session.run(None, feeds)
    events = defaultdict(list)
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["cat"] == "Node":
            events[event["name"].removesuffix("_kernel_time")].append(event)
    return events


def test_against_the_runtimes_session_profiler(server, tmp_path):
    graph = """(float[1,1] x) => (float[1,1] y) <int64[2] size = {256, 512}> {
        [fill] a = Expand(x, size) [big] b = MatMul(a, w) [small] c = MatMul(b, v) [total] y = ReduceSum(c)
    }"""
    model = parse(graph, w=np.ones((512, 512), np.float32), v=np.ones((512, 64), np.float32))
    server.upload("compared", model, threads=1)
    runs = [profile(server, "compared", {"x": [[1]]})[0] for _ in range(15)]
    expected = session_profile(model, {"x": np.float32([[1]])}, tmp_path, 15)

    assert list(runs[0]) == list(expected)
    for name, node in runs[0].items():
        details = expected[name][0]["args"]
        assert (node["op"], node["provider"]) == (details["op_name"], details["provider"])
        assert node["output_shapes"] == [shape["float"] for shape in details["output_type_shape"]]
        assert node["output_bytes"] == int(details["output_size"])
    assert runs[0]["big"]["input_shapes"][0] == [256, 512]
    for name in ("big", "small"):
        # The fastest of several runs is the one that had its core to itself.
        ratio = min(run[name]["mean_us"] for run in runs) / min(event["dur"] for event in expected[name])
        assert 0.4 < ratio < 2.5


@pytest.mark.usefixtures("opencl_driver")
def test_compiled_python_and_opencl_ops_appear_like_any_other(op_server):
    kernel = {
        "language": "opencl",
        "source": "__kernel void twice(__global const float* x, __global float* y)"
        "{ y[get_global_id(0)] = 2 * x[get_global_id(0)]; }",
        "entry": "twice",
        "args": [{"input": 0}, {"output": 0}],
        "outputs": [{"like": 0}],
    }
    spec = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": ["N", 2]}],
        "kernels": {"Twice": kernel},
        "nodes": [
            {"name": "compiled", "op": "AddVectors", "inputs": ["x", "x"], "outputs": ["a"]},
            {"name": "python", "op": "Nap", "inputs": ["a"], "outputs": ["b"]},
            {"name": "opencl", "op": "Twice", "inputs": ["b"], "outputs": ["y"]},
        ],
        "outputs": ["y"],
    }
    op_server.upload("back-ends", spec)
    nodes, _ = profile(op_server, "back-ends", {"x": [[1, 2]]})
    assert [
        (node["op"], node["sources"], node["output_shapes"], node["output_bytes"]) for node in nodes.values()
    ] == [(node["op"], [node["name"]], [[1, 2]], 8) for node in spec["nodes"]]


def test_a_trace_nests_each_node_in_its_run(server):
    server.upload("traced", parse(LOOP.format("Neg")))
    for _ in range(2):
        server.infer("traced", {"x": [1], "turns": 3})
    sampled(server, "traced", 2)
    events = [e for e in read_timings(server, "traced", format="trace")["traceEvents"] if e["ph"] == "X"]

    assert len({event["tid"] for event in events}) == 2
    run, loop, *body = (event for event in events if event["tid"] == events[0]["tid"])
    assert [run["name"], loop["name"], *sorted(e["name"] for e in body)] == [
        "run",
        "loop",
        *["keep"] * 3,
        *["step"] * 3,
    ]
    for outer, inner in [(run, loop), *((loop, event) for event in body)]:
        assert outer["ts"] <= inner["ts"] <= inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"] + 1
