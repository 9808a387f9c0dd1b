"""Decides when the server stops a run, so that a request that is stuck does not hold up its batch mates.

Nobody knows which request of a merged run is the stuck one. So all become suspects, and each gets a short
turn alone before any gets a long one.
"""

import math
from collections.abc import Iterable

from opserve.inference.batches import Batch
from opserve.inference.request import Request

LEAST_OVERDUE_SECONDS = 0.05
_TIME_TO_STOP_SECONDS = 0.1  # for a run that can stop, before its worker is killed

Retries = Iterable[list[Request]]


def stop_at(batch: Batch, retries: Retries, expected_seconds: float) -> float:
    """When the run is told to stop, which it can do only between nodes."""
    started, gone = batch.run.started, sum(request.done for request in batch.requests)
    if gone == len(batch.requests):
        return -math.inf
    overdue, deadline = (
        started + LEAST_OVERDUE_SECONDS + 4 * expected_seconds,
        _mates_deadline(batch, retries),
    )
    if deadline is not None and (gone or len(batch.requests) == 1):
        return overdue
    # It may only be slow, and then stopping it wastes the work. So it gets half of the time that there is.
    return math.inf if deadline is None else max(overdue, (started + deadline) / 2)


def kill_at(batch: Batch, retries: Retries, timeout_seconds: float) -> float:
    """When the worker of a run that has not stopped is killed. That is costly, so it is put off."""
    assert batch.stopped is not None
    latest = batch.run.started + timeout_seconds + _TIME_TO_STOP_SECONDS
    if (deadline := _mates_deadline(batch, retries)) is None:
        return latest
    return min(latest, batch.stopped + max(_TIME_TO_STOP_SECONDS, (deadline - batch.stopped) / 4))


def _mates_deadline(batch: Batch, retries: Retries) -> float | None:
    """The earliest among the requests that this run holds up, and that have shared a batch with it."""
    mates = batch.requests
    if len(mates) == 1:
        mates = [each for waiting in retries for each in waiting if each.is_suspect and mates[0].is_suspect]
    return min((mate.deadline for mate in mates if not mate.done), default=None)
