"""Runs a worker's batches, and profiles some of them without harm to any request.

A run is profiled itself only if that fits the time which the server allows for it. Otherwise it is answered
first, and repeated under the profiler in a pause. Whatever goes wrong with a profile loses only the profile.
"""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnxruntime

from opserve.codecs.values import Values
from opserve.errors import BadRequest
from opserve.ipc.channel import Channel
from opserve.ipc.messages import RunBatch
from opserve.ipc.run_profile import RunProfile, SampledRun
from opserve.worker.profiling.background import Background
from opserve.worker.profiling.profile_reader import Rest
from opserve.worker.profiling.profiled_runs import ProfileAbandoned
from opserve.worker.profiling.profiler import Capture, Profiler
from opserve.worker.profiling.sampling import Novelty, Overhead, SamplingBudget
from opserve.worker.profiling.traffic import Traffic
from opserve.worker.runtime_errors import run_error
from opserve.worker.session import Session

_MOST_COPIED_BYTES = 16 << 20  # of the inputs that are kept for a repeat
_FIRST_NODE_SECONDS = 0.01  # by when a run is sure to have reached it; it takes about 0.1 ms
_SECONDS_WITHIN_A_NODE = 5e-6  # the part of the profiler's cost that it counts as the node's own
_REST_SECONDS = 0.0002

Options = Callable[[float], onnxruntime.RunOptions]  # new ones, for a run that starts at that time

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    run: SampledRun
    text: bytes


