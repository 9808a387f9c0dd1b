"""Decides which requests run together and when, and gives each exactly one result.

It has no clock, does no I/O and calls nobody: its owner tells it the time and collects what it has settled.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opserve.errors import DeadlineExceeded, OpserveError, TooLarge, Unavailable
from opserve.inference.batches import Batch, Cost, Job, Run, Split
from opserve.ipc.merging import Verdict, cut_inputs, cut_outputs, merge_key, misshapen_output
from opserve.settings import ModelSettings
from opserve.values import Values, size_in_bytes

MAX_QUEUE_BYTES = 256 << 20


class Scheduler:
    def __init__(
        self,
        verdict: Verdict,
        settings: ModelSettings,
        cost: Cost,
        row_input: str | None = None,
        max_output_bytes: int = 1 << 40,
    ) -> None:
        """`row_input` is the input whose first axis counts the rows of a request that runs alone.

        `max_output_bytes` is for a split request, whose outputs gather outside the worker and its limits.
        """
        self.verdict = verdict
        self.settings = settings
        self.cost = cost
        self.running: list[Batch] = []
        self.settled: list[Job] = []
        self.waiting = 0
        self._waiting_bytes = 0
        self._row_input = row_input
        self._max_output_bytes = max_output_bytes
        self._groups: dict[Hashable, deque[Job]] = {}  # served in turn
        self._retries: deque[list[Job]] = deque()

    @property
    def has_callers(self) -> bool:
        return any(self._live_jobs())

    def check_room(self, size: int) -> None:
        if self.waiting >= self.settings.max_queue or (
            self.waiting and self._waiting_bytes + size > MAX_QUEUE_BYTES
        ):
            raise Unavailable(
                f"The model's queue is full, with {self.waiting} requests; try again or add replicas.",
                code="queue_full",
            )

    def submit(self, job: Job) -> None:
        job.size = size_in_bytes(job.inputs.values())
        self.check_room(job.size)
        self._enqueue(job)

    def take(self, now: float) -> Batch | None:
        """The next batch for a free worker."""
        # A job that was present at a crash runs with no other, so that the next crash has one suspect.
        if self.running and self.running[0].jobs[0].crashes:
            return None
        while self._retries:
            jobs = [job for job in self._retries[0] if not job.done]
            if jobs and jobs[0].crashes and self.running:
                return None
            self._retries.popleft()
            if jobs:
                return self._start(jobs, now)
        for key, group in self._groups.items():
            if not self.settings.max_delay_ms or self._ready_at(group) <= now:
                jobs = self._draw(group)
                del self._groups[key]
                if group:
                    self._groups[key] = group
                return self._start(jobs, now)
        return None

    def finish(self, batch: Batch, outputs: Values, seconds: float) -> Verdict | None:
        """Gives a verdict that withdraws merging, if the outputs show that it was wrong."""
        self.running.remove(batch)
        self.cost.record(seconds, batch.size)
        verdict, run = self.verdict, batch.run
        if not batch.is_merged:
            self._settle(batch.jobs[0], outputs, run)
        elif batch.verdict is not verdict or not verdict.enabled:
            self._retry_whole_and_alone(batch)
        elif name := misshapen_output(verdict, outputs, run.rows, batch.length):
            self._retry_whole_and_alone(batch)
            if self.settings.batching == "auto":
                reason = f"Output {name!r} of a live batch did not have one row for each input row."
                return replace(verdict, enabled=False, reason=reason)
        else:
            stop = 0
            for job in batch.jobs:
                start, stop = stop, stop + job.rows
                self._settle(job, cut_outputs(verdict, outputs, start, stop, job.length), run)
        return None

    def fail(self, batch: Batch, error: OpserveError) -> None:
        """Halves the batch until the culprit is alone."""
        self.running.remove(batch)
        half = len(batch.jobs) // 2
        if half:
            self._retries.extendleft((batch.jobs[half:], batch.jobs[:half]))
        else:
            self._settle(batch.jobs[0], error, batch.run)

    def interrupt(self, batch: Batch) -> None:
        """The run was stopped through no fault of those who still wait for it."""
        self.running.remove(batch)
        self._retries.extendleft([job] for job in reversed(batch.jobs))

    def distrust(self, batch: Batch) -> None:
        """A check found that merging changed an answer."""
        self.running.remove(batch)
        self._retry_whole_and_alone(batch)

    def crash(self, error: OpserveError, tolerated: int = 0) -> None:
        """The worker died. A job fails if it was alone there and has seen `tolerated` crashes before."""
        jobs = [job for batch in self.running for job in batch.jobs]
        if len(jobs) == 1 and jobs[0].crashes >= tolerated:
            self._settle(jobs[0], error, self.running[0].run)
        for job in reversed(jobs):
            job.crashes += 1
            self._retries.appendleft([job])
        self.running.clear()

    def change_verdict(self, verdict: Verdict) -> None:
        self.verdict = verdict
        retries, self._retries = self._retries, deque()
        for jobs in retries:
            self._retries.extend([job] for job in jobs)
        for job in sorted(
            (job for group in self._groups.values() for job in group), key=lambda job: job.arrived
        ):
            self._dequeue(job)
            self._forget_parts(job)
            self._enqueue(job)

    def cancel(self, job: Job) -> None:
        job.done = True
        if job.queued:
            self._dequeue(job)
        self._forget_parts(job)

    def expire(self, now: float) -> float:
        """Fails the jobs whose deadline has passed, and gives the next time at which one may."""
        earliest = math.inf
        for job in list(self._live_jobs()):
            if job.deadline > now:
                earliest = min(earliest, job.deadline)
            else:
                self._settle(job, deadline_exceeded(job.deadline - job.began))
        return earliest

    def fail_all(self, error: OpserveError) -> None:
        for job in list(self._live_jobs()):
            self._settle(job, error)
        self._retries.clear()

    def next_ready(self) -> float:
        """When a batch that is waiting to fill should start."""
        return min(map(self._ready_at, self._groups.values()), default=math.inf)

    def stop_at(self, batch: Batch) -> float:
        """At once if all its callers have gone; if some have, once it is so overdue that they may be why."""
        gone = sum(job.done for job in batch.jobs)
        if gone == len(batch.jobs):
            return -math.inf
        return batch.run.started + 0.05 + 4 * self.cost.seconds(batch.size) if gone else math.inf

    def _live_jobs(self) -> Iterator[Job]:
        lists = (*self._groups.values(), *self._retries, *(batch.jobs for batch in self.running))
        return (job.whole or job for jobs in lists for job in jobs if not job.done)

    def _enqueue(self, job: Job) -> None:
        if self.verdict.enabled:
            job.key, job.rows, job.length = merge_key(self.verdict, job.inputs)
        else:
            job.key, job.length = None, 0
        if job.key is None:
            shape = getattr(job.inputs.get(self._row_input or ""), "shape", ())
            job.rows = shape[0] if shape else 1
        if (group := self._groups.get(job.key)) is None:
            group = self._groups[job.key] = deque()
        group.append(job)
        job.queued = True
        self.waiting += 1
        self._waiting_bytes += job.size

    def _dequeue(self, job: Job) -> None:
        group = self._groups[job.key]
        group.remove(job)
        if not group:
            del self._groups[job.key]
        self._leave_queue(job)

    def _leave_queue(self, job: Job) -> None:
        job.queued = False
        self.waiting -= 1
        self._waiting_bytes -= job.size

    def _row_limit(self, first: Job) -> int:
        return self.settings.max_batch_rows or max(
            1, int(self.cost.batch_bytes() * first.rows / (first.size or 1))
        )

    def _ready_at(self, group: deque[Job]) -> float:
        first = group[0]
        if first.key is None or sum(job.rows for job in group) >= self._row_limit(first):
            return -math.inf
        return first.arrived + self.settings.max_delay_ms / 1000

    def _draw(self, group: deque[Job]) -> list[Job]:
        first = group.popleft()
        room = self._row_limit(first) - first.rows
        if first.key is not None and (room < 0 or first.split):
            return [self._draw_part(first, group, room + first.rows)]
        jobs, size = [first], first.size
        while first.key is not None and group and (job := group[0]).rows <= room and not job.split:
            jobs.append(group.popleft())
            room -= job.rows
            size += job.size
            job.queued = False
        first.queued = False
        self.waiting -= len(jobs)
        self._waiting_bytes -= size
        return jobs

    def _draw_part(self, job: Job, group: deque[Job], limit: int) -> Job:
        split = job.split = job.split or Split()
        start, split.rows_given = split.rows_given, min(job.rows, split.rows_given + limit)
        part = Job()
        part.whole, part.outputs, part.length = job, job.outputs, job.length
        part.inputs = cut_inputs(self.verdict, job.inputs, start, split.rows_given, 0)
        part.rows = split.rows_given - start
        part.size = job.size * part.rows // job.rows
        part.wants_profile = job.wants_profile and not start
        split.parts.append(part)
        if split.rows_given < job.rows:
            group.append(job)  # behind the others, so that it does not hold them up
        else:
            self._leave_queue(job)
        return part

    def _start(self, jobs: list[Job], now: float) -> Batch:
        self.running.append(batch := Batch(jobs, self.verdict, now))
        return batch

    def _retry_whole_and_alone(self, batch: Batch) -> None:
        for job in reversed(batch.jobs):
            if not job.done:
                self._run_whole(job.whole or job)

    def _run_whole(self, job: Job) -> None:
        if job.queued:
            self._dequeue(job)
        self._forget_parts(job)
        self._retries.appendleft([job])

    def _forget_parts(self, job: Job) -> None:
        for part in job.split.parts if job.split else ():
            part.done, part.whole = True, None
        job.split = None

    def _settle(self, job: Job, result: Values | OpserveError, run: Run | None = None) -> None:
        if job.done:
            return
        job.result, job.run, job.done = result, run, True
        if job.queued or job.split:
            self.cancel(job)
        if job.whole is None:
            self.settled.append(job)
        elif isinstance(result, OpserveError):
            self._settle(job.whole, result, run)
        else:
            self._join(job.whole, job)

    def _join(self, job: Job, last: Job) -> None:
        assert job.split
        assert last.run
        job.split.rows_answered += last.rows
        job.split.output_bytes += last.run.output_bytes
        if job.split.output_bytes > self._max_output_bytes:
            self._settle(job, _outputs_too_large(self._max_output_bytes), last.run)
            return
        if job.split.rows_answered < job.rows:
            return
        parts = job.split.parts
        try:
            joined = {name: self._joined(name, [part.result for part in parts]) for name in job.outputs}
        except ValueError:  # the shape of an output depends on which rows it was given
            self._run_whole(job)
            return
        whole_run = parts[0].run
        assert whole_run
        whole_run.ended, whole_run.output_bytes = last.run.ended, size_in_bytes(joined.values())
        self._settle(job, joined, whole_run)

    def _joined(self, name: str, results: list[Any]) -> Any:
        pieces = [result[name] for result in results]
        if name in self.verdict.shared_outputs:
            return pieces[0]
        return (
            [row for piece in pieces for row in piece]
            if isinstance(pieces[0], list)
            else np.concatenate(pieces)
        )


def _outputs_too_large(limit: int) -> TooLarge:
    return TooLarge(
        f"The outputs of one request may take {limit >> 20} MiB; split the request or raise --max-body-mb."
    )


def deadline_exceeded(seconds: float) -> DeadlineExceeded:
    return DeadlineExceeded(
        f"The request was not answered within its deadline of {seconds * 1000:.0f} ms; "
        "send less, or raise timeout_ms."
    )
