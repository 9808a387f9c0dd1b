"""Traces, as a receiver of OTLP gets them from a real server."""

import itertools
import time

import numpy as np
import pytest
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

from opserve.tracing.sampling import Sampler, is_wanted
from support.collector import attributes, collecting
from support.ensembles import REPOSITORY
from support.over_grpc import grpc_infer
from support.servers import Server, wait_for
from support.stores import write_tree
from support.versions import times

PARENT = "00f067aa0ba902b7"
STAGES = ["decode", "queue", "run", "encode"]
_numbers = itertools.count(1)


def new_trace(flags="01"):
    trace_id = f"{next(_numbers):032x}"
    return trace_id, {"traceparent": f"00-{trace_id}-{PARENT}-{flags}", "tracestate": "team=search"}


def children(spans, parent):
    return sorted(
        (span for span in spans if span.parent_span_id == parent), key=lambda s: s.start_time_unix_nano
    )


@pytest.fixture(scope="module")
def collector():
    with collecting() as running:
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("traces")
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_SERVICE_NAME": "ranker",
        "OTEL_EXPORTER_OTLP_HEADERS": "key=a",
    }
    repository = write_tree(folder / "repository", REPOSITORY)
    with Server(folder, "--models", repository, "--grpc-port", 0, env=variables) as running:
        yield running


def test_an_ensembles_trace_over_grpc_shows_its_ops(server, collector):
    (trace_id, headers), before = new_trace(), time.time_ns()
    grpc_infer(
        server, "pipeline", {"x": np.ones((2, 4), np.float32)}, headers=headers
    )  # the first is profiled
    spans = collector.trace(trace_id)
    (whole,) = children(spans, bytes.fromhex(PARENT))
    assert (whole.name, whole.kind, whole.trace_state) == (
        "ModelInfer",
        whole.SPAN_KIND_SERVER,
        "team=search",
    )
    assert attributes(whole).items() >= {"opserve.model": "pipeline", "opserve.version": 1}.items()
    stages = children(spans, whole.span_id)
    assert [span.name for span in stages] == STAGES
    assert attributes(stages[2]) == {"opserve.batch_rows": 2}
    ops = children(spans, stages[2].span_id)
    assert ("Softmax", "dense") in [(op.name, attributes(op)["opserve.node"].split("/")[0]) for op in ops]
    moments = [
        before,
        stages[2].start_time_unix_nano,
        ops[0].start_time_unix_nano,
        ops[-1].end_time_unix_nano,
    ]
    moments += [stages[2].end_time_unix_nano, whole.end_time_unix_nano, time.time_ns()]
    assert moments == sorted(moments)
    assert collector.resource["service.name"] == "ranker"


def test_rest_follows_the_callers_choice_and_marks_errors(server, collector):
    (skipped, unsampled), (good, sampled), (bad, failing) = new_trace("00"), new_trace(), new_trace()
    for headers, x in (
        (unsampled, [[1] * 4]),
        ({"traceparent": "nonsense"}, [[1] * 4]),
        (sampled, [[1] * 4]),
        (failing, "secret"),
    ):
        server.http.post("/models/scale/infer?timings=true", json={"inputs": {"x": x}}, headers=headers)
    (failed,) = children(collector.trace(bad), bytes.fromhex(PARENT))
    assert (failed.status.code, failed.status.message) == (failed.status.STATUS_CODE_ERROR, "invalid_tensor")
    assert {span.name for span in collector.trace(good)} == {"POST /models/{name}/infer", *STAGES, "Mul"}
    assert skipped not in {span.trace_id.hex() for span in collector.spans}
    assert len(children(collector.spans, b"")) == 1  # the one with the faulty header began a trace of its own
    assert "secret" not in str(collector.spans)


def test_workers_do_not_get_the_collectors_key(server):
    assert not any("OTEL_EXPORTER_OTLP_HEADERS" in process.environ() for process in server.processes())


def test_a_collector_that_hangs_holds_up_nobody(start_server):
    with collecting() as collector:
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.grpc_url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
        server = start_server(
            env=variables
            | {
                "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
                "OTEL_EXPORTER_OTLP_COMPRESSION": "none",
                "OTEL_PROPAGATORS": "b3",
            }
        )
        server.upload("m", times(2))
        server.infer("m", {"x": [[1, 2]]})
        wait_for(lambda: collector.spans)
        collector.is_answering.clear()
        wait_for(lambda: server.infer("m", {"x": [[1, 2]]}) and collector.calls > 1)
        assert server.infer("m", {"x": [[1, 2]]}) == {"y": [[2, 4]]}
        server.stop()
        assert server.process.returncode == 0


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({}, False),
        ({"OTEL_SERVICE_NAME": "a"}, False),
        ({"OTEL_TRACES_EXPORTER": "console"}, True),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "a", "OTEL_SDK_DISABLED": "TRUE"}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "a", "OTEL_TRACES_EXPORTER": "none"}, False),
    ],
)
def test_it_is_off_unless_asked_for(monkeypatch, variables, wanted):
    monkeypatch.setattr("os.environ", variables)
    assert is_wanted() == wanted


def test_a_ratio_chooses_the_same_traces_as_the_sdk(monkeypatch):
    monkeypatch.setattr(
        "os.environ", {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.3"}
    )
    ours, theirs, rng = Sampler(), TraceIdRatioBased(0.3), np.random.default_rng(0)
    for trace_id in (rng.bytes(16).hex() for _ in range(300)):
        chosen = ours.begin({b"traceparent": f"00-{trace_id}-{PARENT}-00".encode()}, "")
        assert bool(chosen) == theirs.should_sample(None, int(trace_id, 16), "").decision.is_sampled()
