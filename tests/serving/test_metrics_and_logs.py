import json

import pytest

from support.holding import metric
from support.servers import wait_for
from support.versions import times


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
