"""Follows the memory of the versions that serve, and puts it in the terms of the policy, in the server."""

import asyncio
from collections.abc import Container, Mapping
from time import monotonic

from opserve.models.room import FILL, Holder, MemoryStatus, Use, Waiter
from opserve.models.states import State
from opserve.models.version import Version
from opserve.supervisor.handle import Worker
from opserve.supervisor.ledger import Claim, Ledger

CHECK_SECONDS = 0.2


class MemoryWatch:
    def __init__(self, ledger: Ledger, serving: Mapping[int, Version]) -> None:
        self._ledger, self._serving = ledger, serving
        self._checked = monotonic()
        self._were_active: set[Worker] = set()

    async def check(self) -> None:
        """Notices growth. Only a worker that runs can grow, so an idle server reads nothing."""
        ledger, active = self._ledger, self._active()
        self._checked = monotonic()
        changed, self._were_active = active | self._were_active, active
        for worker in changed:
            ledger.measure(worker)
            await asyncio.sleep(0)
        if changed:
            ledger.measure_base()
        if ledger.total > FILL * ledger.limit:
            ledger.notify()

    def status(self, preloads: Container[int | None]) -> MemoryStatus:
        """`preloads` has the ids of the versions that are loading unasked."""
        ledger = self._ledger
        ledger.measure_base()
        waiters = [
            Waiter(
                claim.id,
                claim.need.least,
                claim.need.expected,
                claim.since,
                claim.is_load,
                claim.version in preloads,
            )
            for claim in ledger.waiting.values()
            if not claim.answer.cancelled()
        ]
        if waiters:  # room is about to be given away
            for worker in self._active() | self._were_active:
                ledger.measure(worker)
        served = {each.runner.worker: each for each in self._serving.values() if each.runner}
        holders = [
            _holder(claim, served.get(claim.worker) if claim.worker else None)
            for claim in ledger.granted.values()
        ]
        return MemoryStatus(ledger.limit, ledger.base, ledger.buffers, holders, waiters)

    def _active(self) -> set[Worker]:
        runners = (version.runner for version in self._serving.values() if version.runner)
        return {
            runner.worker
            for runner in runners
            if runner.dispatcher.last_used >= self._checked or runner.scheduler.running
        }


def _holder(claim: Claim, version: Version | None) -> Holder:
    worker = claim.worker
    if worker and worker.is_killed:
        return Holder(claim.size, Use.ENDING, claim.since)
    if version is None or version.runner is None:
        return Holder(claim.size, Use.DRAINING if worker and worker.is_retired else Use.WORKING, claim.since)
    runner = version.runner
    is_busy = version.waiting_requests or version.state is State.RELOADING or runner.scheduler.has_callers
    use = Use.BUSY if is_busy else Use.IDLE
    return Holder(claim.size, use, claim.since, version.id, runner.dispatcher.last_used)
