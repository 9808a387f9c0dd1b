"""Turns finished requests into spans with OpenTelemetry's SDK, and sends them, on the tracer's thread."""

import logging
import os
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

import orjson
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from opserve.inference.statistics import STAGES
from opserve.ipc.run_profile import RunProfile
from opserve.tracing.sampling import variable
from opserve.tracing.tracer import Finished

_SPANS_A_BATCH = 512
_MOST_OP_SPANS = 1000  # of one request
_BY_PROTOCOL = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


class SpanExport:
    def __init__(self, replica: str) -> None:
        """Raises ValueError for variables that it cannot follow."""
        self._exporters = [
            _exporter(name.strip()) for name in (variable("OTEL_TRACES_EXPORTER") or "otlp").split(",")
        ]
        logging.getLogger("opentelemetry.exporter").setLevel(logging.ERROR)  # it warns of every retry
        version = metadata.version("opserve")
        ours = {"service.name": "opserve", "service.version": version, "service.instance.id": replica}
        resource = Resource.create(ours).merge(OTELResourceDetector().detect())
        provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)  # they are sampled already
        self._made = InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(self._made))
        self._tracer = provider.get_tracer("opserve", version)
        self._propagator = TraceContextTextMapPropagator()

    def __call__(self, take: Callable[[], Finished | None]) -> bool:
        self._count, self._epoch = 0, time.time_ns() - time.monotonic_ns()
        while self._count < _SPANS_A_BATCH and (finished := take()):
            self._add_request(finished)
        spans = self._made.get_finished_spans()
        self._made.clear()
        for exporter in self._exporters if spans else ():
            exporter.export(spans)
        return bool(spans)

    def _add_request(self, finished: Finished) -> None:
        trace, run = finished.trace, finished.run
        headers = {"traceparent": trace.parent.decode("latin-1"), "tracestate": trace.state.decode("latin-1")}
        attributes = {
            "opserve.model": finished.model,
            "opserve.version": finished.version,
            "opserve.request_id": finished.request_id.decode(),
            "opserve.outcome": finished.outcome,
        }
        whole = self._tracer.start_span(
            trace.name,
            self._propagator.extract(headers),
            SpanKind.SERVER,
            {key: value for key, value in attributes.items() if value is not None},
            start_time=self._nanoseconds(finished.began),
        )
        if finished.outcome not in ("success", "cancelled"):  # never its message, which may quote a tensor
            whole.set_status(StatusCode.ERROR, finished.outcome)
            whole.set_attribute("error.type", finished.outcome)
        start = finished.began
        for stage, seconds in zip(STAGES, finished.stages, strict=True):
            if stage == "encode":  # the replies of a batch are written one after another
                start = max(start, finished.ended - seconds)
            if seconds > 0 or finished.outcome == "success":
                is_run = run is not None and stage == "run"
                span = self._add(
                    whole, stage, start, seconds, {"opserve.batch_rows": run.rows} if run and is_run else {}
                )
                if run and is_run and run.profile:
                    self._add_ops(span, run.profile)
            start += seconds
        whole.end(self._nanoseconds(finished.ended))

    def _add_ops(self, run: Span, profile: RunProfile) -> None:
        spans = sorted(profile.nodes.spans.tolist(), key=lambda span: span[2], reverse=True)
        for number, start_us, duration_us, _ in spans[:_MOST_OP_SPANS]:
            node = orjson.loads(profile.nodes.descriptions[number])
            attributes = {
                f"opserve.{key}": node[own]
                for key, own in (("node", "name"), ("provider", "provider"))
                if node.get(own)
            }
            self._add(run, node["op"], profile.run.clock + start_us / 1e6, duration_us / 1e6, attributes)

    def _add(self, parent: Span, name: str, start: float, seconds: float, attributes: dict[str, Any]) -> Span:
        self._count += 1
        span = self._tracer.start_span(
            name, set_span_in_context(parent), attributes=attributes, start_time=self._nanoseconds(start)
        )
        span.end(self._nanoseconds(start + seconds))
        return span

    def _nanoseconds(self, clock: float) -> int:
        return self._epoch + round(clock * 1e9)


def _exporter(name: str) -> SpanExporter:
    if name == "otlp":
        protocol = variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or variable("OTEL_EXPORTER_OTLP_PROTOCOL")
        if (protocol or "http/protobuf") not in _BY_PROTOCOL:
            raise ValueError(
                f"The OTLP protocol {protocol!r} is not supported; use {' or '.join(_BY_PROTOCOL)}."
            )
        for key in ("OTEL_EXPORTER_OTLP_COMPRESSION", "OTEL_EXPORTER_OTLP_TRACES_COMPRESSION"):
            if protocol == "grpc" and variable(key) == "none":
                del os.environ[key]  # it is the standard's default, yet this exporter refuses it
        name = _BY_PROTOCOL[protocol or "http/protobuf"]
    for found in metadata.entry_points(group="opentelemetry_traces_exporter", name=name):
        return found.load()()  # type: ignore[no-any-return]
    raise ValueError(f"The exporter {name!r} is not installed; install it, or opserve's 'otel' extra.")
