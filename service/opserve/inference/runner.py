"""Keeps one model version running: feeds its worker from the scheduler, and replaces a worker that dies."""

import asyncio
import logging
import math
import signal
from collections.abc import Awaitable, Callable
from dataclasses import replace
from time import monotonic
from typing import Any

import numpy as np

from opserve.errors import OpserveError, Unavailable, WorkerDied
from opserve.inference.batches import Batch, Cost, Job
from opserve.inference.scheduler import Scheduler
from opserve.inference.statistics import Statistics
from opserve.ipc.mailbox import Mailbox, join_on_sending
from opserve.ipc.merging import Verdict
from opserve.ipc.messages import Plan, RestartSampling, StopRun, TrialsBegin
from opserve.run_profile import RunProfile
from opserve.settings import ModelSettings
from opserve.supervisor.handle import Worker, describe_exit
from opserve.supervisor.workshop import Loaded
from opserve.values import size_in_bytes

Relaunch = Callable[[ModelSettings, Plan], Awaitable[Loaded]]

_LONGEST_BACKOFF_SECONDS = 30
_TIME_TO_STOP_SECONDS = 0.1  # for a run that can stop, before its worker is killed
_SIGNALS_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM)

log = logging.getLogger(__name__)


class _Lane:
    def __init__(self, index: int, mailbox: Mailbox) -> None:
        self.index = index
        self.mailbox = mailbox
        self.batch: Batch | None = None
        self.number = 0


