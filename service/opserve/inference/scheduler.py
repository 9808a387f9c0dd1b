"""Decides in the server which requests run together and when, and gives each exactly one result.

It has no clock, does no I/O and calls nobody: its owner tells it the time and collects what it has settled.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from opserve.codecs._compiled import size_in_bytes
from opserve.codecs.values import Allocate, Values, private_bytes
from opserve.errors import OpserveError, TooLarge, Unavailable
from opserve.inference import stuck_runs
from opserve.inference.batch_size import BatchSize
from opserve.inference.batches import Batch
from opserve.inference.cost import Cost
from opserve.inference.overload import Backlog, HangUps, deadline_exceeded, too_late, waited_too_long
from opserve.inference.queue import Queue
from opserve.inference.request import Request, Run
from opserve.inference.splits import TOKEN_BYTES, has_mixed_lengths, new_split, text_key
from opserve.ipc.merging import Verdict, check_tied, cut_outputs, merge_key, misshapen_output
from opserve.settings import ModelSettings

MAX_QUEUE_BYTES = 256 << 20
_RUN_MARGIN = 1.1


class Scheduler:
    def __init__(
        self,
        verdict: Verdict,
        settings: ModelSettings,
        cost: Cost,
        row_input: str | None = None,
        max_output_bytes: int = 1 << 40,
        *,
        sheds: bool = False,
        instances: int = 1,
    ) -> None:
        """`row_input` is the input whose first axis counts the rows of a request that runs alone.

        `max_output_bytes` is for a split request, whose outputs gather outside the worker and its limits.
        If it `sheds`, it refuses what the measured cost says cannot be answered in time.
        """
        self.verdict = verdict
        self.settings = settings
        self.cost = cost
        self.allocate: Allocate = private_bytes
        self.hang_ups = HangUps()
        self.queue = Queue()
        self.retries: deque[list[Request]] = deque()
        self.running: list[Batch] = []
        self.settled: list[Request] = []
        self._row_input = row_input
        self._max_output_bytes = max_output_bytes
        self._sheds = sheds
        self._instances = instances
        self._batch_size = BatchSize(cost)
        self._backlog = Backlog()

    @property
    def waiting(self) -> int:
        return self.queue.count

    @property
    def has_callers(self) -> bool:
        return any(self._live_requests())

    def check_room(self, size: int) -> None:
        queue = self.queue
        if queue.count >= self.settings.max_queue or (queue.count and queue.size + size > MAX_QUEUE_BYTES):
            raise Unavailable(
                f"The model's queue is full, with {queue.count} requests; try again or add replicas.",
                code="queue_full",
            )

    def submit(self, request: Request) -> None:
        tokens, queue = request.tokens, self.queue
        request.size = TOKEN_BYTES * sum(tokens.counts) if tokens else size_in_bytes(request.inputs)
        self._classify(request)
        if request.key is None and self.verdict.tied_inputs:
            check_tied(self.verdict, request.inputs)
        if queue.count:
            self.check_room(request.size)
            if self._sheds and self._would_be_late(request):
                raise too_late(request, request.arrived)
        queue.add(request)

    def refuse(self, request: Request, error: OpserveError) -> None:
        self._settle(request, error)

    def take(self, now: float) -> Batch | None:
        """The next batch for a free worker."""
        # A request that was present at a crash runs with no other, so that the next crash has one suspect.
        if self.running and self.running[0].requests[0].crashes:
            return None
        while self.retries:
            requests = [request for request in self.retries[0] if not request.done]
            if requests and requests[0].crashes and self.running:
                return None
            self.retries.popleft()
            if requests:
                return self._start(requests, now)
        while group := self._next_group(now):
            if batch := self._draw(group, now):
                return batch
        return None

    def finish(self, batch: Batch, outputs: Values, seconds: float) -> Verdict | None:
        """Gives a verdict that withdraws merging, if the outputs show that it was wrong."""
        self.running.remove(batch)
        self._learn(batch, seconds)
        verdict, run = self.verdict, batch.run
        if not batch.is_merged:
            self._settle(batch.requests[0], outputs, run)
        elif batch.verdict is not verdict or not verdict.enabled:
            self._retry_whole_and_alone(batch)
        elif name := misshapen_output(verdict, outputs, run.rows, batch.length):
            self._retry_whole_and_alone(batch)
            if self.settings.batching == "auto":
                reason = f"Output {name!r} of a live batch did not have one row for each input row."
                return replace(verdict, enabled=False, reason=reason)
        else:
            stop = 0
            for request in batch.requests:
                start, stop = stop, stop + request.rows
                self._settle(request, cut_outputs(verdict, outputs, start, stop, request.length), run)
        return None

    def fail(self, batch: Batch, error: OpserveError) -> None:
        """Halves the batch until the culprit is alone."""
        self.running.remove(batch)
        half = len(batch.requests) // 2
        if batch.is_merged and batch.verdict is not self.verdict:  # its halves may no longer be mergeable
            self._retry_whole_and_alone(batch)
        elif half:
            self.retries.extendleft((batch.requests[half:], batch.requests[:half]))
        else:
            self._settle(batch.requests[0], error, batch.run)

    def interrupt(self, batch: Batch) -> None:
        """The run was stopped, or its worker killed. Those who still wait for it run again, singly."""
        self.running.remove(batch)
        first, was_stopped = batch.requests[0], batch.stopped is not None
        if was_stopped and len(batch.requests) == 1:  # it has had its short turn
            first.is_suspect = False
            self.retries.append([first])
            return
        for request in reversed(batch.requests):
            request.is_suspect |= was_stopped
            self.retries.appendleft([request])

    def distrust(self, batch: Batch) -> None:
        """A check found that merging changed an answer."""
        self.running.remove(batch)
        self._retry_whole_and_alone(batch)

    def crash(self, error: OpserveError, tolerated: int = 0) -> None:
        """The worker died. A request fails if it was alone there and has seen `tolerated` crashes before."""
        requests = [request for batch in self.running for request in batch.requests]
        if len(requests) == 1 and requests[0].crashes >= tolerated:
            self._settle(requests[0], error, self.running[0].run)
        for request in reversed(requests):
            request.crashes += 1
            self.retries.appendleft([request])
        self.running.clear()

    def change_verdict(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self.retries = deque([request] for requests in self.retries for request in requests)
        for request in sorted(self.queue, key=lambda request: request.arrived):
            self._withdraw(request)
            self._classify(request)
            self.queue.add(request)

    def cancel(self, request: Request) -> None:
        request.done = True
        self._withdraw(request)

    def expire(self, now: float) -> float:
        """Fails the requests whose deadline has passed, and gives the next time at which one may."""
        earliest = math.inf
        for request in list(self._live_requests()):
            if request.deadline > now:
                earliest = min(earliest, request.deadline)
            else:
                self._settle(request, deadline_exceeded(request.deadline - request.began))
        if limit := self.settings.queue_timeout_ms:
            for request in [request for request in self.queue if not request.split]:
                if (moment := request.arrived + limit / 1000) > now:
                    earliest = min(earliest, moment)
                else:
                    self._settle(request, waited_too_long(limit))
        return earliest

    def fail_all(self, error: OpserveError) -> None:
        for request in list(self._live_requests()):
            self._settle(request, error)
        self.retries.clear()

    def next_ready(self) -> float:
        """When a batch that is waiting to fill should start."""
        return min(map(self._ready_at, self.queue.groups.values()), default=math.inf)

    def next_seconds(self) -> float:
        """About how long the next batch will take."""
        return self.cost.seconds(int(min(self.queue.size, self._batch_size.limit())))

    def stop_at(self, batch: Batch) -> float:
        return stuck_runs.stop_at(batch, self.retries, self.cost.seconds(batch.size))

    def kill_at(self, batch: Batch) -> float:
        return stuck_runs.kill_at(batch, self.retries, self.settings.timeout_ms / 1000)

    def _live_requests(self) -> Iterator[Request]:
        lists: tuple[Iterable[Request], ...]
        lists = (self.queue, *self.retries, *(batch.requests for batch in self.running))
        return (each.whole or each for requests in lists for each in requests if not each.done)

    def _classify(self, request: Request) -> None:
        if self.verdict.enabled:
            request.key, request.rows, request.length = merge_key(self.verdict, request.inputs)
            if request.tokens and request.key is not None:
                request.key = text_key(request)
        else:
            request.key, request.length = None, 0
        if request.key is None:
            shape = getattr(request.inputs.get(self._row_input or ""), "shape", ())
            request.rows = shape[0] if shape else 1

    def _would_be_late(self, request: Request) -> bool:
        queue, instances, is_too_long = self.queue, len(self.running) or 1, self._backlog.is_too_long
        if not is_too_long(request, queue.count + 1, queue.size + request.size, instances):  # quicker to tell
            return False
        rows = math.inf if request.key is None else self._row_limit(request, math.inf)[0]
        count, size = queue.ahead_of(request.key, max(rows, request.rows))
        if count and request.rows > rows:  # it takes several runs itself
            count, size = count + 1, size + request.size
        return is_too_long(request, count, size, instances)

    def _withdraw(self, request: Request) -> None:
        if request.queued:
            self.queue.remove(request)
        for part in request.split.parts if request.split else ():
            part.done, part.whole = True, None
        request.split = None

    def _next_group(self, now: float) -> deque[Request] | None:
        groups = self.queue.groups.values()
        for group in self.queue.in_order():
            if not self.settings.max_delay_ms or self._ready_at(group) <= now:
                if now < self.hang_ups.holds_until and self._will_leave(group[-1], now):
                    return max(groups, key=lambda other: other[-1].began)
                return group
        return None

    def _will_leave(self, request: Request, now: float) -> bool:
        return self.hang_ups.will_leave(request, now, self.cost.least_seconds(request.size))

    def _ready_at(self, group: deque[Request]) -> float:
        first = group[0]
        if first.key is None or sum(request.rows for request in group) >= self._row_limit(first, math.inf)[0]:
            return -math.inf
        # Waiting for company must not be what makes a request wait too long.
        delay_ms = min(self.settings.max_delay_ms, (self.settings.queue_timeout_ms or math.inf) / 2)
        return first.arrived + delay_ms / 1000

    def _row_limit(self, first: Request, allowed_seconds: float) -> tuple[int, float]:
        """The rows of a batch, and the measured batch size if that is what decided."""
        if self.settings.max_batch_rows:
            return self.settings.max_batch_rows, 0
        limit, row_bytes = self._batch_size.limit(), (first.size or 1) / first.rows
        rows = max(1, int(limit / row_bytes))
        # Callers in a hurry need short batches, but not so short that a fixed cost is all there is.
        longest = max(allowed_seconds / 3, 1.5 * self.cost.quickest)
        may_fill = first.rows > 1 or self.queue.count > 1
        if may_fill and (seconds := self.cost.least_seconds(int(rows * row_bytes))) > longest:
            return max(1, int(rows * longest / seconds)), 0
        return rows, limit

    def _draw(self, group: deque[Request], now: float) -> Batch | None:
        """None if it refused a request instead."""
        first, fresh = group[0], None
        if now < self.hang_ups.holds_until and self._will_leave(first, now):
            first, fresh = group[-1], now - self.hang_ups.usual / 2
        allowed = first.deadline - first.began if fresh is None else self.hang_ups.usual
        rows, limit = (first.rows, 0) if first.key is None else self._row_limit(first, allowed)
        due, turns = -math.inf, 1
        if is_split := _needs_split(first, rows):
            first = self._next_to_split(first, rows, now)
            turns = math.ceil(_rows_left(first) / rows / self._instances)
        if self._sheds and (self.queue.count > 1 or self.running):
            share = min(len(group), rows / first.rows) if first.key is not None else 1
            due = now + _RUN_MARGIN * turns * self.cost.least_seconds(int(first.size * share))
            if first.deadline < due and any(other is not first for other in self._live_requests()):
                self._settle(first, too_late(first, now))
                return None
        drawn = (
            [self._draw_part(first, rows, now)] if is_split else self.queue.draw(first.key, rows, due, fresh)
        )
        batch = self._start(drawn, now)
        batch.left_backlog = first.key is None or self.queue.count > 0
        if batch.run.rows + first.rows > rows and (batch.run.rows == rows or first.key in self.queue.groups):
            # A part of a request's texts may have ended early, to save padding.
            batch.full_at = limit if first.tokens is None or 2 * batch.size > limit else 0
        return batch

    def _next_to_split(self, first: Request, rows: int, now: float) -> Request:
        """The large request that is nearest its end gets this turn. With equal shares, all would be late."""

        def rank(request: Request) -> tuple[bool, int, float]:
            return not request.split and self._will_leave(request, now), _rows_left(request), request.began

        self.queue.remove(first)
        self.queue.add(first)
        return min((each for each in self.queue.groups[first.key] if _needs_split(each, rows)), key=rank)

    def _draw_part(self, request: Request, rows: int, now: float) -> Request:
        self.queue.remove(request)
        split = request.split = request.split or new_split(
            request, self.verdict, self.allocate, self._max_output_bytes
        )
        part, split.last_turn = split.cut(request, rows, bool(self.settings.max_batch_rows)), now
        if split.rows_given < request.rows:
            self.queue.add(request)  # behind the others, so that it does not hold them up
        self.queue.end_turn(request.key)
        return part

    def _start(self, requests: list[Request], now: float) -> Batch:
        self.running.append(batch := Batch(requests, self.verdict, now))
        return batch

    def _learn(self, batch: Batch, seconds: float) -> None:
        self.cost.record(seconds, batch.size)
        if batch.full_at:
            self._batch_size.record(batch.full_at, batch.size, batch.run.rows, seconds)
        else:
            self._batch_size.record_unfilled()
        if batch.left_backlog:
            first = batch.requests[0]
            requests = first.rows / first.whole.rows if first.whole else len(batch.requests)
            self._backlog.record(seconds, requests, batch.size, merges=self.verdict.enabled)

    def _retry_whole_and_alone(self, batch: Batch) -> None:
        for request in reversed(batch.requests):
            if not request.done:
                self._run_whole(request.whole or request)

    def _run_whole(self, request: Request) -> None:
        self._withdraw(request)
        self.retries.appendleft([request])

    def _settle(self, request: Request, result: Values | OpserveError, run: Run | None = None) -> None:
        if request.done:
            return
        request.result, request.run, request.done = result, run, True
        if request.queued or request.split:
            self._withdraw(request)
        if request.whole is None:
            self.settled.append(request)
        elif isinstance(result, OpserveError):
            self._settle(request.whole, result, run)
        else:
            self._join(request.whole, request, result)

    def _join(self, request: Request, part: Request, outputs: Values) -> None:
        split, part.result = request.split, None
        assert split
        assert part.run
        if not split.join(part, outputs):
            if split.is_too_large:
                self._settle(request, _outputs_too_large(self._max_output_bytes), part.run)
            else:
                self._run_whole(request)
        elif split.rows_answered == request.rows:
            run = split.parts[0].run
            assert run
            run.ended, run.output_bytes = part.run.ended, split.output_bytes
            self._settle(request, split.whole_outputs(), run)


def _needs_split(request: Request, rows: int) -> bool:
    return (
        request.rows > rows
        or request.split is not None
        or (request.tokens is not None and has_mixed_lengths(request))
    )


def _rows_left(request: Request) -> int:
    return request.rows - request.split.rows_given if request.split else request.rows


def _outputs_too_large(limit: int) -> TooLarge:
    return TooLarge(
        f"The outputs of one request may take {limit >> 20} MiB; split the request or raise --max-body-mb."
    )
