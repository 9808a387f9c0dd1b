"""Takes the requests of every transport in the server, and gives back outputs or an error.

It works through callbacks, because a task for each request would cost more than a small model's run. Each
step is a short loop over many requests, which the interpreter runs quicker than one long path for each.
"""

import asyncio
import logging
import random
from collections import defaultdict
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from opserve.codecs._compiled import size_in_bytes
from opserve.codecs.values import Array, Values, private_bytes
from opserve.errors import NotFound, OpserveError, Unavailable
from opserve.inference.arrays import run_in_shadow
from opserve.inference.budget import SMALL_BYTES, Budget
from opserve.inference.converters import Converters
from opserve.inference.overload import deadline_exceeded
from opserve.inference.request import Request
from opserve.inference.shadow import Shadows
from opserve.inference.token_counts import check_uncut
from opserve.settings import ModelSettings

if TYPE_CHECKING:
    from opserve.models.registry import Registry
    from opserve.models.version import Version
    from opserve.tracing.tracer import Tracer

log = logging.getLogger(__name__)


class Inference:
    def __init__(self, registry: "Registry", tracer: "Tracer | None" = None) -> None:
        self.tracer = tracer
        self.max_body = registry.settings.max_body_mb << 20
        self.budget = Budget(self.max_body)
        self.unknown_model_failures = 0
        self.shadows = Shadows(registry, partial(run_in_shadow, self))
        self._registry = registry
        self._converters = Converters(registry.cores)
        self._loop = asyncio.get_running_loop()
        self._arrived: list[Request] = []

    def submit(self, request: Request) -> None:
        if not self._arrived:
            self._loop.call_soon(self._take_in)
        self._arrived.append(request)

    def cancel(self, request: Request) -> None:
        """The caller has gone."""
        if request.finished:
            return
        self._finish(request, "cancelled")
        if task := request.task:
            request.task = None  # a task that has not begun would not clear it, and so keep the body
            task.cancel()
        if request.dispatcher and not request.done:
            request.dispatcher.cancel(request)

    def fail(self, request: Request, error: Any) -> None:
        """A transport may call it before `submit`, for a request that it cannot take in."""
        if not isinstance(error, OpserveError):
            log.error("A request failed.", exc_info=error, extra={"request_id": request.id.decode()})
            error = OpserveError(
                "The server failed on this request; its log has the cause, under the request's id."
            )
        if not request.finished:
            self._finish(request, error.code)
            request.caller.failed(request, error)

    def allocate(self, request: Request, size: int) -> Array:
        """Memory for a large body. Tensors in it reach the request's worker without a copy."""
        version = self._registry.running(request.model, request.number)
        return version.allocate(size) if version else private_bytes(size)

    def _take_in(self) -> None:
        """All that came in one turn of the event loop, so that it can share a batch."""
        arrived, self._arrived = self._arrived, []
        running, now = self._registry.running, monotonic()
        decoded: defaultdict[Version, list[Request]] = defaultdict(list)
        for request in arrived:
            if request.finished:
                continue
            request.began, caller = now, request.caller
            version = running(request.model, request.number)
            if request.number is None and (version is None or version.settings.traffic):
                version = self._draw(request)
            if version is None or version.takes_text or caller.decodes_slowly(interface := version.interface):
                request.task = asyncio.create_task(self._submit_slowly(request))
                continue
            request.version, request.interface = version, interface
            try:
                caller.decode(request, version.allocate)
                decoded[version].append(request)
            except Exception as error:
                self.fail(request, error)
            request.arrived = now = monotonic()
        for version, requests in decoded.items():
            self._enqueue(version, requests)

    def _draw(self, request: Request) -> "Version | None":
        """Chooses the version by the traffic setting, if there is one. Gives it if it is running."""
        if (model := self._registry.models.get(request.model)) and (weights := model.settings.traffic):
            [drawn] = random.choices(list(weights), list(weights.values()))
            request.number, request.is_drawn = int(drawn), True
        return self._registry.running(request.model, request.number)

    async def _acquire(self, request: Request) -> "Version":
        """A caller that named no version must not fail because the one that it drew is gone or broken."""
        try:
            return await self._registry.acquire(request.model, request.number)
        except (NotFound, Unavailable):
            if not request.is_drawn:
                raise
        request.number, request.is_drawn = None, False
        return await self._registry.acquire(request.model, None)

    def _enqueue(self, version: "Version", requests: list[Request]) -> None:
        assert version.runner
        longest, dispatcher = version.settings.timeout_ms / 1000, version.runner.dispatcher
        for request in requests:
            asked = request.timeout  # which may shorten the model's deadline, not lengthen it
            request.deadline = request.began + (asked if asked and asked < longest else longest)
            request.dispatcher = dispatcher
            if request.held_bytes:
                if request.tokens is None:  # the queue has a limit of its own, but sees only a text's tokens
                    self.budget.release(request)
                request.caller.drop_body()
        dispatcher.submit(requests, self._deliver)

    async def _submit_slowly(self, request: Request) -> None:
        """Waits for the model to load, decodes off the event loop, or has the tokens counted."""
        registry = self._registry
        model = registry.models.get(request.model)
        longest = (model.settings if model else ModelSettings()).timeout_ms / 1000
        seconds = min(request.timeout or longest, longest)
        request.deadline = request.began + seconds
        try:
            async with asyncio.timeout(seconds):
                version = await self._prepare(request)
            if not request.may_cut:
                check_uncut(request.tokens)
            request.task, request.arrived = None, monotonic()
            self._enqueue(version, [request])
        except TimeoutError:
            self.fail(request, deadline_exceeded(seconds))
        except Exception as error:
            self.fail(request, error)
        finally:
            if request.task is asyncio.current_task():
                request.task = None

    async def _prepare(self, request: Request) -> "Version":
        """The version may be replaced or unloaded at each wait, so the last look must find it unchanged."""
        caller, counted_by = request.caller, None
        while True:
            version = await self._acquire(request)
            assert version.runner
            if version is not request.version:
                request.version, request.interface, request.tokens = version, version.interface, None
                version.runner.scheduler.check_room(request.held_bytes)
                if caller.decodes_slowly(version.interface):
                    await self._converters.decode(request, caller.decode, request, version.allocate)
                else:
                    caller.decode(request, version.allocate)
            elif (counter := version.runner.token_counter) and counter is not counted_by:
                if (size := size_in_bytes(request.inputs)) > SMALL_BYTES:
                    self.budget.hold_body(request, size)
                request.tokens, counted_by = await counter.count(request.inputs), counter
            else:
                return version

    def _deliver(self, settled: list[Request]) -> None:
        """Requests of one version."""
        answers, now = [], monotonic()
        for request in settled:
            outputs, run, caller = request.result, request.run, request.caller
            request.result = None
            if request.finished:
                continue
            if request.held_bytes:
                self.budget.release(request)
            try:
                if run is None or not isinstance(outputs, dict):
                    self.fail(request, outputs)
                # A request's outputs are at most its batch's, so most need no measuring.
                elif (
                    run.output_bytes <= caller.quick_bytes or size_in_bytes(outputs) <= caller.quick_bytes
                ) and not (request.wants_profile and run.profile and run.profile.is_large):
                    encoded, began, now = caller.encode(request, outputs), now, monotonic()
                    answers.append((request, outputs, encoded, now - began))
                else:
                    self.budget.hold_reply(request, size_in_bytes(outputs))
                    request.task = asyncio.create_task(self._answer_slowly(request, outputs))
            except Exception as error:
                self.fail(request, error)
        if answers:
            self._answer(answers, now)

    async def _answer_slowly(self, request: Request, outputs: Values) -> None:
        try:
            began = monotonic()
            encoded = await self._converters.encode(request.caller.encode, request, outputs)
            self.budget.release(request)  # the transport answers for it from here
            self._answer([(request, outputs, encoded, monotonic() - began)], monotonic())
        except Exception as error:
            self.fail(request, error)
        finally:
            request.task = None

    def _answer(self, answers: list[tuple[Request, Values, Any, float]], now: float) -> None:
        stages, rows = [], 0
        for request, _, _, encoding in answers:
            run = request.run
            assert run
            arrived, started = request.arrived, run.started
            request.stages = own = arrived - request.began, started - arrived, run.ended - started, encoding
            request.finished = True
            if not request.is_shadow:
                stages.append(own)
                rows += request.rows
            if request.trace and self.tracer:
                self.tracer.end(request, "success", now)
        version = request.version
        assert version
        if stages:
            version.statistics.succeeded(stages, rows, now)
        for request, _, encoded, _ in answers:
            try:
                request.caller.succeeded(request, encoded)
            except Exception as error:  # the others must still be answered
                self.fail(request, error)
        if version.settings.shadow:
            for request, outputs, _, _ in answers:
                self.shadows.offer(request, outputs)

    def _finish(self, request: Request, outcome: str) -> None:
        request.finished = True
        self.budget.release(request)
        now = monotonic()
        began = request.began or now
        arrived = request.arrived or now
        started = request.run.started if request.run else now
        request.stages = (arrived - began, started - arrived, now - started, 0.0)
        if request.trace and self.tracer:
            self.tracer.end(request, outcome, now)
        if request.is_shadow:
            return
        if version := request.version or self._registry.running(request.model, request.number):
            version.statistics.failed(outcome, now - began)
        else:
            self.unknown_model_failures += 1
