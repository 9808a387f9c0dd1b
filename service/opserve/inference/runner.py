"""Ties a version's scheduler in the server to its worker, and restarts that worker if it dies."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable
from dataclasses import replace
from time import monotonic
from typing import Any

from opserve.codecs.values import Array, private_bytes
from opserve.errors import OpserveError, Unavailable, WorkerDied
from opserve.inference.cores import Cores
from opserve.inference.cost import Cost
from opserve.inference.dispatch import Dispatcher
from opserve.inference.scheduler import Scheduler
from opserve.inference.statistics import Statistics
from opserve.inference.token_counts import TokenCounter
from opserve.ipc.merging import Verdict
from opserve.ipc.messages import Plan, RestartSampling, ShareSampling, TokenCounts, ToServer, TrialsBegin
from opserve.ipc.run_profile import RunProfile
from opserve.settings import ModelSettings
from opserve.supervisor.handle import Worker, describe_exit
from opserve.supervisor.supervisor import Loaded

Relaunch = Callable[[ModelSettings, Plan], Awaitable[Loaded]]

_SECOND_TRY_SECONDS = 0.25
_SIGNALS_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM)

log = logging.getLogger(__name__)


class Runner:
    def __init__(
        self, loaded: Loaded, relaunch: Relaunch, cores: Cores, statistics: Statistics, labels: dict[str, Any]
    ) -> None:
        """`labels` name the model version in the log."""
        self.report = loaded.report
        self.worker_settings = loaded.settings
        self.statistics = statistics
        self.labels = labels
        plan = loaded.report.plan
        free = (p.name for p in self.report.signature.inputs if p.shape and type(p.shape[0]) is not int)
        cost, capacity = Cost(plan.run_seconds, plan.run_bytes), loaded.worker.mailboxes[0].capacity
        self.scheduler = Scheduler(
            plan.verdict,
            loaded.settings,
            cost,
            next(free, None),
            capacity,
            sheds=True,
            instances=plan.instances,
        )
        self.scheduler.allocate = self.allocate
        self.dispatcher = Dispatcher(self, self.scheduler, plan, cores)
        self._relaunch = relaunch
        self._probing = False  # the worker is merging the first requests, to decide a pending verdict
        self._sampling_sharers = 1
        texts = self.report.text_inputs
        self.token_counter = TokenCounter(texts, loaded.worker) if texts else None
        self._attach(loaded.worker)
        # Cancelled once it has drained. Otherwise it ends with the reason why it has no worker.
        self.life = asyncio.create_task(self._live())

    def allocate(self, size: int) -> Array:
        """Memory that its worker can read. Any thread may ask."""
        arena = self.worker.arena
        return arena.allocate(size) if arena else private_bytes(size)

    async def trim(self) -> None:
        """Gives back the shared memory that was not needed since the call before the last."""
        self.dispatcher.start_period()
        if arena := self.worker.arena:
            arena.start_period()
            while arena.trim() or self.dispatcher.trim():
                await asyncio.sleep(0.001)

    def retire(self) -> None:
        """Answers what it has accepted, and then ends."""
        self.dispatcher.draining = True
        self.dispatcher.advance(monotonic())

    def drained(self) -> None:
        self.life.cancel()
        self._detach()
        if self.token_counter:  # a task that is cancelled before it begins cleans nothing up
            self.token_counter.close()

    def close(self) -> None:
        """For a runner whose life has ended: fails the requests that were still waiting."""
        if not self.life.cancelled():
            self.scheduler.fail_all(self.life.result())
            self.dispatcher.advance(monotonic())
        self.dispatcher.close()

    def restart_sampling(self) -> None:
        self.worker.send(RestartSampling())

    def share_sampling(self, models: int) -> None:
        if models != self._sampling_sharers:
            self._sampling_sharers = models
            self.worker.send(ShareSampling(models))

    def _attach(self, worker: Worker) -> None:
        self.worker, self._probing, self._sampling_sharers = worker, False, 1
        self.dispatcher.attach(worker)
        if self.token_counter:
            self.token_counter.attach(worker)

    def _detach(self) -> None:
        self.dispatcher.detach()
        self.worker.discard()

    async def _live(self) -> Unavailable:
        try:
            while True:
                status = await self.worker.relay(self._hear_worker)
                self._detach()
                self._handle_exit(status)
                await self._replace_worker()
        except OpserveError as error:
            reason = error.message
        except Exception:
            log.exception("Watching a worker failed.", extra=self.labels)
            reason = "The server's log has the cause."
        finally:
            self._detach()
            if self.token_counter:
                self.token_counter.close()
        return Unavailable(f"The model's worker could not be restarted: {reason}", code="not_ready")

    def _handle_exit(self, status: int) -> None:
        self.statistics.restarts += 1
        how = describe_exit(status)
        if self._probing:  # the same probe would end the next worker too
            reason = f"In a probe, the worker ended with {how}."
            self.change_verdict(replace(self.scheduler.verdict, pending=False, reason=reason))
        if self.dispatcher.killed or self._probing:
            for batch in list(self.scheduler.running):
                self.scheduler.interrupt(batch)
        else:
            log.warning("The worker ended with %s, and is being restarted.", how, extra=self.labels)
            error = WorkerDied(
                f"The model's worker ended with {how} on this request; check the input for what "
                "the model cannot handle, such as an empty batch."
            )
            # Somebody may have killed the worker while an innocent request was in it.
            self.scheduler.crash(error, tolerated=int(status in _SIGNALS_FROM_OUTSIDE))
        self.dispatcher.advance(monotonic())

    async def _replace_worker(self) -> None:
        plan = replace(self.report.plan, verdict=self.scheduler.verdict)
        try:
            loaded = await self._relaunch(self.worker_settings, plan)
        except OpserveError as error:  # it may be another kill, which those who wait need not notice
            log.error("The worker could not be restarted: %s", error.message, extra=self.labels)
            await asyncio.sleep(_SECOND_TRY_SECONDS)
            loaded = await self._relaunch(self.worker_settings, plan)
        self._attach(loaded.worker)
        self.dispatcher.advance(monotonic())

    def _hear_worker(self, message: ToServer) -> None:
        if isinstance(message, RunProfile):
            self.dispatcher.add_profile(message)
        elif isinstance(message, TokenCounts) and self.token_counter:
            self.token_counter.hear(message)
        elif isinstance(message, TrialsBegin):
            self._probing = True
        elif isinstance(message, Verdict):
            self._probing = False
            self.change_verdict(message)
            self.dispatcher.advance(monotonic())

    def change_verdict(self, verdict: Verdict) -> None:
        current = self.scheduler.verdict
        if current.enabled or current.pending:  # a refusal is final, whatever another instance reports later
            state = "off" if not verdict.enabled else "on" if verdict.padding else "on, without padding"
            log.warning("Batching is now %s. %s", state, verdict.reason, extra=self.labels)
            self.scheduler.change_verdict(verdict)
            self.worker.send(verdict)