class Runner:
    def __init__(
        self, loaded: Loaded, relaunch: Relaunch, statistics: Statistics, labels: dict[str, Any]
    ) -> None:
        """`labels` name the model version in the log."""
        self.report = loaded.report
        self.worker_settings = loaded.settings
        self.last_used = monotonic()
        self.fault: OpserveError | None = None  # why the worker could not be replaced
        plan = loaded.report.plan
        free = (p.name for p in self.report.signature.inputs if p.shape and type(p.shape[0]) is not int)
        cost, capacity = Cost(plan.run_seconds, plan.run_bytes), loaded.worker.lanes[0].capacity
        self.scheduler = Scheduler(plan.verdict, loaded.settings, cost, next(free, None), capacity)
        self._relaunch = relaunch
        self._statistics = statistics
        self._labels = labels
        self._loop = asyncio.get_running_loop()
        self._lanes: list[_Lane] = []
        self._free: list[_Lane] = []
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._has_company = False  # whether requests overlapped when a run last ended
        self._gathering = False
        self._retiring = False
        self._killed = False
        self._probing = False  # the worker is merging the first requests, to decide a pending verdict
        self._attach(loaded.worker)
        self.life = asyncio.create_task(self._live())

    def submit(self, request: Job) -> None:
        if self.fault:
            raise Unavailable(
                f"The model's worker could not be restarted: {self.fault.message}", code="not_ready"
            )
        self.scheduler.submit(request)
        self.last_used = request.arrived
        if request.deadline < self._timer_at:
            self._wake_at(request.deadline)
        if not self._free or self._gathering:
            return
        if self._has_company:  # others are probably arriving in this same turn of the event loop
            self._gathering = True
            self._loop.call_soon(self._end_gathering)
        else:
            self._advance(request.arrived)

    def cancel(self, request: Job) -> None:
        self.scheduler.cancel(request)
        self._stop_needless_runs(now := monotonic())
        self._advance(now)

    def retire(self) -> None:
        """Answers what it has accepted, and then ends."""
        self._retiring = True
        self._advance(monotonic())

    def restart_sampling(self) -> None:
        self.worker.send(RestartSampling())

    def _attach(self, worker: Worker) -> None:
        self.worker = worker
        self._killed = self._probing = False
        self._lanes = [_Lane(index, mailbox) for index, mailbox in enumerate(worker.lanes)]
        self._free = self._lanes[::-1]
        for lane in self._lanes:
            self._loop.add_reader(lane.mailbox.bell.fileno(), self._hear_lane, lane)

    def _detach(self) -> None:
        for lane in self._lanes:
            self._loop.remove_reader(lane.mailbox.bell.fileno())
        self._lanes, self._free = [], []
        self.worker.discard()

    async def _live(self) -> None:
        try:
            while True:
                status = await self.worker.relay(self._hear_worker)
                self._detach()
                self._blame(status)
                await self._replace_worker()
        finally:
            self._detach()
            if self._timer:
                self._timer.cancel()

    def _blame(self, status: int) -> None:
        self._statistics.restarts += 1
        how = describe_exit(status)
        if self._probing:  # the same probe would end the next worker too
            reason = f"In a probe, the worker ended with {how}."
            self._change_verdict(replace(self.scheduler.verdict, pending=False, reason=reason))
        if self._killed or self._probing:
            for batch in list(self.scheduler.running):
                self.scheduler.interrupt(batch)
        else:
            log.warning("The worker ended with %s, and is being restarted.", how, extra=self._labels)
            error = WorkerDied(
                f"The model's worker ended with {how} on this request; check the input for what "
                "the model cannot handle, such as an empty batch."
            )
            # Somebody may have killed the worker while an innocent request was in it.
            self.scheduler.crash(error, tolerated=int(status in _SIGNALS_FROM_OUTSIDE))
        self._advance(monotonic())

    async def _replace_worker(self) -> None:
        pause = 0.25
        while True:
            try:
                plan = replace(self.report.plan, verdict=self.scheduler.verdict)
                loaded = await self._relaunch(self.worker_settings, plan)
                break
            except OpserveError as error:
                log.error("The worker could not be restarted: %s", error.message, extra=self._labels)
                if pause > 0.25:  # one failure may be another kill, which those who wait need not notice
                    self.fault = error
                    self.scheduler.fail_all(Unavailable(error.message, code="not_ready"))
                    self._advance(monotonic())
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_BACKOFF_SECONDS)
        self.fault = None
        self._attach(loaded.worker)
        self._advance(monotonic())

    def _end_gathering(self) -> None:
        self._gathering = False
        self._advance(monotonic())

    def _advance(self, now: float) -> None:
        """Starts runs before it answers, so that the worker is busy while replies are written."""
        scheduler = self.scheduler
        while self._free and (batch := scheduler.take(now)):
            self._dispatch(batch)
        if self._free and scheduler.waiting and scheduler.settings.max_delay_ms:
            self._wake_at(scheduler.next_ready())
        if scheduler.settled:
            settled, scheduler.settled = scheduler.settled, []
            for request in settled:
                request.deliver()
        if self._retiring and not scheduler.has_callers:
            self.life.cancel()
            self._detach()

    def _dispatch(self, batch: Batch) -> None:
        lane = self._free[-1]
        lane.number += 1
        order = lane.number, batch.outputs, batch.wants_profile, batch.sample_places(lane.number)
        try:
            lane.mailbox.send(order, batch.inputs(join_on_sending))
        except OpserveError as error:
            self.scheduler.fail(batch, error)
            return
        except OSError:  # the worker has died, which `_live` is about to hear
            self.scheduler.interrupt(batch)
            self._free.clear()
            return
        lane.batch = batch
        self._free.pop()

    def _hear_lane(self, lane: _Lane) -> None:
        try:
            (failure, seconds, profile), outputs = lane.mailbox.receive()
        except EOFError:
            self._loop.remove_reader(lane.mailbox.bell.fileno())
            self._free.clear()
            return
        batch, lane.batch = lane.batch, None
        assert batch
        batch.run.ended = now = monotonic()
        if failure is None:
            self._statistics.ran(batch.run.rows, seconds)
            if profile:
                batch.run.profile = profile
                self._statistics.nodes.add(profile)
            kept = {name: v.copy() if type(v) is np.ndarray else v for name, v in outputs.items()}
            batch.run.output_bytes = size_in_bytes(kept.values())
            if withdrawn := self.scheduler.finish(batch, kept, seconds):
                self._change_verdict(withdrawn)
        elif isinstance(failure, Verdict):
            self.scheduler.distrust(batch)
            self._change_verdict(failure)
        elif failure is True:
            self.scheduler.interrupt(batch)
        else:
            self.scheduler.fail(batch, failure)
        self._has_company = len(batch.jobs) > 1 or self.scheduler.waiting > 0
        lane.mailbox.trim()
        if not self._killed:
            self._free.append(lane)
        self._advance(now)

    def _hear_worker(self, message: RunProfile | TrialsBegin | Verdict) -> None:
        if isinstance(message, RunProfile):
            self._statistics.nodes.add(message)
        elif isinstance(message, TrialsBegin):
            self._probing = True
        else:
            self._probing = False
            self._change_verdict(message)
            self._advance(monotonic())

    def _change_verdict(self, verdict: Verdict) -> None:
        current = self.scheduler.verdict
        if current.enabled or current.pending:  # a refusal is final, whatever another lane reports later
            state = "on, without padding" if verdict.enabled else "off"
            log.warning("Batching is now %s. %s", state, verdict.reason, extra=self._labels)
            self.scheduler.change_verdict(verdict)
            self.worker.send(verdict)

    def _wake_at(self, moment: float) -> None:
        if moment < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = moment
            self._timer = self._loop.call_later(max(moment - monotonic(), 0.001), self._wake)

    def _wake(self) -> None:
        self._timer_at, now = math.inf, monotonic()
        self._wake_at(self.scheduler.expire(now))
        self._stop_needless_runs(now)
        self._advance(now)

    def _stop_needless_runs(self, now: float) -> None:
        """A run stops only between nodes. A worker stuck inside one is killed at the model's deadline."""
        for lane in self._lanes:
            if (batch := lane.batch) is None:
                continue
            if not batch.abandoned:
                if now < (stop_at := self.scheduler.stop_at(batch)):
                    self._wake_at(stop_at)
                    continue
                batch.abandoned = True
                self.worker.send(StopRun(lane.index, lane.number))
            if not self._killed:
                kill_at = (
                    batch.run.started + self.scheduler.settings.timeout_ms / 1000 + _TIME_TO_STOP_SECONDS
                )
                if now < kill_at:
                    self._wake_at(kill_at)
                else:
                    log.warning(
                        "A run is stuck past the deadline, so its worker is restarted.", extra=self._labels
                    )
                    self._killed = True
                    self._free.clear()
                    self.worker.kill()
