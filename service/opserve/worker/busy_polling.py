"""Keeps an instance's thread awake between batches that follow each other closely, in a worker."""

import ctypes
import select
import socket
from time import monotonic

from opserve.system.busy_polling import BUSY_POLL_SECONDS

_yield_core = ctypes.CDLL(None).sched_yield  # os.sched_yield would keep the GIL from the other instances


class BusyPoller:
    """Only while orders follow each other closely, so that light traffic costs no CPU."""

    def __init__(self, connection: socket.socket) -> None:
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._is_worthwhile = False

    def wait(self) -> None:
        until = monotonic() + BUSY_POLL_SECONDS
        while self._is_worthwhile and monotonic() < until:
            if self._poll.poll(0):
                return
            _yield_core()
        self._poll.poll()
        self._is_worthwhile = monotonic() < until
