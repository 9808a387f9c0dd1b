"""Runs a worker's thread for the part of profiling that no request waits for."""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable

from opserve.worker.profiling.traffic import Traffic

_MOST_CHORES = 32
_MOST_REPEATS = 4  # each holds a copy of its inputs
# A repeat waits for a pause of the first length, and for the next one each time that it has had to give way.
_PAUSES = (0.05, 0.3, 2.0)

Repeat = Callable[[], bool]  # false if it gave way to a request

log = logging.getLogger(__name__)


class Background:
    """Chores are done at once, and repeats in a pause of the traffic. If too many wait, the oldest go."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._chores: deque[Callable[[], None]] = deque(maxlen=_MOST_CHORES)
        self._repeats: deque[Repeat] = deque(maxlen=_MOST_REPEATS)
        self._setbacks = 0
        self._wake = threading.Event()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    @property
    def has_repeats(self) -> bool:
        return bool(self._repeats)

    def do(self, chore: Callable[[], None]) -> None:
        self._chores.append(chore)
        self._start()

    def repeat(self, repeat: Repeat) -> None:
        self._repeats.append(repeat)
        self._start()

    def forget(self) -> None:
        self._chores.clear()
        self._repeats.clear()
        self._setbacks = 0

    def _start(self) -> None:
        self._wake.set()
        with self._starting, contextlib.suppress(RuntimeError):  # no thread can be had now; later, perhaps
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="profiles", daemon=True)
                thread.start()
                self._thread = thread

    def _work(self) -> None:
        while True:
            self._wake.clear()
            try:
                self._step()
            except Exception:
                log.exception("A sample for the timings was lost.")

    def _step(self) -> None:
        if self._chores:
            self._chores.popleft()()
        elif not self._repeats:
            self._wake.wait()
        elif (left := _PAUSES[self._setbacks] - self._traffic.paused_for()) > 0:
            self._wake.wait(left)
        elif (repeat := self._repeats.popleft())():
            self._setbacks = 0
        elif self._setbacks + 1 < len(_PAUSES):
            self._setbacks += 1
            self._repeats.append(repeat)
