"""Counts in the server what one version has served: totals for metrics, and a window for timings."""

import asyncio
import math
import time
import weakref
from collections import Counter, deque
from typing import Any

import numpy as np

from opserve.codecs._compiled import count_stages
from opserve.codecs.values import Array
from opserve.inference.timings import NodeTimings
from opserve.inference.timings_report import summarise, trace
from opserve.settings import ModelSettings

STAGES = ("decode", "queue", "run", "encode")
STAGE_BOUNDS = tuple(float(f"{step}e{power}") for power in range(-5, 2) for step in (1, 2.5, 5))
WINDOW = 2048
IDLE_WINDOWS = 16
_EXACT_BATCH_ROWS = 256  # larger batches are counted by the next power of two
_BOUNDS = np.array(STAGE_BOUNDS)


class Statistics:
    def __init__(self) -> None:
        self.nodes = NodeTimings()
        self._timed_settings: ModelSettings | None = None
        self.failures: Counter[str] = Counter()  # by the error's code
        self.failed_seconds = 0.0
        self.failed_at = -math.inf  # the last failure, on the monotonic clock
        self.restarts = 0
        self.batch_counts: Counter[int] = Counter()  # by rows
        self.batch_seconds: dict[int, float] = {}
        self.batch_rows_total = 0
        self._recent_batches: deque[int] = deque(maxlen=WINDOW)
        self._last_success = 0.0
        self.rows = 0
        self.successes = 0
        self.stage_seconds = np.zeros(len(STAGES))
        self.stage_buckets = np.zeros((len(STAGES), len(STAGE_BOUNDS) + 1), np.int64)
        self._tables: tuple[Array, Array, Array, Array] | None = None  # made when first needed
        self._in_window = 0  # successes since the last reset

    @property
    def last_success_ms(self) -> int:
        """Since the epoch; 0 if there was none."""
        return int(1000 * (time.time() - time.monotonic() + self._last_success)) if self._last_success else 0

    def succeeded(self, stages: list[tuple[float, float, float, float]], rows: int, now: float) -> None:
        """Several requests: the stages of each, and the rows of all."""
        if self._tables is None:
            self._tables = _BOUNDS, self.stage_buckets, self.stage_seconds, np.empty((WINDOW, len(STAGES)))
        count_stages(self._tables, stages, self._in_window)
        self._in_window += len(stages)
        self.successes += len(stages)
        self.rows += rows
        self._last_success = now

    def failed(self, code: str, seconds: float) -> None:
        self.failures[code] += 1
        self.failed_seconds += seconds
        self.failed_at = time.monotonic()

    def ran(self, rows: int, seconds: float) -> None:
        self._recent_batches.append(rows)
        self.batch_rows_total += rows
        size = rows if rows <= _EXACT_BATCH_ROWS else 1 << (rows - 1).bit_length()
        self.batch_counts[size] += 1
        self.batch_seconds[size] = self.batch_seconds.get(size, 0) + seconds

    def window_for(self, settings: ModelSettings) -> NodeTimings:
        """Where a new worker's runs go. Those of a worker with other settings say nothing about it."""
        if self._timed_settings and not settings.same_worker(self._timed_settings):
            self.nodes = self.nodes.successor()
            self.reset_timings()
        self._timed_settings = settings
        return self.nodes

    async def trace(self) -> dict[str, Any]:
        return await asyncio.to_thread(trace, self.nodes.traced())

    async def timings(self, size: str | None = None) -> dict[str, Any]:
        """With the id of a `size`, the nodes' figures are those of its runs alone."""
        recent = self._tables[3][: self._in_window] if self._tables else np.empty((0, len(STAGES)))
        stages = {name: figures(recent[:, i] * 1e6, "_us") for i, name in enumerate(STAGES)}
        batch_rows = figures(np.array(self._recent_batches))
        summary = await asyncio.to_thread(summarise, self.nodes.window(), size)
        return {**summary, "stages": stages, "batch_rows": batch_rows}

    def reset_timings(self) -> None:
        self.nodes.reset()
        self._tables, self._in_window = None, 0
        self._recent_batches.clear()


class IdleWindows:
    """Only the versions that stopped last keep their timings, or memory would grow with every upload."""

    def __init__(self) -> None:
        self._kept: weakref.WeakKeyDictionary[Statistics, None] = weakref.WeakKeyDictionary()

    def started(self, statistics: Statistics) -> None:
        self._kept.pop(statistics, None)

    def stopped(self, statistics: Statistics) -> None:
        self._kept[statistics] = None
        for oldest in list(self._kept)[:-IDLE_WINDOWS]:
            del self._kept[oldest]
            oldest.reset_timings()


def figures(values: Array, unit: str = "") -> dict[str, float]:
    known = values if len(values) else np.zeros(1)
    ranked = np.percentile(known, (50, 99, 100), method="inverted_cdf")
    named = zip(("mean", "p50", "p99", "max"), (known.mean(), *ranked), strict=True)
    return {"count": len(values)} | {name + unit: round(float(value), 2) for name, value in named}
