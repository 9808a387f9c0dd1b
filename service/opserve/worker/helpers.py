"""Changes how many threads of the runtime's pool may help with a worker's runs.

The runtime fixes a pool's size with its session, and a second session would be a second copy of the weights.
But a run does not wait for a helper that is busy, so a task that waits takes a helper out.
"""

import threading
from typing import Any

import onnxruntime

_Gate = tuple[threading.Event, int]  # and the thread that closed it


class Helpers:
    def __init__(self, session: onnxruntime.InferenceSession, count: int) -> None:
        # The public `run_async` insists on a real run. This one fails at once and calls back on a helper.
        self._run_async = session._sess.run_async
        self._count = count
        self._gates: list[threading.Event] = []
        self._lock = threading.Lock()

    def allow(self, count: int) -> None:
        """A helper that is in the middle of a node finishes its share first."""
        with self._lock:
            while len(self._gates) < self._count - count:
                self._gates.append(gate := threading.Event())
                self._run_async([], {}, _wait, (gate, threading.get_ident()), None)
            while self._gates and len(self._gates) > self._count - count:
                self._gates.pop().set()


def _wait(_outputs: Any, given: _Gate, _error: str) -> None:
    gate, asker = given
    if threading.get_ident() != asker:  # a pool whose queue is full runs the task on the spot
        gate.wait()
