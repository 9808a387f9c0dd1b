"""Finds the best batch size in the server, by trying twice and half as much while requests wait."""

import statistics

from opserve.inference.cost import Cost

_MAX_BYTES = 4 << 20  # past the caches, a larger batch is only slower
_FIRST_GUESS_SECONDS = 0.05
_LONG_SECONDS = 0.1  # a longer batch must be measurably faster to be worth the wait
_LONGEST_SECONDS = 0.5
_HANDOVER_SECONDS = 5e-5  # what each batch costs outside the runtime
_SAMPLES = 3
_GAIN, _CLEAR_GAIN = 1.04, 1.25
_REST = 32  # batches between searches
_MOST_MISSES = 8  # batches in a row that did not fill a size on trial


class BatchSize:
    """Sizes are bytes of input, and rates are bytes a second: rows a second, for rows of one length."""

    def __init__(self, cost: Cost) -> None:
        self._cost = cost
        self._best = self._current = 0.0  # 0 until a batch has been full
        self._best_rate = self._best_seconds = self._best_filled = 0.0
        self._steps: list[float] = []  # the factor on trial, and then those still to try
        self._rates: list[float] = []
        self._resting = self._misses = 0

    def limit(self) -> float:
        if self._current:
            return self._current
        # A model that is slow even alone may have a large fixed cost, which only merging reveals.
        seconds, per_byte = max(_FIRST_GUESS_SECONDS, 2.5 * self._cost.quickest), self._cost.per_byte
        return min(_MAX_BYTES, seconds / per_byte) if per_byte else _MAX_BYTES

    def record(self, limit: float, size: int, rows: int, seconds: float) -> None:
        """A batch that `limit` kept from being larger."""
        if not self._current:
            self._best = self._current = limit
        if limit != self._current:
            return
        self._misses = 0
        if self._resting:
            self._resting -= 1
            return
        self._rates.append(size / (seconds + _HANDOVER_SECONDS))
        rate = statistics.median(self._rates)
        if len(self._rates) < _SAMPLES and not (self._steps and rate > _CLEAR_GAIN * self._best_rate):
            return
        if not self._steps:
            self._adopt(rate, size, rows, seconds, [2, 0.5])
        elif self._is_better(rate):
            self._adopt(rate, size, rows, seconds, self._steps[:1])
        else:
            del self._steps[0]
        self._try_next()

    def record_unfilled(self) -> None:
        if self._steps:
            self._misses += 1
            if self._misses >= _MOST_MISSES:
                del self._steps[0]
                self._try_next()

    def _is_better(self, rate: float) -> bool:
        shortens_a_long_batch = self._steps[0] < 1 and self._best_seconds > _LONG_SECONDS
        return rate > self._best_rate * (0.98 if shortens_a_long_batch else _GAIN)

    def _adopt(self, rate: float, size: int, rows: int, seconds: float, steps: list[float]) -> None:
        self._best, self._best_rate, self._best_seconds = self._current, rate, seconds
        self._best_filled = max(self._best, size)  # one row may be larger than the limit
        may_grow = self._best_filled < _MAX_BYTES and seconds < max(
            _LONGEST_SECONDS, 2.5 * self._cost.quickest
        )
        self._steps = [step for step in steps if (may_grow if step > 1 else rows > 1)]

    def _try_next(self) -> None:
        self._rates.clear()
        self._misses = 0
        if self._steps:
            self._current = min(_MAX_BYTES, self._best_filled * self._steps[0])
        else:
            self._current, self._resting = self._best, _REST
