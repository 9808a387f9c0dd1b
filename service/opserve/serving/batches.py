"""What the scheduler handles: jobs, the batches that they run in, and what a batch costs."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from opserve.errors import OpserveError
from opserve.run_profile import RunProfile
from opserve.values import Values
from opserve.worker.merging import Verdict, merge

LATENCY_TARGET_SECONDS = 0.05
MAX_BATCH_BYTES = 4 << 20  # of input: past the caches, a larger batch is only slower


class Job:
    """One request, or some rows of one. Once settled it is `done`, and has a `result` unless it was cancelled."""

    inputs: Values
    outputs: tuple[str, ...]
    arrived = 0.0
    deadline = math.inf
    wants_profile = False

    done = False
    result: Values | OpserveError | None = None
    run: "Run | None" = None  # that gave the result

    # The scheduler's own.
    size = 0
    key: Hashable = None  # None: it runs alone
    rows = 1
    length = 0
    queued = False
    crashes = 0
    split: "Split | None" = None
    whole: "Job | None" = None

    def deliver(self) -> None:
        """Called once it is settled. A request tells its caller here."""


class Split:
    """The progress of a job that is too large for one run."""

    def __init__(self) -> None:
        self.parts: list[Job] = []
        self.rows_given = 0
        self.rows_answered = 0


@dataclass(slots=True)
class Run:
    """What a request may learn about its batch, without keeping the other requests alive."""

    started: float
    rows: int
    ended: float = 0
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

    def inputs(self) -> Values:
        if len(self.jobs) == 1:
            return self.jobs[0].inputs
        return merge(self.verdict, [job.inputs for job in self.jobs], self.length)

    def place_of(self, index: int) -> tuple[int, int, int]:
        job = self.jobs[index]
        start = sum(earlier.rows for earlier in self.jobs[:index])
        return start, start + job.rows, job.length


class Cost:
    """Run time for each byte of input, so that long rows count for more than short ones."""

    def __init__(self, seconds: float = 0, size: int = 0) -> None:
        self._per_byte = seconds / size if size else 0.0
        self._quickest = seconds

    def record(self, seconds: float, size: int) -> None:
        if size:
            self._per_byte += 0.3 * (seconds / size - self._per_byte) if self._per_byte else seconds / size
            self._quickest = min(seconds, self._quickest * 1.02 or seconds)

    def seconds(self, size: int) -> float:
        return max(self._quickest, self._per_byte * size)

    def batch_bytes(self) -> float:
        # A model that misses the target even alone may have a large fixed cost, which only merging reveals.
        target = max(LATENCY_TARGET_SECONDS, 2.5 * self._quickest)
        return min(MAX_BATCH_BYTES, target / self._per_byte) if self._per_byte else MAX_BATCH_BYTES
