"""Sends the scheduler's batches from the server to a worker's free instances, and receives the results."""

import asyncio
import functools
import logging
import math
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from opserve.codecs._compiled import size_in_bytes
from opserve.codecs.values import LARGE_BYTES, Values
from opserve.errors import OpserveError
from opserve.inference.batches import Batch
from opserve.inference.cores import LIGHT_SECONDS, Claim, Cores
from opserve.inference.outputs import keep_large, keep_small
from opserve.inference.profiling_time import ProfilingTime
from opserve.inference.request import Request, Run
from opserve.inference.scheduler import Scheduler
from opserve.inference.statistics import Statistics
from opserve.inference.stuck_runs import LEAST_OVERDUE_SECONDS
from opserve.ipc.mailbox import Mailbox, join_on_sending
from opserve.ipc.merging import Verdict
from opserve.ipc.messages import AllowHelpers, Plan, RunBatch, RunResult, StopRun
from opserve.ipc.run_profile import RunProfile
from opserve.supervisor.handle import Worker

_OVERDUE_SECONDS = 0.005  # after which light work no longer waits for a run, but takes another instance
_MOST_AWAITED_PROFILES = 64

Deliver = Callable[[list[Request]], None]

log = logging.getLogger(__name__)


class Owner(Protocol):
    statistics: Statistics
    labels: dict[str, Any]

    def change_verdict(self, verdict: Verdict) -> None: ...
    def drained(self) -> None: ...


class _Instance:
    def __init__(self, index: int, mailbox: Mailbox) -> None:
        self.index = index
        self.mailbox = mailbox
        self.batch: Batch | None = None
        self.claim: Claim | None = None
        self.number = 0


