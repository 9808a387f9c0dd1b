"""Decides in the server how much time the profiler may add to a run."""

import itertools
import math

from opserve.inference.batches import Batch
from opserve.inference.request import Request
from opserve.inference.scheduler import Scheduler

# What a request that did not ask for timings may lose: the larger of these two.
MOST_SECONDS = 0.025
MOST_OF_A_RUN = 0.1
MOST_OF_THE_SPARE_TIME = 0.25  # for any request

_REMEMBERED_SECONDS = 10


class ProfilingTime:
    """It goes by the shortest timeout of late, since another such request may arrive during the run."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._shortest = math.inf
        self._forget_at = -math.inf

    def note(self, request: Request) -> None:
        timeout = request.deadline - request.began
        if timeout < self._shortest + 1e-6 or request.began > self._forget_at:  # 1e-6 is for rounding
            self._shortest, self._forget_at = timeout, request.deadline + _REMEMBERED_SECONDS

    def allowed(self, batch: Batch, now: float) -> float:
        first, cost, queue = batch.requests[0], self._scheduler.cost, self._scheduler.queue
        if first.crashes:
            return 0
        left = self._shortest - (now - (first.whole or first).began)
        if batch.wants_profile and self._all_ask(batch):
            return (left - cost.least_seconds(batch.size + queue.size)) * MOST_OF_THE_SPARE_TIME
        seconds, most = cost.seconds(batch.size + queue.size), MOST_SECONDS
        if seconds * MOST_OF_A_RUN > most:
            most = max(most, cost.least_seconds(batch.size) * MOST_OF_A_RUN)
        return min(most, (left - seconds) * MOST_OF_THE_SPARE_TIME)

    def _all_ask(self, batch: Batch) -> bool:
        held_up = itertools.chain(batch.requests, self._scheduler.queue, *self._scheduler.retries)
        return all(request.wants_profile for request in held_up)
