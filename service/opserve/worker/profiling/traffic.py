"""Knows whether a worker is running requests, so that profiling can use the pauses and give way."""

import math
import time

import onnxruntime


class Traffic:
    """It needs no lock: each side announces itself first, and then looks for the other."""

    def __init__(self) -> None:
        self.repeat: onnxruntime.RunOptions | None = None  # of the run that is using a pause
        self._running: set[object] = set()
        self._last_ended = -math.inf

    @property
    def runs(self) -> int:
        return len(self._running)

    def begin(self, instance: object) -> None:
        self._running.add(instance)
        if (repeat := self.repeat) is not None:
            repeat.terminate = True

    def end(self, instance: object) -> float:
        self._last_ended = now = time.monotonic()
        self._running.discard(instance)
        return now

    def paused_for(self) -> float:
        return 0 if self._running else time.monotonic() - self._last_ended
