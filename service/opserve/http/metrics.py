"""Defines every metric, and reads it from the server or from a version's statistics."""

import os
from collections.abc import Iterator

from opserve.http.descriptions import TRITON_STAGES
from opserve.http.metrics_text import Family, Histogram, label
from opserve.inference.statistics import STAGE_BOUNDS, STAGES, Statistics
from opserve.models.version import Version
from opserve.system.machine import resident_bytes

Series = Iterator[tuple[Family, str]]

_BATCH_BOUNDS = tuple(2**power for power in range(11))

_MODELS = Family("opserve_models", "gauge", "Models known to this server.")
_SERVER_MEMORY = Family("opserve_server_memory_bytes", "gauge", "Resident memory of the server.")
_UNROUTED = Family(
    "opserve_unrouted_requests_total",
    "counter",
    "Inference requests for a model that is unknown or could not be loaded.",
)
_REQUESTS = Family("opserve_requests_total", "counter", "Inference requests.")
_STAGE_SECONDS = Histogram(
    "opserve_stage_seconds", "Time of successful requests in each stage.", STAGE_BOUNDS
)
_BATCH_ROWS = Histogram("opserve_batch_rows", "Rows in each run.", _BATCH_BOUNDS)
_QUEUE_DEPTH = Family("opserve_queue_depth", "gauge", "Requests that wait.")
_RESTARTS = Family("opserve_worker_restarts_total", "counter", "Workers replaced.")
_WORKER_MEMORY = Family("opserve_worker_memory_bytes", "gauge", "Resident memory of the worker.")
_OP_SECONDS = Family("opserve_op_seconds_total", "counter", "Time in sampled runs.")


def _tritons(name: str) -> Family:
    """Untyped, because a counter's name should end in _total, and dashboards use Triton's names."""
    return Family(f"nv_inference_{name}", "untyped", "As in Triton.")


_NV_SUCCESSES = _tritons("request_success")
_NV_ROWS = _tritons("count")
_NV_RUNS = _tritons("exec_count")
_NV_DURATION = _tritons("request_duration_us")
_NV_STAGES = {ours: _tritons(f"{theirs}_duration_us") for theirs, ours in TRITON_STAGES.items()}
_NV_FAILURES = _tritons("request_failure")
_NV_PENDING = Family("nv_inference_pending_request_count", "gauge", "As in Triton.")
_NV_REASONS = {
    "REJECTED": ("queue_full", "overloaded", "deadline_exceeded"),
    "CANCELED": ("cancelled",),
    "BACKEND": ("worker_died", "run_failed", "out_of_memory", "missing_locale", "no_kernel"),
}


def server_series(models: int, unrouted_requests: int) -> Series:
    yield _MODELS, _MODELS.line("", models)
    yield _SERVER_MEMORY, _SERVER_MEMORY.line("", resident_bytes(os.getpid()))
    yield _UNROUTED, _UNROUTED.line("", unrouted_requests)


def version_series(version: Version) -> Series:
    """Take them all without an await in between, so that the numbers agree with each other."""
    statistics, runner = version.statistics, version.runner
    labels = f"{label('model', version.name)},{label('version', str(version.number))}"
    waiting = runner.scheduler.waiting if runner else 0
    yield from _own_totals(statistics, labels)
    yield _QUEUE_DEPTH, _QUEUE_DEPTH.line(labels, waiting)
    yield _WORKER_MEMORY, _WORKER_MEMORY.line(labels, resident_bytes(runner.worker.pid) if runner else 0)
    yield from _tritons_totals(statistics, labels)
    yield _NV_PENDING, _NV_PENDING.line(labels, waiting)


def _own_totals(statistics: Statistics, labels: str) -> Series:
    outcomes = {"success": statistics.successes, **statistics.failures}
    yield _REQUESTS, _REQUESTS.lines(labels, "outcome", outcomes)
    stages = zip(STAGES, statistics.stage_buckets.tolist(), statistics.stage_seconds.tolist(), strict=True)
    for stage, counts, seconds in stages:
        yield _STAGE_SECONDS, _STAGE_SECONDS.buckets(f"{labels},{label('stage', stage)}", counts, seconds)
    yield _BATCH_ROWS, _BATCH_ROWS.buckets(labels, _batches_by_bound(statistics), statistics.batch_rows_total)
    yield _RESTARTS, _RESTARTS.line(labels, statistics.restarts)
    yield _OP_SECONDS, _OP_SECONDS.lines(labels, "op", statistics.nodes.seconds_by_op())


def _tritons_totals(statistics: Statistics, labels: str) -> Series:
    microseconds = dict(zip(STAGES, (statistics.stage_seconds * 1e6).tolist(), strict=True))
    totals = {
        _NV_SUCCESSES: statistics.successes,
        _NV_ROWS: statistics.rows,
        _NV_RUNS: statistics.batch_counts.total(),
        _NV_DURATION: sum(microseconds.values()),
        **{family: microseconds[stage] for stage, family in _NV_STAGES.items()},
    }
    for family, total in totals.items():
        yield family, family.line(labels, int(total))
    failures = {why: sum(statistics.failures[code] for code in codes) for why, codes in _NV_REASONS.items()}
    failures["OTHER"] = statistics.failures.total() - sum(failures.values())
    yield _NV_FAILURES, _NV_FAILURES.lines(labels, "reason", failures)


def _batches_by_bound(statistics: Statistics) -> list[int]:
    counts = [0] * (len(_BATCH_BOUNDS) + 1)
    for rows, count in statistics.batch_counts.items():
        counts[min(max(rows - 1, 0).bit_length(), len(_BATCH_BOUNDS))] += count
    return counts
