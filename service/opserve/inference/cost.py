"""Estimates in the server how long a run will take, from earlier runs and the size of their input."""

import math
from collections import deque

_RUNS_TO_TRUST = 3
_TRUSTED_FOR_RUNS = 40  # of their own length, so that a size which is being refused gets another try


class Cost:
    def __init__(self, seconds: float = 0, size: int = 0) -> None:
        self.per_byte = 0.0
        self.quickest = 0.0
        self._recent: deque[float] = deque(maxlen=4)
        self._smallest = math.inf
        self._by_size: dict[int, deque[tuple[float, int]]] = {}
        self._trusted_until: dict[int, float] = {}
        self._clock = 0.0  # the time of all runs so far
        self.record(seconds, size)

    def record(self, seconds: float, size: int) -> None:
        if size and seconds:
            self._recent.append(seconds / size)
            self.per_byte = min(self._recent)  # one run that was held up says nothing about the next
            self._smallest = min(self._smallest, size)
            self.quickest = min(seconds, max(self.quickest, self.per_byte * self._smallest))
            self._note(seconds, size)

    def record_stopped(self, seconds: float, size: int) -> None:
        """It would have taken longer still. Under overload, that may be all there is to learn from."""
        if size and seconds > self.least_seconds(size):
            self._note(seconds, size)

    def seconds(self, size: int) -> float:
        """Expected, if time is in proportion to size."""
        return max(self.quickest, self.per_byte * size)

    def least_seconds(self, size: int) -> float:
        """Does not assume that more input takes longer than was seen, since most of a cost may be fixed."""
        if not self._by_size:
            return 0
        wanted = _size_class(size)
        nearest = wanted if wanted in self._by_size else min(self._by_size, key=lambda c: abs(c - wanted))
        runs = sorted(self._by_size[nearest])
        seconds, measured_size = runs[(len(runs) - 1) // 2]
        seconds *= min(1, size / measured_size)
        if len(runs) >= _RUNS_TO_TRUST and self._clock < self._trusted_until[nearest]:
            return seconds
        return min(seconds, self.seconds(size))  # those runs may have been held up

    def _note(self, seconds: float, size: int) -> None:
        size_class = _size_class(size)
        if self._clock >= self._trusted_until.get(size_class, 0):
            self._by_size[size_class] = deque(maxlen=5)
        self._by_size[size_class].append((seconds, size))
        self._clock += seconds
        self._trusted_until[size_class] = self._clock + _TRUSTED_FOR_RUNS * seconds


def _size_class(size: int) -> int:
    """Two for each doubling."""
    return (size * size).bit_length()
