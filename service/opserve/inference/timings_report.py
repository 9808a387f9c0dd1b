"""Sums up a window of timings by node, op type, group and input size. A large graph needs a thread for it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import orjson

from opserve.inference.sample_weights import Floats, Weights, runs_by_size, weigh
from opserve.inference.timings import NodeTimings, Window
from opserve.ipc.run_profile import RunProfile, SizeClass, Table, size_class

NOT_PROFILED = (
    "This run was not profiled, because that would have held up other requests, or taken too much time or "
    "memory. Ask while the model is idle, with a longer timeout_ms, and with fewer turns of any loop."
)
_FIGURES = ("count", "mean_us", "p50_us", "p99_us", "run_us", "share")

Row = dict[str, Any]


def summarise(window: Window, size: str | None = None) -> Row:
    """Rows with the most time come first. With the id of a `size`, the runs of other sizes are left out."""
    unprofiled = runs_by_size(window)
    sizes = {kind: row for kind, row in _sizes(window, unprofiled).items() if size in (None, row["id"])}
    summary: Row = {"runs": 0, "since": None, "run_us": 0.0, "nodes": [], "ops": [], "groups": []}
    if window.samples and sizes:
        summary = _NodeFigures(window, weigh(window, unprofiled, set(sizes))).summary()
    return summary | {"all_runs": sum(row["runs"] for row in sizes.values()), "sizes": list(sizes.values())}


def describe_run(profile: RunProfile) -> list[Row]:
    """The nodes of a single run in the order that they ran, with the fields of a summary's nodes."""
    timings = NodeTimings()
    timings.add(profile)
    return _NodeFigures(timings.window(), Weights(np.ones(1), np.ones(1))).nodes()


def trace(profiles: Sequence[RunProfile]) -> Row:
    """In Chrome's trace format: a track for each run, all starting at 0 for comparison."""
    events = [event for track, profile in enumerate(profiles, 1) for event in _trace_events(profile, track)]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


class _NodeFigures:
    def __init__(self, window: Window, weights: Weights) -> None:
        used = np.flatnonzero(weights.runs)
        self._samples = samples = [window.samples[at] for at in used.tolist()]
        self._runs = float(weights.runs.sum())
        totals = np.concatenate([sample.totals for sample in samples])
        numbers, self._nodes = np.unique(totals[:, 0], return_inverse=True)
        self._described = [orjson.loads(window.descriptions[number]) for number in numbers.tolist()]
        lengths = [len(sample.totals) for sample in samples]
        self._counts = totals[:, 1]
        self._executions = totals[:, 1] * np.repeat(weights.runs[used], lengths)
        self._times = totals[:, 2] * np.repeat(weights.scales[used], lengths)
        durations = np.concatenate([sample.durations for sample in samples])
        self._span_nodes, self._span_times = np.searchsorted(numbers, durations[:, 0]), durations[:, 1]
        self._span_weights = np.repeat(weights.runs[used], [len(sample.durations) for sample in samples])

    def summary(self) -> Row:
        groups = (
            {key: row[key] for key in ("group", "nodes", "run_us", "share")} for row in self._by("group")
        )
        return {
            "runs": len(self._samples),
            "since": min(sample.run.started for sample in self._samples),
            "run_us": round(float(self._times.sum()) / self._runs, 2),
            "nodes": _slowest_first(self.nodes()),
            "ops": _slowest_first(self._by("op")),
            "groups": _slowest_first(groups),
        }

    def nodes(self) -> list[Row]:
        figures = self._figures(np.arange(len(self._described)))
        return [node | row for node, row in zip(self._described, figures, strict=True)]

    def _by(self, key: str) -> list[Row]:
        values: dict[str, int] = {}
        rows = np.array([values.setdefault(node[key], len(values)) for node in self._described], np.int64)
        counted = zip(values, np.bincount(rows).tolist(), self._figures(rows), strict=True)
        return [{key: value, "nodes": nodes} | figures for value, nodes, figures in counted]

    def _figures(self, rows: Table) -> list[Row]:
        """`rows` says for each node which row it counts in."""
        if not len(rows):
            return []
        counts, executions, times = (
            np.bincount(rows[self._nodes], each) for each in (self._counts, self._executions, self._times)
        )
        columns = (
            counts.astype(np.int64),
            (times / executions).round(2),
            *_percentiles(rows[self._span_nodes], self._span_times, self._span_weights, (0.5, 0.99)),
            (times / self._runs).round(2),
            times / (times.sum() or 1),
        )
        figures = zip(*(column.tolist() for column in columns), strict=True)
        return [dict(zip(_FIGURES, row, strict=True)) for row in figures]


def _percentiles(rows: Table, times: Table, weights: Floats, shares: Iterable[float]) -> list[Table]:
    """For each row, by nearest rank, so that each is a time that was really measured."""
    order = np.lexsort((times, rows))
    totals = np.bincount(rows, weights)
    reached = np.cumsum((weights / totals[rows])[order])  # row n's runs from n to n + 1
    ranks = (np.searchsorted(reached, np.arange(len(totals)) + share - 1e-7) for share in shares)
    return [times[order[rank]] for rank in ranks]


def _sizes(window: Window, unprofiled: dict[SizeClass, Floats]) -> dict[SizeClass, Row]:
    """Smallest first."""
    sums = defaultdict(lambda: np.zeros(4), {size: rows.sum(axis=0) for size, rows in unprofiled.items()})
    for sample in window.samples:
        if not (run := sample.run).is_repeat:
            sums[size_class(run.rows, run.size)] += (1, sample.totals[:, 2].sum() / 1e6, run.rows, run.size)
    whole, described = sum(row[1] for row in sums.values()) or 1, {}
    for size in sorted(sums, key=lambda size: size[::-1]):
        runs, seconds, rows, size_bytes = sums[size].tolist()
        described[size] = {
            "id": f"{size[0]}-{size[1]}",
            "runs": round(runs),
            "rows": round(rows / runs, 2),
            "bytes": round(size_bytes / runs),
            "shapes": window.shapes.get(size, {}),
            "run_us": round(1e6 * seconds / runs, 2),
            "share": float(seconds / whole),
        }
    return described


def _slowest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row["share"], reverse=True)


def _trace_events(profile: RunProfile, track: int) -> list[Row]:
    place = {"pid": 1, "tid": track}
    whole = {"name": "run", "cat": "run", "ph": "X", "ts": 0, "dur": profile.nodes.duration_us}
    events = [
        {"name": "thread_name", "ph": "M", "args": {"name": f"run {track}"}, **place},
        {**whole, "args": {"started": profile.run.started}, **place},
    ]
    described = [orjson.loads(description) for description in profile.nodes.descriptions]
    for number, start, duration, _ in sorted(profile.nodes.spans.tolist(), key=lambda span: span[1]):
        node, timing = described[number], {"ph": "X", "ts": start, "dur": duration}
        events.append({"name": node["name"], "cat": node["op"], **timing, "args": node, **place})
    return events
