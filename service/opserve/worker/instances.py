"""Runs batches in a worker. Each instance is a thread, and the main thread listens to the server."""

import logging
import os
import threading
import time
from collections.abc import Sequence

import onnxruntime

from opserve.codecs.values import Values
from opserve.ipc.channel import Channel
from opserve.ipc.mailbox import Mailbox
from opserve.ipc.merging import Place, Verdict
from opserve.ipc.messages import (
    AllowHelpers,
    CountTokens,
    RestartSampling,
    RunBatch,
    RunResult,
    ShareSampling,
    StopRun,
    TrialsBegin,
)
from opserve.worker.busy_polling import BusyPoller
from opserve.worker.helpers import Helpers
from opserve.worker.loading import LoadedModel
from opserve.worker.probes.solos import Solo
from opserve.worker.profiling.sampler import RunSampler
from opserve.worker.runtime_errors import run_error
from opserve.worker.validation.categories import unknown_value

_TIDY_SECONDS = 2
_SHRINK_SECONDS = 5  # between runs that give the arena's unused memory back

log = logging.getLogger(__name__)


def serve(model: LoadedModel, mailboxes: list[Mailbox], channel: Channel) -> None:
    helpers = Helpers(model.session.runtime, model.report.plan.pool_threads - 1)
    sampler = RunSampler(model.profiler, model.session, channel, model.report.plan.run_seconds)
    instances = [_Instance(model, each, channel, helpers, sampler) for each in mailboxes]
    for instance in instances:
        threading.Thread(target=instance.serve, daemon=True).start()
    while True:
        match channel.receive():
            case CountTokens() as question if model.token_counter:
                model.token_counter.answer(question, channel)
            case StopRun(index, number):
                instances[index].stop(number)
            case AllowHelpers(count):
                helpers.allow(count)
            case ShareSampling(models):
                sampler.share_budget(models)
            case RestartSampling():
                sampler.restart()
            case Verdict() as verdict:
                for instance in instances:
                    instance.verdict = verdict


class _Instance:
    """One thread, which runs one batch at a time."""

    def __init__(
        self, model: LoadedModel, mailbox: Mailbox, channel: Channel, helpers: Helpers, sampler: RunSampler
    ) -> None:
        self.verdict = model.report.plan.verdict
        self._model = model
        self._mailbox = mailbox
        self._channel = channel
        self._required_categories = model.required_categories
        self._first_requests = model.first_requests
        self._helpers = helpers
        self._sampler = sampler
        self._number = 0
        self._stopped = -1
        self._options = onnxruntime.RunOptions()
        self._shrink_at = 0.0
        self._tidy_at = 0.0

    def stop(self, number: int) -> None:
        """The order may still be on its way, or be done already."""
        self._stopped = number
        options = self._options
        if options.logid == str(number):
            options.terminate = True

    def serve(self) -> None:
        poller = BusyPoller(self._mailbox.socket) if self._model.busy_polls else None
        traffic = self._sampler.traffic
        try:
            while True:
                if poller:
                    poller.wait()
                order, inputs = self._mailbox.receive(RunBatch)
                traffic.begin(self)
                self._answer(order, inputs)
                if traffic.end(self) >= self._tidy_at:
                    self._tidy_at = time.monotonic() + _TIDY_SECONDS
                    self._sampler.tidy()
                del inputs  # or its strings would stay in memory until the next batch
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            log.exception("A worker failed.")
        os._exit(1)

    def _answer(self, order: RunBatch, inputs: Values) -> None:
        self._number, members, helpers = order.number, order.rechecked, order.helpers
        if helpers is not None:
            self._helpers.allow(helpers)
        started = time.monotonic()
        try:
            outputs, seconds, sample = self._sampler.run(order, inputs, self._fresh_options, started)
            due = members and started >= self._model.live_checks.due_at
            if due and (verdict := self._recheck(inputs, outputs, members)):
                return self._mailbox.send(RunResult(seconds, verdict), {})
            to_decide = self.verdict.pending and self._first_requests.keep(inputs)
            profile = self._sampler.read(sample) if sample and order.wants_profile else None
            self._mailbox.send(RunResult(seconds, None, profile, sample is not None), outputs)
        except Exception as error:
            self._shrink_at, was_stopped = 0, self._stopped == self._number
            failure = run_error(error, lambda: unknown_value(self._required_categories, inputs))
            result = RunResult(time.monotonic() - started, "stopped" if was_stopped else failure)
            return self._mailbox.send(result, {})
        if sample and not order.wants_profile:
            self._sampler.report(sample)
        if to_decide:
            self._channel.send(TrialsBegin())
            self._channel.send(self._first_requests.decide(to_decide))
        return None

    def _fresh_options(self, now: float) -> onnxruntime.RunOptions:
        """Neither `terminate` nor profiling can be taken back, so no two runs share options."""
        options = onnxruntime.RunOptions()
        options.logid = str(self._number)
        if now >= self._shrink_at and self._model.has_arena:
            self._shrink_at = now + _SHRINK_SECONDS
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._options = options
        if self._stopped == self._number:
            options.terminate = True
        return options

    def _recheck(self, inputs: Values, outputs: Values, members: Sequence[Place]) -> Verdict | None:
        def run(inputs: Values, names: tuple[str, ...]) -> Values:
            return self._model.session.run(inputs, names, self._fresh_options(0))

        return self._model.live_checks.check(run, self.verdict, Solo(inputs, outputs), members)
