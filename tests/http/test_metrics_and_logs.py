import itertools
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from opserve.http.metrics_text import Family, Page
from support.holding import FAULTY_OPS, HOLD, ask, metric, obedient
from support.servers import wait_for
from support.versions import times, traffic


def scrape(server):
    return list(text_string_to_metric_families(server.http.get("/metrics").text))


def listed_versions(server):
    return {s.labels["version"] for family in scrape(server) for s in family.samples if s.labels}


def test_metrics_count_what_happened(start_server):
    server = start_server()
    server.upload("m", times(2))
    for _ in range(3):
        server.infer("m", {"x": [[1, 2], [3, 4]]})
    server.post("m", {"x": [[1]]})
    for index in range(5):
        server.post(f"made-up-{index}", {})
    expected = {
        ("opserve_requests_total", ("outcome", "success")): 3,
        ("opserve_requests_total", ("outcome", "invalid_shape")): 1,
        ("opserve_stage_seconds_count", ("stage", "queue")): 3,
        ("opserve_batch_rows_bucket", ("le", "1.0")): 0,
        ("opserve_batch_rows_bucket", ("le", "2.0")): 3,
        ("opserve_batch_rows_sum",): 6,
        ("nv_inference_request_success",): 3,
        ("nv_inference_request_failure", ("reason", "OTHER")): 1,
        ("nv_inference_count",): 6,
        ("nv_inference_exec_count",): 3,
    }
    measured = {key: metric(server, key[0], model="m", version="1", **dict(key[1:])) for key in expected}
    assert measured == expected
    seconds = metric(server, "opserve_stage_seconds_sum")
    assert metric(server, "nv_inference_request_duration_us") == pytest.approx(seconds * 1e6, abs=1)
    assert metric(server, "opserve_worker_memory_bytes") > 1e6
    wait_for(lambda: metric(server, "opserve_op_seconds_total", op="Mul") > 0)
    assert metric(server, "opserve_unrouted_requests_total") == 5
    assert "made-up" not in server.http.get("/metrics").text


def test_a_scrape_under_traffic_is_well_formed_and_each_version_agrees_with_itself(start_server):
    server = start_server()
    names = [f"model-{index}" for index in range(8)]  # enough for a reply of several chunks
    for name in names:
        server.upload(name, times(2))
    with traffic(server, names[3]):
        replies = [server.http.get("/metrics") for _ in range(10)]
    for reply in replies:
        assert reply.headers["content-type"] == "text/plain; version=0.0.4; charset=utf-8"
        families = list(text_string_to_metric_families(reply.text))
        # The parser starts another family at a line that is apart from its own.
        assert len({family.name for family in families}) == len(families) == reply.text.count("# TYPE")
        samples = [sample for family in families for sample in family.samples]
        assert len({(s.name, *sorted(s.labels.items())) for s in samples}) == len(samples)
        for name in names:
            own = [s for s in samples if s.labels.get("model") == name]
            successes = [
                s.value
                for s in own
                if s.name in ("nv_inference_request_success", "opserve_stage_seconds_count")
                or s.labels.get("outcome") == "success"
                or (s.name == "opserve_stage_seconds_bucket" and s.labels["le"] == "+Inf")
            ]
            assert successes == [successes[0]] * 10
            buckets = [s for s in own if "le" in s.labels]
            for _, group in itertools.groupby(buckets, lambda s: s.labels.get("stage")):
                bounds, counts = zip(*((float(s.labels["le"]), s.value) for s in group), strict=True)
                assert (list(bounds), list(counts)) == (sorted(bounds), sorted(counts))


def test_any_label_value_survives_the_text_format():
    values = {'a"b': 1, "back\\slash\\n": 2, "two\nlines": 0.25, "größe}, {": 1e-7}
    family, page = Family("things", "gauge", "Things."), Page()
    page.add([(family, family.lines('model="m"', "op", values))])
    text = b"".join(page.drain(16))
    (parsed,) = text_string_to_metric_families(text.decode())
    assert {sample.labels["op"]: sample.value for sample in parsed.samples} == values
    assert page.size == len(text)


def test_a_stopped_version_is_listed_for_a_while(start_server):
    server = start_server()
    for factor in (1, 2, 3):
        server.upload("m", times(factor))
        if factor == 1:
            server.infer("m", {"x": [[1, 2]]})
    assert listed_versions(server) == {"1", "3"}  # the second never had a request
    assert metric(server, "opserve_worker_memory_bytes", version="1") == 0


def test_an_old_version_expires_and_returns_with_its_totals(start_server):
    server = start_server("--idle-unload-s", 2)
    server.upload("m", times(1))
    server.infer("m", {"x": [[1, 2]]})
    server.post("m", {"x": [[1]]})
    server.upload("m", times(2))
    wait_for(lambda: listed_versions(server) == {"2"})  # the default stays, however idle

    server.http.post("/models/m/versions/1/infer", json={"inputs": {"x": [[1, 2]]}}).raise_for_status()
    (requests,) = (family for family in scrape(server) if family.name == "opserve_requests")
    totals = {s.labels["outcome"]: s.value for s in requests.samples if s.labels["version"] == "1"}
    assert totals == {"success": 2, "invalid_shape": 1}


def test_a_request_that_fails_after_its_version_has_expired_is_listed(start_server):
    server = start_server("--idle-unload-s", 2, "--ops", FAULTY_OPS)
    server.upload("m", obedient())
    server.infer("m", {"x": [[1]]})
    with ask(server, "m", HOLD):  # leaving this hangs up
        wait_for((server.store.parent / "holding").exists)
        server.upload("m", times(2))
        wait_for(lambda: listed_versions(server) == {"2"})
    wait_for(lambda: metric(server, "opserve_requests_total", version="1", outcome="cancelled") == 1)


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_logs_carry_request_ids_and_no_tensors_or_forged_lines(start_server, log_format):
    server = start_server("--log-format", log_format, "--log-level", "debug")
    server.upload("m", times(2))
    for value in (123456, "not-a-number"):
        server.http.post(
            "/models/m/infer", json={"inputs": {"x": [[value, 1]]}}, headers={"x-request-id": "mine"}
        )
    server.http.get("/models/a%0Aforged%1B[2J")
    server.stop()
    lines = server.log.splitlines()
    assert sum("mine" in line for line in lines) == 2
    assert not any(text in server.log for text in ("123456", "not-a-number", "\nforged", "\x1b"))
    if log_format == "json":
        entries = [json.loads(line) for line in lines]
        assert [entry["status"] for entry in entries if entry.get("request_id") == "mine"] == [200, 400]
