"""The shadow and traffic settings, through real servers."""

from collections import Counter

import pytest

from support.holding import HANG, obedient
from support.models import parse
from support.servers import wait_for
from support.stores import write_tree
from support.versions import ask, times, traffic


def with_versions(server, name, *models):
    for model in models:
        server.http.put(f"/models/{name}", content=model.SerializeToString(), params={"activate": False})


def change(server, name, **settings):
    return server.http.patch(f"/models/{name}/settings", json=settings)


def compared(server, name, count):
    def finished():
        found = server.http.get(f"/models/{name}/comparison").json()
        return found if found["requests"] + found["dropped"] >= count else None

    return wait_for(finished)


def test_a_shadow_is_compared_and_never_answers(server):
    graph = (
        "(float[N, 2] x) => (float[N, 2] y, int64[N] top) {{ y = {} top = ArgMax<axis = 1, "
        "keepdims = 0>(y) }}"
    )
    with_versions(server, "seen", parse(graph.format("Identity(x)")), parse(graph.format("Abs(x)")))
    assert server.http.get("/models/seen/comparison").json()["code"] == "no_shadow"
    change(server, "seen", shadow={"version": 2, "share": 1}).raise_for_status()
    for row in ([3, 4], [3, -4], [3, 4], [3, 4]):
        assert server.infer("seen", {"x": [row]})["y"] == [row]
    found = compared(server, "seen", 4)
    assert [found[key] for key in ("version", "against", "requests", "dropped", "failures")] == [
        2,
        1,
        4,
        0,
        0,
    ]
    assert found["outputs"] == [
        {
            "name": "y",
            "mean_error": pytest.approx(8 / 5 / 4),
            "max_error": pytest.approx(8 / 5),
            "agreement": None,
        },
        {"name": "top", "mean_error": None, "max_error": None, "agreement": 0.75},
    ]
    assert found["latency"]["version"]["count"] == found["latency"]["against"]["count"] == 4
    assert (
        server.http.get("/v2/models/seen/versions/2/stats").json()["model_stats"][0]["inference_count"] == 0
    )


def test_a_candidate_that_fails_or_hangs_costs_callers_nothing(server):
    endless = """(float[N, 2] x) => (float[N, 2] y) { top = ReduceMax<keepdims = 0>(x) n = Cast<to = 7>(top)
        y = Loop(n, , x) <body = b (int64 i, bool c, float[N, 2] v) => (bool d, float[N, 2] w) { d
            = Identity(c) w = Neg(v) }> }"""
    with_versions(
        server, "risky", times(2), parse("(float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }"), parse(endless)
    )
    change(server, "risky", shadow={"version": 2})
    assert ask(server, "risky") == (1, 2)
    assert compared(server, "risky", 1)["failure_codes"] == {"invalid_shape": 1}

    change(server, "risky", shadow={"version": 3})
    assert server.infer("risky", {"x": [[1e15, 0]]})["y"] == [[2e15, 0]]
    assert {ask(server, "risky") for _ in range(300)} == {(1, 2)}
    assert server.http.get("/models/risky/comparison").json()["dropped"] > 0
    server.http.delete("/models/risky").raise_for_status()


def test_a_split_follows_its_weights_on_every_replica_and_after_a_restart(start_server):
    first, second = start_server(), start_server()
    with_versions(first, "split", times(1), times(2), times(3))
    with traffic(second, "split", callers=2) as answers:
        change(first, "split", traffic={"2": 75, "3": 25, "1": 0}, shadow={"version": 3}).raise_for_status()
        wait_for(lambda: len(answers) == 3)
    assert answers == {(1, 1), (2, 2), (3, 3)}
    first.stop()
    counts = Counter(ask(server, "split") for server in (second, start_server()) for _ in range(200))
    assert counts.keys() == {(2, 2), (3, 3)}
    assert 240 < counts[2, 2] < 360  # seven standard deviations
    assert ask(second, "split/versions/1") == (1, 1)
    assert compared(second, "split", 1)["outputs"][0]["max_error"] == 2


