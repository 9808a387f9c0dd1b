"""The one way in. Every transport submits its requests here, and gets outputs or an error back.

It works through callbacks, because a task for each request would cost more than a small model's run.
"""

import asyncio
import logging
from time import monotonic
from typing import TYPE_CHECKING, Any

from opserve.codecs._compiled import size_in_bytes
from opserve.errors import OpserveError
from opserve.inference.budget import Budget
from opserve.inference.converters import Converters
from opserve.inference.overload import deadline_exceeded
from opserve.inference.request import Decoded, Request
from opserve.settings import ModelSettings
from opserve.values import Array, Values, private_bytes

if TYPE_CHECKING:
    from opserve.models.registry import Registry
    from opserve.models.version import Version

log = logging.getLogger(__name__)


class Inference:
    def __init__(self, registry: "Registry") -> None:
        self.max_body = registry.settings.max_body_mb << 20
        self.budget = Budget(self.max_body)
        self.unknown_model_failures = 0
        self._registry = registry
        self._converters = Converters(registry.cores)
        self._on_settled = self._deliver  # bound once, not for each request

    def submit(self, request: Request) -> None:
        if request.finished:
            return
        request.began = monotonic()
        version, caller = self._registry.running(request.model, request.number), request.caller
        if version is None or version.runner is None or caller.decodes_slowly(version.interface):
            request.task = asyncio.create_task(self._submit_slowly(request))
            return
        request.version, request.interface = version, version.interface
        try:
            self._enqueue(request, version, caller.decode(version.interface, version.runner.allocate))
        except Exception as error:
            self.fail(request, error)

    def cancel(self, request: Request) -> None:
        """The caller has gone."""
        if request.finished:
            return
        self._finish(request, "cancelled")
        if request.task:
            request.task.cancel()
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
        return version.runner.allocate(size) if version and version.runner else private_bytes(size)

    def _enqueue(self, request: Request, version: "Version", decoded: Decoded) -> None:
        assert version.runner
        request.inputs, request.outputs, timeout = decoded
        request.deadline = request.began + _time_allowed(version.settings, request.timeout or timeout)
        request.deliver, request.dispatcher = self._on_settled, version.runner.dispatcher
        if request.held_bytes:
            self.budget.release(request)  # the queue has a limit of its own
            request.caller.drop_body()
        request.arrived = monotonic()
        version.runner.submit(request)

    async def _submit_slowly(self, request: Request) -> None:
        """Waits for the model to load, or decodes off the event loop."""
        registry, caller = self._registry, request.caller
        model = registry.models.get(request.model)
        seconds = _time_allowed(model.settings if model else ModelSettings(), request.timeout)
        request.deadline = request.began + seconds
        decoded = None
        try:
            async with asyncio.timeout(seconds):
                # The version may be replaced or unloaded while its request is being decoded.
                while (
                    version := await registry.acquire(request.model, request.number)
                ) is not request.version or not decoded:
                    assert version.runner
                    request.version, request.interface = version, version.interface
                    version.runner.scheduler.check_room(request.held_bytes)
                    arguments = version.interface, version.runner.allocate
                    if caller.decodes_slowly(version.interface):
                        decoded = await self._converters.decode(request, caller.decode, *arguments)
                    else:
                        decoded = caller.decode(*arguments)
            request.task = None
            self._enqueue(request, version, decoded)
        except TimeoutError:
            self.fail(request, deadline_exceeded(seconds))
        except Exception as error:
            self.fail(request, error)
        finally:
            if request.task is asyncio.current_task():
                request.task = None

    def _deliver(self, request: Request) -> None:
        outputs, run, caller = request.result, request.run, request.caller
        request.result = request.dispatcher = None
        if request.finished:
            return
        try:
            if run is None or not isinstance(outputs, dict):
                self.fail(request, outputs)
            # A request's outputs are at most its batch's, so most need no measuring.
            elif caller.encodes_slowly(run.output_bytes) and caller.encodes_slowly(
                size := size_in_bytes(outputs)
            ):
                self.budget.hold_reply(request, size)
                request.task = asyncio.create_task(self._answer_slowly(request, outputs))
            else:
                self._answer(request, monotonic(), caller.encode(request, outputs))
        except Exception as error:
            self.fail(request, error)

    async def _answer_slowly(self, request: Request, outputs: Values) -> None:
        try:
            began = monotonic()
            encoded = await self._converters.encode(request.caller.encode, request, outputs)
            self.budget.release(request)  # the transport answers for it from here
            self._answer(request, began, encoded)
        except Exception as error:
            self.fail(request, error)
        finally:
            request.task = None

    def _answer(self, request: Request, encoding_began: float, encoded: Any) -> None:
        run, now, arrived = request.run, monotonic(), request.arrived
        assert run
        assert request.version
        request.finished = True
        decode, queue = arrived - request.began, run.started - arrived
        request.stages = stages = decode, queue, run.ended - run.started, now - encoding_began
        request.version.statistics.succeeded(stages, request.rows, now)
        request.caller.succeeded(request, encoded)

    def _finish(self, request: Request, outcome: str) -> None:
        request.finished = True
        self.budget.release(request)
        now = monotonic()
        began = request.began or now
        arrived = request.arrived or now
        started = request.run.started if request.run else now
        request.stages = (arrived - began, started - arrived, now - started, 0.0)
        if version := request.version or self._registry.running(request.model, request.number):
            version.statistics.failed(outcome, now - began)
        else:
            self.unknown_model_failures += 1


def _time_allowed(settings: ModelSettings, asked: float | None) -> float:
    """A request may shorten the model's deadline, not lengthen it."""
    seconds = settings.timeout_ms / 1000
    return asked if asked and asked < seconds else seconds
