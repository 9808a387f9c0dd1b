"""Tells the server which requests cannot be answered in time, so that no work is spent on them."""

import statistics
from collections import deque

from opserve.errors import DeadlineExceeded, OpserveError, Unavailable
from opserve.inference.request import Request

_RUNS_TO_TRUST = 3
_MERGED_RUNS_TO_TRUST = 6  # the batch size needs a few runs to grow
_HANG_UPS_TO_TRUST = 3
_MARGIN = 1.15
_AS_GOOD_AS_PASSED_SECONDS = 0.002  # the timers are no finer


class Backlog:
    """How fast a queue drains. It errs towards hope, since a refusal cannot be taken back."""

    def __init__(self) -> None:
        self._runs: deque[tuple[float, float, float]] = deque(maxlen=8)
        self._per_run = self._per_request = self._per_byte = 0.0

    def record(self, seconds: float, requests: float, size: int, *, merges: bool) -> None:
        """A run that left others waiting, or that could have had no company."""
        self._runs.append((seconds, seconds / requests, seconds / (size or 1)))
        if len(self._runs) >= (_MERGED_RUNS_TO_TRUST if merges else _RUNS_TO_TRUST):
            middle = (len(self._runs) - 1) // 2
            self._per_run, self._per_request, self._per_byte = (
                sorted(column)[middle] for column in zip(*self._runs, strict=True)
            )

    def is_too_long(self, request: Request, count: float, size: float, instances: int) -> bool:
        """Whether that many requests, of that size in all, would take up its time."""
        spare = ((request.deadline - request.arrived) / _MARGIN - self._per_run) * instances
        # Whether the cost follows the number of requests or their size is not known.
        return count * self._per_request > spare and size * self._per_byte > spare


class HangUps:
    """How long callers wait before they hang up, which is a deadline that they did not state."""

    def __init__(self) -> None:
        self.holds_until = 0.0
        self.usual = self._longest = 0.0
        self._waits: deque[float] = deque(maxlen=16)

    def hung_up(self, request: Request, now: float) -> None:
        self._waits.append(now - request.began)
        if len(self._waits) >= _HANG_UPS_TO_TRUST:
            self.usual, self._longest = statistics.median(self._waits), max(self._waits)
            self.holds_until = now + 2 * self._longest

    def will_leave(self, request: Request, now: float, run_seconds: float = 0) -> bool:
        """A guess, so the request is only passed over. If it outstays the others by far, it is served."""
        return (
            now < self.holds_until and self.usual / 2 - run_seconds < now - request.began < 2 * self._longest
        )


def too_late(request: Request, now: float) -> OpserveError:
    allowed = request.deadline - request.began
    if request.deadline - now < _AS_GOOD_AS_PASSED_SECONDS:
        return deadline_exceeded(allowed)
    return Unavailable(
        f"The server has too much work to answer within {allowed * 1000:.0f} ms; "
        "try again shortly, raise timeout_ms, or add replicas.",
        code="overloaded",
    )


def waited_too_long(milliseconds: float) -> DeadlineExceeded:
    return DeadlineExceeded(
        f"The request waited in the queue for its limit of {milliseconds:g} ms; try again shortly, add "
        "replicas, or raise queue_timeout_ms (default_timeout_microseconds in a config.pbtxt)."
    )


def deadline_exceeded(seconds: float) -> DeadlineExceeded:
    return DeadlineExceeded(
        f"The request was not answered within its deadline of {seconds * 1000:.0f} ms; "
        "send less, or raise timeout_ms."
    )