class Dispatcher:
    """It outlives a worker: requests keep waiting between `detach` and `attach`."""

    def __init__(self, owner: Owner, scheduler: Scheduler, plan: Plan, cores: Cores) -> None:
        self.killed = False  # it has ended the worker itself
        self.draining = False  # the owner is to hear when no caller is left
        self.last_used = monotonic()
        # Its own, since the runs of a worker that is being replaced must stay out of the next one's window.
        self.timings = owner.statistics.window_for(scheduler.settings)
        self._profiling_time = ProfilingTime(scheduler)
        self._owner = owner
        self._scheduler = scheduler
        self._plan = plan
        self._cores = cores
        self._loop = asyncio.get_running_loop()
        self._instances: list[_Instance] = []
        self._free: list[_Instance] = []
        self._helpers = 0  # that the worker may use
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._awaiting_profiles: deque[Run] = deque(maxlen=_MOST_AWAITED_PROFILES)

    def attach(self, worker: Worker) -> None:
        self._worker, self.killed, self._helpers = worker, False, self._plan.pool_threads - 1
        self._instances = [_Instance(index, mailbox) for index, mailbox in enumerate(worker.mailboxes)]
        self._free = self._instances[::-1]
        for instance in self._instances:
            self._loop.add_reader(instance.mailbox.socket.fileno(), self._hear_instance, instance)

    def detach(self) -> None:
        instances, self._instances, self._free = self._instances, [], []
        for instance in instances:
            self._loop.remove_reader(instance.mailbox.socket.fileno())
            if instance.claim:
                self._cores.release(instance.claim, monotonic())
            instance.batch = instance.claim = None

    def close(self) -> None:
        self.detach()
        if self._timer:
            self._timer.cancel()

    def submit(self, requests: list[Request], deliver: Deliver) -> None:
        """`deliver` gets them back, a few at a time, as they are settled."""
        self._deliver, self.last_used, scheduler = deliver, requests[-1].arrived, self._scheduler
        for request in requests:
            try:
                scheduler.submit(request)
            except OpserveError as error:
                scheduler.refuse(request, error)
            self._profiling_time.note(request)
            if request.deadline < self._timer_at:
                self._wake_at(request.deadline)
        self.advance(monotonic())
        if (limit_ms := scheduler.settings.queue_timeout_ms) and scheduler.waiting:
            self._wake_at(requests[0].arrived + limit_ms / 1000)

    def cancel(self, request: Request) -> None:
        self._scheduler.cancel(request)
        now = monotonic()
        if not request.is_shadow:
            self._scheduler.hang_ups.hung_up(request, now)
        self._stop_needless_runs(now)
        self.advance(now)

    def advance(self, now: float) -> None:
        """Starts runs before it answers, so that the worker is busy while replies are written."""
        scheduler = self._scheduler
        while self._free and (scheduler.queue.count or scheduler.retries) and self._may_start(now):
            if not (batch := scheduler.take(now)):
                if scheduler.settings.max_delay_ms:
                    self._wake_at(scheduler.next_ready())
                break
            self._dispatch(batch, now)
        if scheduler.settled:
            settled, scheduler.settled = scheduler.settled, []
            self._deliver(settled)
        if self.draining and not scheduler.has_callers:
            self._owner.drained()

    def add_profile(self, profile: RunProfile) -> None:
        """One that comes after its run's answers. The run keeps it too, for the traces of its requests."""
        self.timings.add(profile)
        for run in self._awaiting_profiles:
            if run.started <= profile.run.clock <= run.ended and run.rows == profile.run.rows:
                run.profile = profile
                self._awaiting_profiles.remove(run)
                break

    def limit_helpers(self, each: int) -> None:
        if self._plan.elastic and (count := each * len(self._scheduler.running)) < self._helpers:
            self._helpers = count
            self._worker.send(AllowHelpers(count))

    def start_period(self) -> None:
        for instance in self._instances:
            instance.mailbox.pages.start_period()

    def trim(self) -> bool:
        return any(instance.mailbox.pages.trim() for instance in self._free)

    def _may_start(self, now: float) -> bool:
        if not self._plan.elastic:
            return True
        running, seconds = self._scheduler.running, self._scheduler.next_seconds()
        if seconds >= LIGHT_SECONDS:
            moment = self._cores.turn_at(self, seconds, now, is_running=bool(running))
        elif running:  # it will be cheaper in one batch, once the instance is free
            moment = running[-1].run.started + _OVERDUE_SECONDS
        else:
            return True
        if moment > now:
            self._wake_at(moment)
        return moment <= now

    def _dispatch(self, batch: Batch, now: float) -> None:
        instance = self._free[-1]
        instance.number += 1
        seconds, plan = self._scheduler.cost.seconds(batch.size), self._plan
        if seconds >= LIGHT_SECONDS:
            cores = 1 if plan.elastic else plan.threads_each
            instance.claim = self._cores.claim(self, cores, seconds, now)
        elif len(batch.requests) > 1:
            self._cores.note_crowd(now)
        else:
            self._cores.busy_loop.note_run(now)
        helpers = self._choose_helpers(instance, now) if plan.elastic and plan.pool_threads > 1 else None
        places = batch.sample_places(instance.number)
        order = RunBatch(
            instance.number,
            batch.outputs,
            batch.wants_profile,
            places,
            helpers,
            batch.run.rows,
            batch.size,
            self._profiling_time.allowed(batch, now),
        )
        try:
            instance.mailbox.send(order, batch.inputs(join_on_sending))
        except OpserveError as error:
            self._scheduler.fail(batch, error)
            if claim := instance.claim:
                instance.claim = None
                self._cores.release(claim, now)
        except OSError:  # the worker has died, which the owner is about to hear
            self._scheduler.interrupt(batch)
            self._free.clear()
        else:
            instance.batch = batch
            self._free.pop()
            if batch.is_merged or batch.requests[0].is_suspect:
                self._wake_at(now + LEAST_OVERDUE_SECONDS)
            if helpers is not None:
                self._helpers = helpers

    def _choose_helpers(self, instance: _Instance, now: float) -> int:
        about_to_start = min(self._scheduler.waiting, len(self._free) - 1)
        each = self._cores.helpers(about_to_start + (instance.claim is None), now)
        return min(each * len(self._scheduler.running), self._plan.pool_threads - 1)

    def _hear_instance(self, instance: _Instance) -> None:
        try:
            (seconds, failure, profile, is_sampled), outputs = instance.mailbox.receive(RunResult)
        except EOFError:
            self._loop.remove_reader(instance.mailbox.socket.fileno())
            self._free.clear()
            return None
        batch, scheduler = instance.batch, self._scheduler
        assert batch
        run = batch.run
        run.ended = monotonic()
        if failure is None:
            self._owner.statistics.ran(run.rows, seconds)
            self.timings.ran(batch, seconds, is_sampled)
            if profile:
                run.profile = profile
                self.timings.add(profile)
            elif is_sampled:
                run.is_sampled = True
                self._awaiting_profiles.append(run)
            run.output_bytes = size_in_bytes(outputs)
            if run.output_bytes < LARGE_BYTES:
                return self._finish(instance, seconds, keep_small(outputs))
            return keep_large(
                batch, outputs, scheduler.allocate, functools.partial(self._finish, instance, seconds)
            )
        if isinstance(failure, Verdict):
            scheduler.distrust(batch)
            self._owner.change_verdict(failure)
        elif failure == "stopped":
            scheduler.cost.record_stopped(seconds, batch.size)
            scheduler.interrupt(batch)
        else:
            scheduler.fail(batch, failure)
        return self._free_instance(instance)

    def _finish(self, instance: _Instance, seconds: float, outputs: Values) -> None:
        if batch := instance.batch:  # unless the worker died while they were copied
            if withdrawn := self._scheduler.finish(batch, outputs, seconds):
                self._owner.change_verdict(withdrawn)
            self._free_instance(instance)

    def _free_instance(self, instance: _Instance) -> None:
        now, claim = monotonic(), instance.claim
        instance.batch = instance.claim = None
        instance.mailbox.pages.trim()  # a busy instance is free at no other time
        if claim:
            self._cores.release(claim, now)
        if self._instances and not self.killed:
            self._free.append(instance)
        self.advance(now)

    def _wake_at(self, moment: float) -> None:
        if moment < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = moment
            self._timer = self._loop.call_later(max(moment - monotonic(), 0.001), self._wake)

    def _wake(self) -> None:
        self._timer_at, now = math.inf, monotonic()
        self._wake_at(self._scheduler.expire(now))
        self._stop_needless_runs(now)
        self.advance(now)

    def _stop_needless_runs(self, now: float) -> None:
        """A run stops only between nodes, so a worker that is stuck inside one has to be killed."""
        for instance in self._instances:
            if (batch := instance.batch) is None or batch.run.ended:
                continue
            if batch.stopped is None:
                if now < (stop_at := self._scheduler.stop_at(batch)):
                    self._wake_at(stop_at)
                    continue
                batch.stopped = now
                self._worker.send(StopRun(instance.index, instance.number))
            if now < (kill_at := self._scheduler.kill_at(batch)):
                self._wake_at(kill_at)
            elif not self.killed:
                log.warning("A run is stuck, so its worker is restarted.", extra=self._owner.labels)
                self.killed = True
                self._free.clear()
                self._worker.kill()
