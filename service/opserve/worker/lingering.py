"""Waiting for the next order without sleeping: waking an idle core takes longer than a small model's run."""

import ctypes
import os
import select
import socket
from time import monotonic

LINGER_SECONDS = 5e-4

_yield_core = ctypes.CDLL(None).sched_yield  # os.sched_yield would keep the GIL from the other lanes


def may_linger(cores: float) -> bool:
    """Other work gets the core first, so lingering is free, unless a quota or --threads rations CPU time."""
    return cores >= len(os.sched_getaffinity(0)) > 1


class Lingering:
    """Only while orders follow each other closely, so that light traffic costs no CPU."""

    def __init__(self, bell: socket.socket) -> None:
        self._poll = select.poll()
        self._poll.register(bell, select.POLLIN)
        self._is_worthwhile = False

    def wait(self) -> None:
        until = monotonic() + LINGER_SECONDS
        while self._is_worthwhile and monotonic() < until:
            if self._poll.poll(0):
                return
            _yield_core()
        self._poll.poll()
        self._is_worthwhile = monotonic() < until
