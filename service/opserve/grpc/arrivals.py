"""Hands the calls that arrive together to the scheduler together, so that they can share a batch.

grpcio takes in one call at a time, each slower than a small model runs. The scheduler would therefore never
see the calls that wait inside it, and would run every one alone.
"""

import asyncio
from time import monotonic

from opserve.inference.cores import LIGHT_SECONDS
from opserve.inference.entry import Inference
from opserve.inference.request import Request
from opserve.models.registry import Registry

_QUIET_TURNS = 24  # of the event loop, within which grpcio brings the next call if one is waiting
_LONGEST_SECONDS = 0.01


class Arrivals:
    def __init__(self, inference: Inference, registry: Registry) -> None:
        self._inference, self._registry = inference, registry
        self._loop = asyncio.get_running_loop()
        self._held: list[Request] = []
        self._turns_left = 0

    def submit(self, request: Request) -> None:
        """Behind a longer run, requests gather by themselves."""
        version = self._registry.running(request.model, request.number)
        if not (version and version.runner and 0 < version.runner.report.plan.run_seconds < LIGHT_SECONDS):
            self._inference.submit(request)
            return
        self._turns_left = _QUIET_TURNS
        if not self._held:
            self._loop.call_soon(self._wait, monotonic() + _LONGEST_SECONDS)
        self._held.append(request)

    def _wait(self, until: float) -> None:
        self._turns_left -= 1
        if self._turns_left and monotonic() < until:
            self._loop.call_soon(self._wait, until)
            return
        held, self._held = self._held, []
        for request in held:
            self._inference.submit(request)
