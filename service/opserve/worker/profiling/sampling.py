"""Decides which of a worker's runs to profile, so that profiling takes a fixed small share of the time."""

import statistics
from collections import deque

BUDGET = 0.005  # of the clock; the server then spends a little more on receiving each profile
FIRST_RUNS = 8

# After a pause, the budget of this many seconds may be spent at once.
_BURST_SECONDS = 2.0
_FIRST_GUESS = 0.001


class SamplingBudget:
    """Times are in seconds, from one monotonic clock. A race between threads costs one extra sample."""

    def __init__(self) -> None:
        self._costs: deque[float] = deque(maxlen=5)
        self._typical_cost = _FIRST_GUESS
        self.sharers = 1  # the models in use, which divide the budget so that their costs do not add up
        self.restart()

    def restart(self) -> None:
        self._free_runs = FIRST_RUNS
        self._paid_until = float("-inf")

    def due(self, now: float) -> bool:
        return now >= self._paid_until

    def spend(self, now: float) -> None:
        """A profiled run starts. Profiles that callers ask for build up no debt beyond their own."""
        if self._free_runs > 0:
            self._free_runs -= 1
        else:
            pause = self.sharers * self._typical_cost / BUDGET
            self._paid_until = min(max(self._paid_until, now - _BURST_SECONDS), now) + pause

    def record_cost(self, cost: float) -> None:
        """The median is used, so that one run that lost its core does not stop the sampling."""
        self._costs.append(cost)
        self._typical_cost = statistics.median(self._costs)

    def record_waste(self, now: float, cost: float) -> None:
        """A profiled run was given up, and is paid for in full."""
        self._free_runs = 0
        self._paid_until = now + cost / BUDGET
