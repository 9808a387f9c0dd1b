"""What the scheduler handles: jobs, the batches that they run in, and what a batch costs."""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from opserve.errors import OpserveError
from opserve.ipc.merging import Join, Place, Verdict, merge
from opserve.run_profile import RunProfile
from opserve.values import Values

LATENCY_TARGET_SECONDS = 0.05
MAX_BATCH_BYTES = 4 << 20  # of input: past the caches, a larger batch is only slower


class Job:
    """One request, or some rows of one. Once `done`, it has a `result` unless it was cancelled."""

    # Slots, here and in the subclasses, because a small model's requests spend their time on attributes.
    __slots__ = (
        *("inputs", "outputs", "began", "arrived", "deadline", "wants_profile", "done", "result", "run"),
        *("size", "key", "rows", "length", "queued", "crashes", "split", "whole"),
    )
    inputs: Values
    outputs: tuple[str, ...]

    def __init__(self) -> None:
        self.began = self.arrived = 0.0  # when its body was complete, and when it was decoded
        self.deadline = math.inf
        self.wants_profile = self.done = False
        self.result: Values | OpserveError | None = None
        self.run: Run | None = None  # that gave the result
        # The rest is the scheduler's own.
        self.size = self.length = self.crashes = 0
        self.rows = 1
        self.key: Hashable = None  # None: it runs alone
        self.queued = False
        self.split: Split | None = None
        self.whole: Job | None = None

    def deliver(self) -> None:
        """Called once it is settled. A request tells its caller here."""


class Split:
    """The progress of a job that is too large for one run."""

    def __init__(self) -> None:
        self.parts: list[Job] = []
        self.rows_given = 0
        self.rows_answered = 0
        self.output_bytes = 0


@dataclass(slots=True)
class Run:
    """What a request may learn about its batch, without keeping the other requests alive."""

    started: float
    rows: int
    ended: float = 0
    output_bytes: int = 0
    profile: RunProfile | None = None


class Batch:
    def __init__(self, jobs: list[Job], verdict: Verdict, now: float) -> None:
        self.jobs = jobs
        self.verdict = verdict
        self.abandoned = False  # its run has been told to stop
        first = jobs[0]
        rows = size = length = 0
        self.outputs = first.outputs
        self.wants_profile = False
        for job in jobs:
            rows += job.rows
            size += job.size
            if job.length > length:
                length = job.length
            if job.wants_profile:
                self.wants_profile = True
            if job.outputs != self.outputs:
                self.outputs = tuple(dict.fromkeys(self.outputs + job.outputs))
        self.size, self.length = size, length
        self.run = Run(now, rows)
        # Whether the answer rests on the verdict.
        self.is_merged = len(jobs) > 1 or first.whole is not None

    def inputs(self, join: Join = np.concatenate) -> Values:
        if len(self.jobs) == 1:
            return self.jobs[0].inputs
        return merge(self.verdict, [job.inputs for job in self.jobs], self.length, join)

    def sample_places(self, turn: int) -> list[Place]:
        """The members that a re-check would run alone: one from each end, since mixing may go one way."""
        if len(self.jobs) == 1:
            return []
        depth = turn % min(len(self.jobs) // 2, 4)
        early, late = self.jobs[depth], self.jobs[-1 - depth]
        start = sum(job.rows for job in self.jobs[:depth])
        stop = self.run.rows - sum(job.rows for job in self.jobs[len(self.jobs) - depth :])
        return [(start, start + early.rows, early.length), (stop - late.rows, stop, late.length)]


class Cost:
    """Run time for each byte of input, so that long rows count for more than short ones."""

    def __init__(self, seconds: float = 0, size: int = 0) -> None:
        self._recent: deque[float] = deque(maxlen=4)
        self._per_byte = 0.0
        self._smallest = math.inf
        self._quickest = 0.0
        self.record(seconds, size)

    def record(self, seconds: float, size: int) -> None:
        if size and seconds:
            self._recent.append(seconds / size)
            self._per_byte = min(self._recent)  # one run that was held up says nothing about the next
            self._smallest = min(self._smallest, size)
            self._quickest = min(seconds, max(self._quickest, self._per_byte * self._smallest))

    def seconds(self, size: int) -> float:
        return max(self._quickest, self._per_byte * size)

    def batch_bytes(self) -> float:
        # A model that misses the target even alone may have a large fixed cost, which only merging reveals.
        target = max(LATENCY_TARGET_SECONDS, 2.5 * self._quickest)
        return min(MAX_BATCH_BYTES, target / self._per_byte) if self._per_byte else MAX_BATCH_BYTES