class RunSampler:
    """All instances share it. A race between them costs one sample too many or too few."""

    def __init__(self, profiler: Profiler, session: Session, channel: Channel, run_seconds: float) -> None:
        self.traffic = Traffic()
        self._profiler = profiler
        self._session = session
        self._channel = channel
        self._background = Background(self.traffic)
        self._budget = SamplingBudget()
        self._overhead = Overhead(profiler.nodes)
        self._novelty = Novelty()
        self._novelty.last_seconds = run_seconds or math.inf
        # The runs that may be switching on the pool's profiler: when each began, and whether it is a repeat.
        self._primers: list[tuple[float, bool]] = []
        self._has_failed = False

    def share_budget(self, models: int) -> None:
        self._budget.sharers = models

    def restart(self) -> None:
        """Samples the next runs at once, as for a new model."""
        self._background.forget()
        self._budget.restart()
        self._novelty.restart()

    def run(
        self, order: RunBatch, inputs: Values, options: Options, now: float
    ) -> tuple[Values, float, Sample | None]:
        """The outputs, about how long they take without the profiler, and the sample if there is one."""
        is_due = order.wants_profile or self._budget.due(now) or self._novelty.wants(order.size)
        if (is_due or self._primers) and not self._profiler.unavailable:
            if self._fits(order) and (done := self._run_profiled(order, inputs, options)):
                return done
            self._let_primers_start()
            now = time.monotonic()
        outputs = self._session.run(inputs, order.outputs, options(now))
        self._novelty.ran(seconds := time.monotonic() - now)
        if (
            is_due and not self._profiler.unavailable
        ):  # only now, since a run that is stuck must not come again
            self._keep_for_a_pause(order, inputs)
        return outputs, seconds, None

    def read(self, sample: Sample, rest: Rest = lambda: None) -> RunProfile | None:
        with self._losing_only_the_profile():
            begun = time.thread_time()
            nodes = self._profiler.reader.read(sample.text, rest)
            executions, in_nodes = nodes.totals.sum(axis=0).tolist()
            added = max(sample.run.seconds - in_nodes / 1e6, 0) + executions * _SECONDS_WITHIN_A_NODE
            self._overhead.record(added, executions)
            spent = sample.run.seconds if sample.run.is_repeat else added
            self._budget.record_cost(spent + time.thread_time() - begun)
            return RunProfile(sample.run, nodes)
        return None

    def report(self, sample: Sample) -> None:
        """Sends the server its profile later, so that the instance is free for the next batch."""
        self._background.do(functools.partial(self._send, sample))

    def tidy(self) -> None:
        """Each instance calls it now and then, or the pool's log would grow until its next profiled run."""
        if self._profiler.is_primed:
            with self._losing_only_the_profile():
                self._profiler.clear_pool_log()

    def _fits(self, order: RunBatch) -> bool:
        """A caller waits for its profile to be read too, and a loop may have to be given up."""
        seconds = self._overhead.seconds * (2 if order.wants_profile else 1)
        if self._profiler.has_loops and not (order.wants_profile and math.isinf(self._novelty.last_seconds)):
            seconds += 3 * self._novelty.last_seconds
        return seconds <= order.profiling_seconds

    def _run_profiled(
        self, order: RunBatch, inputs: Values, options: Options
    ) -> tuple[Values, float, Sample] | None:
        """None if the batch is to run without the profiler."""
        begun = time.monotonic()
        try:
            if not self._profiler.has_room():
                return None
            self._profiler.clear_pool_log()
            with self._priming() as is_safe:
                if not is_safe:
                    return None
                self._spend(order)
                # Writing out the profile of an abandoned loop takes up to twice as long as collecting it did.
                with self._profiler.capture(chosen := options(begun), order.profiling_seconds / 3) as capture:
                    outputs = self._session.run(inputs, order.outputs, chosen)
        except ProfileAbandoned:
            self._budget.record_waste(time.monotonic(), time.monotonic() - begun)
            return None
        except Exception as error:
            if isinstance(run_error(error), BadRequest):
                raise
            return None  # if the profiler was not the cause, the error comes again
        # The scheduler would refuse requests if it took a profiled run's time for the model's.
        seconds = max(capture.seconds - self._overhead.seconds, capture.seconds / 10)
        self._novelty.ran(seconds, is_sampled=True)
        return outputs, seconds, _sample(capture, order, is_repeat=False)

    def _keep_for_a_pause(self, order: RunBatch, inputs: Values) -> None:
        is_new = self._novelty.wants(order.size)
        self._novelty.sampled(order.size)
        if order.size <= _MOST_COPIED_BYTES and (is_new or not self._background.has_repeats):
            with self._losing_only_the_profile():
                self._spend(order)
                if self._profiler.has_room(2 * order.size):
                    kept = {name: v.copy() if type(v) is np.ndarray else v for name, v in inputs.items()}
                    self._background.repeat(functools.partial(self._repeat, order, kept))

    def _repeat(self, order: RunBatch, inputs: Values) -> bool:
        """False if a request came, which ends the run at its next node."""
        begun = time.monotonic()
        self.traffic.repeat = options = onnxruntime.RunOptions()
        try:
            if not self._profiler.has_room():
                return True
            self._profiler.clear_pool_log()
            with self._priming(is_repeat=True):
                if self.traffic.runs:
                    return False
                with self._profiler.capture(options, math.inf) as capture:
                    self._session.run(inputs, order.outputs, options)
        except Exception as error:  # the runtime's errors have no common base
            self._budget.record_waste(time.monotonic(), time.monotonic() - begun)
            return isinstance(error, ProfileAbandoned) or not options.terminate
        finally:
            self.traffic.repeat = None
        self._send(_sample(capture, order, is_repeat=True))
        return True

    def _spend(self, order: RunBatch) -> None:
        self._budget.spend(time.monotonic())
        self._novelty.sampled(order.size)

    def _send(self, sample: Sample) -> None:
        if profile := self.read(sample, functools.partial(time.sleep, _REST_SECONDS)):
            self._channel.send(profile)

    @contextlib.contextmanager
    def _priming(self, *, is_repeat: bool = False) -> Iterator[bool]:
        """Gives whether a profiled run may start: the first may not while an unprofiled one is under way."""
        if self._profiler.is_primed:
            yield True
            return
        self._primers.append(primer := (time.monotonic(), is_repeat))
        try:
            yield self.traffic.runs <= sum(not repeats for _, repeats in self._primers[:])
        finally:
            self._primers.remove(primer)

    def _let_primers_start(self) -> None:
        while not self._profiler.is_primed and any(
            time.monotonic() < began + _FIRST_NODE_SECONDS for began, _ in self._primers[:]
        ):
            time.sleep(0.001)

    @contextlib.contextmanager
    def _losing_only_the_profile(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_failed:  # once, since a full disk would fail every profile
                self._has_failed = True
                log.warning("A profile was lost (%r); check the free space in TMPDIR.", error)


def _sample(capture: Capture, order: RunBatch, *, is_repeat: bool) -> Sample:
    run = SampledRun(capture.started, capture.clock, capture.seconds, order.rows, order.size, is_repeat)
    return Sample(run, capture.text)
