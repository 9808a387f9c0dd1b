"""Keeps a version's window in the server: its recent profiles, and a count of the runs between them."""

import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from opserve.inference.batches import Batch
from opserve.ipc.run_profile import RunProfile, SampledRun, SizeClass, Table, size_class

# A window holds the latest samples that fit both of its limits, and always at least one.
WINDOW_RUNS = 256
WINDOW_SPANS = 100_000
TRACE_RUNS = 8
TRACE_SPANS = 5_000

# Runs that were not profiled, by their size and the doubling of their time: how many, and the sums of their
# seconds, rows and bytes.
Tally = dict[tuple[SizeClass, int], tuple[int, float, int, int]]
Shapes = dict[str, list[int]]


@dataclass(frozen=True)
class Sample:
    """A profile in a few bytes a node."""

    run: SampledRun
    totals: Table  # rows of (node number, executions, total time)
    durations: Table  # rows of (node number, time of one execution)
    earlier: Tally  # since the sample before


@dataclass(frozen=True)
class Window:
    """A copy, which another thread may read."""

    samples: Sequence[Sample]
    later: Tally  # since the last sample
    descriptions: Mapping[int, bytes]  # by node number
    shapes: Mapping[SizeClass, Shapes]  # of the first run of each size


class NodeTimings:
    """Not thread-safe: the server uses it from its event loop."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._descriptions: dict[int, bytes] = {}
        self._samples: deque[Sample] = deque(maxlen=WINDOW_RUNS)
        self._tally: Tally = {}
        self._shapes: dict[SizeClass, Shapes] = {}
        self._traced: deque[RunProfile] = deque(maxlen=TRACE_RUNS)
        self._lifetime_us: Counter[str] = Counter()
        self._reset_at = 0.0

    def ran(self, batch: Batch, seconds: float, is_sampled: bool) -> None:
        rows, size = batch.run.rows, batch.size
        if (kind := size_class(rows, size)) not in self._shapes:
            self._shapes[kind] = _shapes(batch)
        if not is_sampled:
            key = kind, int(seconds * 1e6).bit_length()
            count, all_seconds, all_rows, all_bytes = self._tally.get(key, (0, 0.0, 0, 0))
            self._tally[key] = count + 1, all_seconds + seconds, all_rows + rows, all_bytes + size

    def add(self, profile: RunProfile) -> None:
        nodes, known = profile.nodes, self._numbers
        for op, microseconds in zip(nodes.ops, nodes.totals[:, 1].tolist(), strict=True):
            self._lifetime_us[op] += microseconds
        if profile.run.clock < self._reset_at:
            return
        numbers = [known.setdefault(name, len(known)) for name in nodes.names]
        self._descriptions.update(zip(numbers, nodes.descriptions, strict=True))
        column = np.array(numbers, np.int64)
        durations = np.column_stack((column[nodes.spans[:, 0]], nodes.spans[:, 3]))
        self._samples.append(
            Sample(profile.run, np.column_stack((column, nodes.totals)), durations, self._tally)
        )
        self._tally = {}
        self._traced.append(profile)

        spans = sum(len(sample.durations) for sample in self._samples)
        while spans > WINDOW_SPANS and len(self._samples) > 1:
            spans -= len(self._samples.popleft().durations)
        while sum(len(run.nodes.spans) for run in self._traced) > TRACE_SPANS and len(self._traced) > 1:
            self._traced.popleft()

    def reset(self) -> None:
        """Empties the window. `seconds_by_op` is a counter, and goes on."""
        for held in (
            self._samples,
            self._tally,
            self._traced,
            self._numbers,
            self._descriptions,
            self._shapes,
        ):
            held.clear()
        self._reset_at = time.monotonic()

    def successor(self) -> Self:
        """A new window, which goes on with the same counter."""
        successor = type(self)()
        successor._lifetime_us = self._lifetime_us
        return successor

    def seconds_by_op(self) -> Mapping[str, float]:
        """The time of each op type in all the runs that were ever profiled."""
        return {op: microseconds / 1e6 for op, microseconds in self._lifetime_us.items()}

    def window(self) -> Window:
        return Window(list(self._samples), dict(self._tally), dict(self._descriptions), dict(self._shapes))

    def traced(self) -> list[RunProfile]:
        return list(self._traced)


def _shapes(batch: Batch) -> Shapes:
    """Of the inputs that are tensors, as merged."""
    longest = max(batch.requests, key=lambda request: request.length)
    shapes = {name: list(value.shape) for name, value in longest.inputs.items() if hasattr(value, "shape")}
    if len(batch.requests) > 1:
        for name in batch.verdict.batched_inputs & shapes.keys():
            shapes[name][0] = batch.run.rows
    return shapes