@pytest.mark.parametrize("settings", [{"traffic": {"1": 1, "2": 1}}, {"shadow": {"version": 2}}], ids=str)
def test_a_named_version_cannot_be_deleted(server, settings):
    [name] = settings
    with_versions(server, name, times(1), times(2))
    change(server, name, **settings).raise_for_status()
    refused = server.http.delete(f"/models/{name}/versions/2")
    assert (refused.status_code, refused.json()["code"]) == (409, "version_in_use")
    change(server, name, **{name: None})
    assert server.http.delete(f"/models/{name}/versions/2").status_code == 200
    assert change(server, name, **settings).status_code == 404


@pytest.mark.parametrize(
    "settings",
    [{"traffic": t} for t in ({}, {"1": 0}, {"one": 1}, {"01": 1}, {"1": -1})]
    + [{"shadow": s} for s in (1, {}, {"version": 1, "share": 10})],
    ids=str,
)
def test_malformed_settings(server, settings):
    server.upload("plain", times(1))
    assert change(server, "plain", **settings).json()["code"] == "invalid_settings"


def test_a_folder_that_loses_a_version_says_so_and_fails_no_request(start_server, tmp_path):
    files = {f"m/{number}/model.onnx": times(number).SerializeToString() for number in (1, 2)}
    write_tree(tmp_path / "models", files | {"m/config.pbtxt": b"version_policy { all {} }"})
    server = start_server("--models", "models")
    change(server, "m", traffic={"1": 1}).raise_for_status()
    with traffic(server, "m", callers=1) as answers:
        (tmp_path / "models/m/1").rename(tmp_path / "gone")
        wait_for(lambda: len(answers) == 2)
    assert answers == {(1, 1), (2, 2)}
    assert [warning["code"] for warning in server.describe("m")["warnings"]] == ["rollout_broken"]


def test_deleting_the_default_never_promotes_the_shadow(server):
    with_versions(server, "heir", times(1), times(2))
    change(server, "heir", shadow={"version": 2}).raise_for_status()
    assert server.http.delete("/models/heir/versions/1").json()["code"] == "version_in_use"
    change(server, "heir", shadow=None).raise_for_status()
    assert server.http.delete("/models/heir/versions/1").is_success


def test_a_split_between_different_signatures(server):
    with_versions(server, "mixed", times(1), parse("(float[N, 2] z) => (float[N, 2] y) { y = Neg(z) }"))
    change(server, "mixed", traffic={"1": 1, "2": 1}).raise_for_status()
    assert [warning["code"] for warning in server.describe("mixed")["warnings"]] == ["split_differs"]
    assert "input 'x' is gone" in change(server, "mixed", strict=True).json()["error"]
    change(server, "mixed", strict=True, traffic={"1": 1}).raise_for_status()
    assert change(server, "mixed", default_version=2).status_code == 400
    assert change(server, "mixed", default_version=2, traffic=None).is_success


def test_scores_for_other_classes_do_not_agree(server):
    graph = (
        "(float[N, 2] x) => (seq(map(string, float)) y) {{ y = "
        'ai.onnx.ml.ZipMap<classlabels_strings = ["cat", "{}"]>(x) }}'
    )
    with_versions(server, "classes", parse(graph.format("dog")), parse(graph.format("fish")))
    change(server, "classes", shadow={"version": 2}).raise_for_status()
    server.infer("classes", {"x": [[1, 2]]})
    assert compared(server, "classes", 1)["outputs"][0]["agreement"] == 0


def test_a_stuck_shadow_starves_no_other_and_ends_with_its_setting(faulty):
    with_versions(faulty, "stuck", parse("(float[N, 1] x) => (float[N, 1] y) { y = Add(x, x) }"), obedient())
    with_versions(faulty, "quick", times(1), times(2))
    for name in ("stuck", "quick"):
        change(faulty, name, shadow={"version": 2}).raise_for_status()
    for _ in range(5):
        faulty.infer("stuck", {"x": [[HANG]]})
    ask(faulty, "quick")
    assert compared(faulty, "quick", 1)["requests"] == 1
    change(faulty, "stuck", shadow=None).raise_for_status()
    assert [compared(faulty, "stuck", 5)[key] for key in ("dropped", "failures")] == [5, 0]
    faulty.http.delete("/models/stuck")
