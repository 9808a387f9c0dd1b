"""Runs a share of answered requests on a candidate version too, and compares the answers. Runs in the server.

It has one request of a model under way at a time, and gives way to every caller.
"""

import asyncio
import logging
import random
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opserve.agreement import Agreement
from opserve.codecs._compiled import size_in_bytes
from opserve.codecs.values import LARGE_BYTES, Values
from opserve.errors import OpserveError
from opserve.inference.cores import LIGHT_SECONDS
from opserve.inference.request import Request
from opserve.inference.statistics import WINDOW, figures
from opserve.ipc.merging import DEFAULT_MASK

if TYPE_CHECKING:
    from opserve.models.registry import Registry
    from opserve.models.version import Version

# Takes a model, a version, inputs and the outputs' names. Gives the outputs, and the seconds of their run.
Run = Callable[[str, int, Values, tuple[str, ...]], Awaitable[tuple[Values, float]]]

_MOST_WAITING, _MOST_BYTES = 256, 64 << 20
_LOOP_SHARE, _LOOP_BURST_SECONDS = 0.1, 0.5  # of the event loop's time, which small models' callers need
_LOOP_SECONDS_A_RUN = 1e-4  # what sending one costs the loop, besides the comparing
_LOOK_SECONDS = 0.005
_OF_LOAD = ("overloaded", "queue_full")

log = logging.getLogger(__name__)


class Comparison:
    """It keeps counts, and nothing of any request."""

    def __init__(self, live: "Version", candidate: "Version") -> None:
        self.version, self.against, self.ids = candidate.number, live.number, (live.id, candidate.id)
        mask = live.settings.padding_mask or DEFAULT_MASK
        self.agreement = Agreement(live.signature, {*live.labels, *candidate.labels}, mask)
        self.requests = self.dropped = 0
        self.failures: Counter[str] = Counter()
        self.seconds: deque[tuple[float, float]] = deque(maxlen=WINDOW)

    def to_json(self) -> dict[str, Any]:
        old, new = np.array(self.seconds).reshape(-1, 2).T * 1e6
        return {
            "version": self.version,
            "against": self.against,
            "requests": self.requests,
            "dropped": self.dropped,
            "failures": self.failures.total(),
            "failure_codes": dict(self.failures),
            "outputs": self.agreement.to_json(),
            "latency": {"version": figures(new, "_us"), "against": figures(old, "_us")},
        }


class _Sample(NamedTuple):
    comparison: Comparison
    live: "Version"
    candidate: "Version"
    inputs: Values
    outputs: Values
    seconds: float
    size: int


class Shadows:
    def __init__(self, registry: "Registry", run: Run) -> None:
        self._registry, self._run = registry, run
        self._waiting: dict[str, deque[_Sample]] = {}  # by model, so that a slow one starves no other
        self._waiting_bytes = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._spent_until = 0.0  # when the loop's time that it has used will have been earned

    def comparison(self, name: str) -> Comparison | None:
        """The current one, or else the last."""
        model = self._registry.models[name]
        shadow = model.settings.shadow
        live, candidate = model.default, shadow and model.get(shadow.version)
        known = model.comparison and model.comparison.ids
        if live and candidate and candidate is not live and known != (live.id, candidate.id):
            model.comparison = Comparison(live, candidate)
        return model.comparison

    def offer(self, request: Request, outputs: Values) -> None:
        """For a request that has been answered, by a version whose settings have a shadow."""
        live = request.version
        assert live
        assert request.run
        shadow, model = live.settings.shadow, self._registry.models.get(live.name)
        if request.is_shadow or not (
            shadow and model and live is model.default and random.random() < shadow.share
        ):
            return
        candidate = model.get(shadow.version)
        if candidate is None or candidate is live or (comparison := self.comparison(live.name)) is None:
            return
        size = size_in_bytes(request.inputs) + size_in_bytes(outputs)
        waiting = self._waiting.get(live.name)
        is_full = waiting and (len(waiting) >= _MOST_WAITING or self._waiting_bytes + size > _MOST_BYTES)
        if is_full or self._spent_until > monotonic() + _LOOP_BURST_SECONDS / _LOOP_SHARE:
            comparison.dropped += 1
            return
        asked, seconds = (
            {name: outputs[name] for name in request.outputs},
            request.run.ended - request.run.started,
        )
        if waiting is None:
            waiting = self._waiting[live.name] = deque()
            self._tasks.add(task := asyncio.create_task(self._work(live.name)))
            task.add_done_callback(self._tasks.remove)
        waiting.append(_Sample(comparison, live, candidate, request.inputs, asked, seconds, size))
        self._waiting_bytes += size

    async def _work(self, name: str) -> None:
        while self._waiting[name]:
            sample = self._waiting[name].popleft()
            self._waiting_bytes -= sample.size
            comparison = sample.comparison
            try:
                is_dropped = self._has_ended(sample) or not await self._compare(sample)
            except OpserveError as error:  # its message may quote the input
                if not (is_dropped := error.code in _OF_LOAD or self._has_ended(sample)):
                    comparison.failures[error.code] += 1
            except Exception:
                log.exception("Comparing a shadow's answer failed.", extra={"model": sample.live.name})
                is_dropped = True
            comparison.dropped += is_dropped
            comparison.requests += not is_dropped
        del self._waiting[name]

    def _has_ended(self, sample: _Sample) -> bool:
        """Whether the settings no longer ask for this comparison."""
        model = self._registry.models.get(sample.live.name)
        shadow = model and model.default is sample.live and model.settings.shadow
        return not (model and shadow and model.get(shadow.version) is sample.candidate)

    async def _compare(self, sample: _Sample) -> bool:
        """False if it gave way."""
        registry, candidate = self._registry, sample.candidate
        if candidate.runner is None:
            if len(registry.reconciler.serving) >= registry.settings.max_loaded or not registry.has_room_for(
                candidate
            ):
                return False
            await registry.acquire(candidate.name, candidate.number)
        if self._holds_up_callers(sample):
            return False
        run = asyncio.ensure_future(
            self._run(candidate.name, candidate.number, sample.inputs, tuple(sample.outputs))
        )
        try:
            while not (await asyncio.wait([run], timeout=_LOOK_SECONDS))[0]:
                if self._holds_up_callers(sample) or self._has_ended(sample):
                    return False
        finally:
            run.cancel()
        (outputs, seconds), began = run.result(), monotonic()
        sample.comparison.seconds.append((sample.seconds, seconds))
        add, spent = sample.comparison.agreement.add, _LOOP_SECONDS_A_RUN
        if sample.size > LARGE_BYTES:
            await asyncio.to_thread(add, sample.inputs, sample.outputs, outputs)
        else:
            add(sample.inputs, sample.outputs, outputs)
            spent += monotonic() - began
        self._spent_until = max(self._spent_until, began) + spent / _LOOP_SHARE
        return True

    def _holds_up_callers(self, sample: _Sample) -> bool:
        """Whether some run waits for a core, or the live version has a backlog that is worth a core."""
        live, own = sample.live.runner, sample.candidate.runner
        if self._registry.cores.is_wanted_by_others(own.dispatcher if own else None):
            return True
        return (
            live is not None and live.scheduler.waiting > 0 and live.scheduler.next_seconds() >= LIGHT_SECONDS
        )
