"""Keeps the server's event loop awake between one caller's quick requests."""

import asyncio
import os
from time import monotonic

from opserve.system.busy_polling import BUSY_POLL_SECONDS, may_busy_poll
from opserve.system.machine import cpu_allowance


class BusyLoop:
    def __init__(self, cores: int) -> None:
        self._is_allowed = may_busy_poll(min(cores, cpu_allowance()))
        self._until = 0.0
        self._is_awake = False

    def note_run(self, now: float) -> None:
        """A light run of one request starts. Only if the last was just now, so light traffic costs no CPU."""
        follows_closely, self._until = now < self._until, now + 2 * BUSY_POLL_SECONDS  # there, and back
        if follows_closely and self._is_allowed and not self._is_awake:
            self._is_awake = True
            loop = asyncio.get_running_loop()
            loop.call_soon(self._stay_awake, loop)

    def _stay_awake(self, loop: asyncio.AbstractEventLoop) -> None:
        """A loop that has a callback waiting looks at its sockets without sleeping."""
        self._is_awake = monotonic() < self._until
        if self._is_awake:
            os.sched_yield()
            loop.call_soon(self._stay_awake, loop)
