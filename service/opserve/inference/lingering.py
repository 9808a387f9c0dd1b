"""Keeps the event loop awake between one caller's quick requests, as worker/lingering.py does a lane."""

import asyncio
import os
from time import monotonic

from opserve.machine import cpu_allowance
from opserve.worker.lingering import LINGER_SECONDS, may_linger


class LingeringLoop:
    def __init__(self, cores: int) -> None:
        self._is_allowed = may_linger(min(cores, cpu_allowance()))
        self._until = 0.0
        self._is_awake = False

    def note_run(self, now: float) -> None:
        """A light run of one request starts. Only if the last was just now, so light traffic costs no CPU."""
        follows_closely, self._until = now < self._until, now + 2 * LINGER_SECONDS  # there, and back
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
