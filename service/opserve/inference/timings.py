"""Sums up a version's recent profiles by node and by op type, in the server."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opserve.ipc.run_profile import ProfiledNode, RunProfile

# A window holds the latest runs that fit both of its limits, and always at least one.
WINDOW_RUNS = 256
WINDOW_SPANS = 100_000
TRACE_RUNS = 8
TRACE_SPANS = 5_000

Table = NDArray[np.int64]


@dataclass(frozen=True)
class _Sample:
    """A run in a few bytes a node."""

    started: float
    totals: Table  # rows of (node number, executions, total time)
    durations: Table  # rows of (node number, time of one execution)


class NodeTimings:
    """Not thread-safe: the server uses it from its event loop."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._latest: dict[int, ProfiledNode] = {}
        self._samples: deque[_Sample] = deque(maxlen=WINDOW_RUNS)
        self._traced: deque[RunProfile] = deque(maxlen=TRACE_RUNS)
        self._lifetime_us: Counter[str] = Counter()

    def add(self, profile: RunProfile) -> None:
        numbers = [self._numbers.setdefault(node.name, len(self._numbers)) for node in profile.nodes]
        self._latest.update(zip(numbers, profile.nodes, strict=True))
        for node in profile.nodes:
            self._lifetime_us[node.op] += node.total_us
        totals = [(numbers[at], node.executions, node.total_us) for at, node in enumerate(profile.nodes)]
        durations = [(numbers[span.node], span.own_us) for span in profile.spans]
        self._samples.append(_Sample(profile.started, _table(totals, 3), _table(durations, 2)))
        self._traced.append(profile)

        spans = sum(len(sample.durations) for sample in self._samples)
        while spans > WINDOW_SPANS and len(self._samples) > 1:
            spans -= len(self._samples.popleft().durations)
        while sum(len(run.spans) for run in self._traced) > TRACE_SPANS and len(self._traced) > 1:
            self._traced.popleft()

    def reset(self) -> None:
        """Empties the window. `seconds_by_op` is a counter, and goes on."""
        self._samples.clear()
        self._traced.clear()
        self._numbers.clear()
        self._latest.clear()

    def seconds_by_op(self) -> Mapping[str, float]:
        """The time of each op type in all the runs that were ever profiled."""
        return {op: microseconds / 1e6 for op, microseconds in self._lifetime_us.items()}

    def summary(self) -> dict[str, Any]:
        """Nodes and op types, those with the most time first."""
        if not self._samples:
            return {"runs": 0, "since": None, "run_us": 0.0, "nodes": [], "ops": []}
        totals = _by_node(np.concatenate([sample.totals for sample in self._samples]))
        durations = _by_node(np.concatenate([sample.durations for sample in self._samples]))
        whole = sum(int(rows[:, 1].sum()) for rows in totals.values())
        runs = len(self._samples)

        def figures(numbers: list[int]) -> dict[str, Any]:
            count, time = np.concatenate([totals[number] for number in numbers]).sum(axis=0).tolist()
            each = np.sort(np.concatenate([durations[number] for number in numbers]), axis=None)
            return {
                "count": count,
                "mean_us": round(time / count, 2),
                "p50_us": _percentile(each, 50),
                "p99_us": _percentile(each, 99),
                "run_us": round(time / runs, 2),
                "share": time / (whole or 1),
            }

        by_op = defaultdict(list)
        for number in totals:
            by_op[self._latest[number].op].append(number)
        nodes = (_describe(self._latest[number]) | figures([number]) for number in totals)
        ops = ({"op": op, "nodes": len(numbers)} | figures(numbers) for op, numbers in by_op.items())
        return {
            "runs": runs,
            "since": self._samples[0].started,
            "run_us": round(whole / runs, 2),
            "nodes": _slowest_first(nodes),
            "ops": _slowest_first(ops),
        }

    def trace(self) -> dict[str, Any]:
        """The latest runs in Chrome's trace format: a track for each, all starting at 0 for comparison."""
        events = [event for track, run in enumerate(self._traced, 1) for event in _trace_events(run, track)]
        return {"traceEvents": events, "displayTimeUnit": "ms"}


def describe_run(profile: RunProfile) -> list[dict[str, Any]]:
    """The nodes of a single run in the order that they ran, with the fields of a summary's nodes."""
    timings = NodeTimings()
    timings.add(profile)
    described = {node["name"]: node for node in timings.summary()["nodes"]}
    return [described[node.name] for node in profile.nodes]


def _table(rows: list[Any], columns: int) -> Table:
    return np.array(rows, np.int64).reshape(-1, columns)


def _by_node(rows: Table) -> dict[int, Table]:
    """The other columns, by the first."""
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    numbers, starts = np.unique(rows[:, 0], return_index=True)
    return dict(zip(numbers.tolist(), np.split(rows[:, 1:], starts[1:]), strict=False))


def _percentile(ordered: Table, percent: int) -> int:
    """By nearest rank, so it is a time that was really measured."""
    return int(ordered[(len(ordered) * percent - 1) // 100])


def _slowest_first(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: row["share"], reverse=True)


def _describe(node: ProfiledNode) -> dict[str, Any]:
    return {
        "name": node.name,
        "op": node.op,
        "sources": list(node.sources),
        "parent": node.parent,
        "provider": node.provider,
        "input_shapes": [list(shape) for shape in node.input_shapes],
        "output_shapes": [list(shape) for shape in node.output_shapes],
        "output_bytes": node.output_bytes,
    }


def _trace_events(run: RunProfile, track: int) -> list[dict[str, Any]]:
    place = {"pid": 1, "tid": track}
    whole = {"name": "run", "cat": "run", "ph": "X", "ts": 0, "dur": run.duration_us}
    events = [
        {"name": "thread_name", "ph": "M", "args": {"name": f"run {track}"}, **place},
        {**whole, "args": {"started": run.started}, **place},
    ]
    for span in sorted(run.spans, key=lambda span: span.start_us):
        node = run.nodes[span.node]
        timing = {"ph": "X", "ts": span.start_us, "dur": span.duration_us}
        events.append({"name": node.name, "cat": node.op, **timing, "args": _describe(node), **place})
    return events
