"""The summary is that of all runs, by an op's own clock, and can be read by size and by layer."""

import statistics

import pytest

from opserve.worker.profiling.groups import Groups
from support.models import minilm_file, parse
from support.timings import profile, read_timings, sampled

DOZE = "(float[1,T] x) => (float[1,T] y) { [doze] y = user.Doze(x) }"


def doze(server, name, values):
    """The microseconds that the op took."""
    return server.infer(name, {"x": [values]})["y"][0][0]


@pytest.mark.parametrize(
    ("name", "requests"),
    [
        ("long-first", [[1] * 80] * 8 + [[1] * 3] * 100),
        ("short-first", [[1] * 2] * 8 + [[1] * 20] * 30),
        ("same-size", [[80]] * 8 + [[3]] * 100),
        ("rare", ([[1] * 2] * 19 + [[1] * 100]) * 3),
    ],
)
def test_the_mean_is_that_of_all_runs(op_server, name, requests):
    op_server.upload(name, parse(DOZE))
    slept = [doze(op_server, name, values) for values in requests]
    report = sampled(op_server, name, 8)
    assert report["runs"] < report["all_runs"]
    assert report["all_runs"] == pytest.approx(len(requests), abs=1)  # a sample may be on its way
    [node] = report["nodes"]
    for figure in (report["run_us"], node["run_us"], node["mean_us"]):
        assert figure == pytest.approx(statistics.mean(slept), rel=0.25)
    assert 0.3 < node["p50_us"] / statistics.median(slept) < 3


def test_times_by_input_size(op_server):
    op_server.upload("sized", parse(DOZE))
    slept = {40: [], 10: []}
    for length in [40] * 3 + [10] * 5:
        slept[length].append(doze(op_server, "sized", [1] * length))
    report = sampled(op_server, "sized", 8)

    assert [(size["shapes"], size["rows"], size["bytes"], size["runs"]) for size in report["sizes"]] == [
        ({"x": [1, 10]}, 1, 40, 5),
        ({"x": [1, 40]}, 1, 160, 3),
    ]
    assert sum(size["share"] for size in report["sizes"]) == pytest.approx(1)
    for size, length in zip(report["sizes"], (10, 40), strict=True):
        alone = read_timings(op_server, "sized", size=size["id"])
        assert (alone["runs"], alone["sizes"]) == (size["runs"], [size])
        for figure in (size["run_us"], alone["nodes"][0]["mean_us"]):
            assert figure == pytest.approx(statistics.mean(slept[length]), rel=0.25)
    assert read_timings(op_server, "sized", size="none")["nodes"] == []


def test_only_a_setting_that_changes_the_worker_starts_a_new_window(op_server):
    def change(**settings):
        assert op_server.http.patch("/models/tuned/settings", json=settings).is_success
        report = read_timings(op_server, "tuned")
        return report["runs"], report["all_runs"], report["stages"]["run"]["count"]

    op_server.upload("tuned", parse(DOZE))
    profile(op_server, "tuned", {"x": [[1]]})
    assert change(max_queue=5) == (1, 1, 1)
    assert change(threads=1) == (0, 0, 0)
    profile(op_server, "tuned", {"x": [[1]]})
    assert change(threads=1) == (1, 1, 1)


def test_a_transformer_reads_by_layer(server):
    server.upload("layers", minilm_file().read_bytes())
    profile(server, "layers", {name: [[1] * 8] for name in ("input_ids", "attention_mask", "token_type_ids")})
    report = read_timings(server, "layers")
    groups = {row["group"]: row for row in report["groups"]}
    assert groups.keys() - {""} == {"/embeddings", *(f"/encoder/layer.{n}" for n in range(6))}
    inside = [node for node in report["nodes"] if node["name"].startswith("/encoder/layer.3/")]
    assert groups["/encoder/layer.3"]["nodes"] == len(inside)
    assert groups["/encoder/layer.3"]["run_us"] == pytest.approx(sum(n["run_us"] for n in inside), abs=1)
    assert sum(row["share"] for row in groups.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    "expected",
    [
        {
            "/model/embed/Gather": "/model/embed",
            "/model/layers.9/mlp/fc1/Gemm": "/model/layers.9",
            "/model/layers.10/mlp/fc2/Gemm": "/model/layers.10",
            "/model/Cast": "/model",
            "/lm_head/inner/MatMul": "/lm_head",
            "/Shape": "",
        },
        {"call/net_1/dense/MatMul": "call/net_1/dense", "call/net_1/dense_1/a/Add": "call/net_1/dense_1"},
        {"net/v2/stem/a/Conv": "net/v2/stem", "net/v2/head/Gemm": "net/v2/head"},
        {"h.0.attn.q": "h.0", "h.1.attn.q": "h.1", "norm": ""},
        {"net_stage1_conv0_fwd": "net_stage1", "net_stage2_conv0_fwd": "net_stage2"},
        {"": "", "/": "", "_": ""},
    ],
)
def test_groups_of_other_exporters(expected):
    groups = Groups(expected)
    assert {name: groups.of(name) for name in expected} == expected
