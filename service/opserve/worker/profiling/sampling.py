"""Decides which of a worker's runs to profile, so that profiling takes a fixed small share of the time."""

import math
import statistics
from collections import deque

BUDGET = 0.005  # of the clock; the server then spends a little more on receiving each profile
FIRST_RUNS = 8

# After a pause, the budget of this many seconds may be spent at once.
_BURST_SECONDS = 2.0
_FIRST_GUESS = 0.001

_SECONDS_A_PROFILE = 0.001
_SECONDS_A_NODE = 40e-6  # a guess on the high side, until it has been measured
_NODES_TO_MEASURE = 100  # with fewer, the fixed cost is most of what there is to see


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
            earliest = min(max(self._paid_until, now - _BURST_SECONDS), now)
            self._paid_until = max(self._paid_until, earliest + pause)

    def record_cost(self, cost: float) -> None:
        """The median is used, so that one run that lost its core does not stop the sampling."""
        self._costs.append(cost)
        self._typical_cost = statistics.median(self._costs)

    def record_waste(self, now: float, cost: float) -> None:
        """A profiled run was given up, and is paid for in full."""
        self._free_runs = 0
        self._paid_until = now + cost / BUDGET


class Novelty:
    """Notices runs unlike any that was sampled, which the budget alone might never reach.

    Runs are alike if their sizes, and their times, are within a factor of about 4.
    """

    def __init__(self) -> None:
        self.last_seconds = math.inf
        self.restart()

    def restart(self) -> None:
        self._sizes: set[int] = set()
        self._times: set[int] = set()
        self._has_new_time = False

    def wants(self, size: int) -> bool:
        return self._has_new_time or size.bit_length() >> 1 not in self._sizes

    def sampled(self, size: int) -> None:
        self._has_new_time = False
        self._sizes.add(size.bit_length() >> 1)

    def ran(self, seconds: float, *, is_sampled: bool = False) -> None:
        """A time is known only afterwards, so a new one gets the run after it sampled."""
        self.last_seconds = seconds
        if (kind := int(seconds * 1e6).bit_length() >> 1) not in self._times:
            self._times.add(kind)
            self._has_new_time |= not is_sampled


class Overhead:
    """Predicts what the profiler adds to a run in which each node is executed once."""

    def __init__(self, nodes: int) -> None:
        self._nodes = nodes
        self._least = math.inf
        self._per_node: deque[float] = deque([_SECONDS_A_NODE], maxlen=5)
        self.seconds = _SECONDS_A_PROFILE + nodes * _SECONDS_A_NODE

    def record(self, seconds: float, executions: int) -> None:
        """Runs that lost their core count for little, or nothing would be profiled to correct them."""
        if executions >= _NODES_TO_MEASURE:
            self._per_node.append(seconds / executions)
            self._least = min(self._least, seconds / executions)
            per_node = min(statistics.median_low(self._per_node), 2 * self._least)
            self.seconds = _SECONDS_A_PROFILE + self._nodes * per_node
