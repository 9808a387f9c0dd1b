"""Prometheus metrics, read from each version's statistics when they are asked for. Labels are bounded."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    UnknownMetricFamily,
)
from prometheus_client.registry import Collector
from starlette.responses import Response

from opserve.http.descriptions import TRITON_STAGES
from opserve.http.routes.common import Parts, Server, user_routes
from opserve.inference.statistics import STAGE_BOUNDS, STAGES, Statistics
from opserve.machine import resident_bytes
from opserve.models.version import Version

_BATCH_BOUNDS = tuple(2**power for power in range(11))
_TRITON_REASONS = {
    "REJECTED": ("queue_full", "overloaded", "deadline_exceeded"),
    "CANCELED": ("cancelled",),
    "BACKEND": ("worker_died", "run_failed", "out_of_memory"),
}

user = user_routes("Metrics")


@user.get("/metrics")
async def get_metrics(server: Server) -> Response:
    return Response(generate_latest(_Snapshot(server)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Snapshot(Collector):
    def __init__(self, server: Parts) -> None:
        self._server = server
        self._families: dict[str, Any] = {}

    def collect(self) -> Iterator[Metric]:
        registry = self._server.registry
        yield GaugeMetricFamily("opserve_models", "Models known to this server.", len(registry.models))
        yield GaugeMetricFamily(
            "opserve_server_memory_bytes", "Resident memory of the server.", resident_bytes(os.getpid())
        )
        yield CounterMetricFamily(
            "opserve_unrouted_requests",
            "Inference requests for a model that is unknown or could not be loaded.",
            self._server.plane.unknown_model_failures,
        )
        for version in registry.all_versions():
            version.statistics.fold()
            if version.runner or version.statistics.successes or version.statistics.failures:
                self._add_own(version)
                self._add_tritons(version)
        yield from self._families.values()

    def _add(self, kind: Any, name: str, doc: str, version: Version, *value: Any, **labels: str) -> None:
        labels = {"model": version.name, "version": str(version.number), **labels}
        if name not in self._families:
            self._families[name] = kind(name, doc, labels=list(labels))
        self._families[name].add_metric(list(labels.values()), *value)

    def _add_own(self, version: Version) -> None:
        statistics, runner = version.statistics, version.runner
        for outcome, count in {"success": statistics.successes, **statistics.failures}.items():
            self._add(
                CounterMetricFamily,
                "opserve_requests",
                "Inference requests.",
                version,
                count,
                outcome=outcome,
            )
        for stage, counts, total in zip(
            STAGES, statistics.stage_buckets, statistics.stage_seconds, strict=True
        ):
            buckets = _cumulative(STAGE_BOUNDS, counts.tolist())
            doc = "Time of successful requests in each stage."
            self._add(
                HistogramMetricFamily, "opserve_stage_seconds", doc, version, buckets, total, stage=stage
            )
        batches = _cumulative(_BATCH_BOUNDS, _batches_by_bound(statistics)), statistics.batch_rows_total
        self._add(HistogramMetricFamily, "opserve_batch_rows", "Rows in each run.", version, *batches)
        self._add(GaugeMetricFamily, "opserve_queue_depth", "Requests that wait.", version, _waiting(version))
        self._add(
            CounterMetricFamily, "opserve_worker_restarts", "Workers replaced.", version, statistics.restarts
        )
        memory = resident_bytes(runner.worker.pid) if runner else 0
        self._add(
            GaugeMetricFamily,
            "opserve_worker_memory_bytes",
            "Resident memory of the worker.",
            version,
            memory,
        )
        for op, seconds in statistics.nodes.seconds_by_op().items():
            self._add(
                CounterMetricFamily, "opserve_op_seconds", "Time in sampled runs.", version, seconds, op=op
            )

    def _add_tritons(self, version: Version) -> None:
        """Untyped, because the library would add _total to a counter's name, and dashboards use Triton's."""
        statistics, doc = version.statistics, "As in Triton."
        microseconds = dict(zip(STAGES, statistics.stage_seconds * 1e6, strict=True))
        counters = {
            "request_success": statistics.successes,
            "count": statistics.rows,
            "exec_count": statistics.batch_counts.total(),
            "request_duration_us": sum(microseconds.values()),
            **{f"{theirs}_duration_us": microseconds[ours] for theirs, ours in TRITON_STAGES.items()},
        }
        for name, value in counters.items():
            self._add(UnknownMetricFamily, f"nv_inference_{name}", doc, version, int(value))
        failures = {
            why: sum(statistics.failures[code] for code in codes) for why, codes in _TRITON_REASONS.items()
        }
        for reason, count in {
            **failures,
            "OTHER": statistics.failures.total() - sum(failures.values()),
        }.items():
            self._add(UnknownMetricFamily, "nv_inference_request_failure", doc, version, count, reason=reason)
        self._add(GaugeMetricFamily, "nv_inference_pending_request_count", doc, version, _waiting(version))


def _waiting(version: Version) -> int:
    return version.runner.scheduler.waiting if version.runner else 0


def _batches_by_bound(statistics: Statistics) -> list[int]:
    counts = [0] * (len(_BATCH_BOUNDS) + 1)
    for rows, count in statistics.batch_counts.items():
        counts[min(max(rows - 1, 0).bit_length(), len(_BATCH_BOUNDS))] += count
    return counts


def _cumulative(bounds: Iterable[float], counts: list[int]) -> list[tuple[str, int]]:
    return list(
        zip([*(str(float(bound)) for bound in bounds), "+Inf"], itertools.accumulate(counts), strict=True)
    )
