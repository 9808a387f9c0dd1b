"""One inference request, from its body to its reply's, for any transport. It works through callbacks."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import monotonic
from typing import Any

import orjson

from opserve.codecs.codec import Codec, Order
from opserve.codecs.compression import MAX_COMPRESSED_REPLY, compress, decompress
from opserve.errors import OpserveError, TooLarge, Unavailable
from opserve.inference.batches import Job
from opserve.inference.runner import Runner
from opserve.inference.scheduler import deadline_exceeded
from opserve.inference.timings import describe_run
from opserve.models.registry import Registry
from opserve.models.version import Version
from opserve.settings import ModelSettings
from opserve.values import Values, size_in_bytes

_SMALL_BYTES = 64 << 10  # bodies that need no share of the memory budget: the connection limit bounds them
_SHORT_TEXT_BYTES = 256 << 10  # what the event loop converts itself, in about a millisecond
_BODIES_IN_BUDGET = 4

_Encoded = tuple[bytes, int | None, str | None, float]  # body, JSON length, encoding, when encoding began

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Target:
    """All that a request says outside its body."""

    format: str  # a key of Version.codecs
    name: str
    number: int | None = None
    timings: bool = False
    timeout: float | None = None
    json_length: int | None = None
    encoding: str | None = None
    reply_encoding: str | None = None


class DataPlane:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.max_body = registry.settings.max_body_mb << 20
        # For large bodies that are arriving or being decoded, and replies that their client has not read.
        self.free_bytes = max(_BODIES_IN_BUDGET * self.max_body, 64 << 20)
        self.unknown_model_failures = 0
        self.converters = ThreadPoolExecutor(registry.settings.threads, "convert")

    def too_large(self) -> TooLarge:
        return TooLarge(
            f"The body is larger than {self.max_body >> 20} MiB; split the request or raise --max-body-mb."
        )


class Call(Job):
    """A transport feeds and starts it, and then hears `succeeded` or `failed` once, unless it cancels."""

    __slots__ = (
        *("plane", "target", "request_id", "version", "stages", "_codec", "_order", "_runner", "_task"),
        *("_chunks", "_received", "_reserved", "_finished"),
    )
    stages: tuple[float, float, float, float]  # seconds, in the order of statistics.STAGES
    _codec: Codec
    _order: Order

    def __init__(self, plane: DataPlane, target: Target, request_id: bytes) -> None:
        Job.__init__(self)
        self.plane = plane
        self.target = target
        self.request_id = request_id
        self.version: Version | None = None
        self._runner: Runner | None = None
        self._task: asyncio.Task[None] | None = None
        self._chunks: list[bytes] = []
        self._received = self._reserved = 0
        self._finished = False

    def succeeded(self, body: bytes, json_length: int | None, encoding: str | None) -> None:
        raise NotImplementedError

    def failed(self, error: OpserveError) -> None:
        raise NotImplementedError

    def feed(self, chunk: bytes) -> None:
        if self._finished:
            return
        self._chunks.append(chunk)
        self._received += len(chunk)
        if self._received > _SMALL_BYTES:
            self._reserve_body()

    def start(self) -> None:
        if self._finished:
            return
        self.began = monotonic()
        target, body = self.target, b"".join(self._chunks)
        self._chunks.clear()
        version = self.plane.registry.running(target.name, target.number)
        if version is None or target.encoding or (len(body) > _SHORT_TEXT_BYTES and self._is_text(version)):
            self._task = asyncio.create_task(self._start_slowly(body))
            return
        try:
            self.version, self._codec = version, version.codecs[target.format]
            inputs, order = self._codec.decode(body, target.json_length)
            self._submit(version, inputs, order)
        except Exception as error:
            self._fail(error)

    def cancel(self) -> None:
        """The caller has gone."""
        if self._finished:
            return
        self._finish("cancelled")
        if self._task:
            self._task.cancel()
        if self._runner and not self.done:
            self._runner.cancel(self)

    def deliver(self) -> None:
        outputs, run = self.result, self.run
        self.result = self._runner = None
        if self._finished:
            return
        try:
            if run is None or not isinstance(outputs, dict):
                self._fail(outputs)
            elif self.target.reply_encoding or (
                run.output_bytes > _SHORT_TEXT_BYTES and size_in_bytes(outputs.values()) > _SHORT_TEXT_BYTES
            ):
                self._reserve_reply(size_in_bytes(outputs.values()))
                self._task = asyncio.create_task(self._answer_slowly(outputs))
            else:
                self._answer(self._encode(outputs))
        except Exception as error:
            self._fail(error)

    def _is_text(self, version: Version) -> bool:
        """Binary numbers need no converting, however many they are."""
        json_length = self.target.json_length
        has_strings = any(port.datatype == "BYTES" for port in version.codecs["oip"].inputs.values())
        return json_length is None or json_length > _SHORT_TEXT_BYTES or has_strings

    def _reserve_body(self) -> None:
        more = self._received - self._reserved
        if self._received > self.plane.max_body:
            self._fail(self.plane.too_large())
        elif more > self.plane.free_bytes:
            self._fail(_overloaded())
        else:
            self._reserve(more)

    def _reserve_reply(self, size: int) -> None:
        """One reply may overdraw the budget, so that any single one can pass."""
        if size > _SHORT_TEXT_BYTES and self.plane.free_bytes <= 0:
            raise _overloaded()
        self._reserve(size)

    def _reserve(self, size: int) -> None:
        self.plane.free_bytes -= size
        self._reserved += size

    def _release(self) -> None:
        self.plane.free_bytes += self._reserved
        self._reserved = 0

    def _time_allowed(self, timeout_ms: int, asked: float | None = None) -> float:
        """A request may shorten the model's deadline, not lengthen it."""
        asked, seconds = self.target.timeout or asked, timeout_ms / 1000
        return asked if asked and asked < seconds else seconds

    def _submit(self, version: Version, inputs: Values, order: Order) -> None:
        assert version.runner
        self.inputs, self.outputs, self._order = inputs, order.outputs, order
        self.wants_profile = self.target.timings
        self.deadline = self.began + self._time_allowed(version.settings.timeout_ms, order.timeout)
        self.arrived = monotonic()
        self._runner = version.runner
        if self._reserved:
            self._release()  # the queue has a budget of its own
        version.runner.submit(self)

    async def _start_slowly(self, body: bytes) -> None:
        """Waits for the model to load, or converts off the event loop."""
        registry, target = self.plane.registry, self.target
        model = registry.models.get(target.name)
        seconds = self._time_allowed((model.settings if model else ModelSettings()).timeout_ms)
        decoded = None
        try:
            async with asyncio.timeout(seconds):
                # The version may be replaced or unloaded while its request is being decoded.
                while (
                    version := await registry.acquire(target.name, target.number)
                ) is not self.version or not decoded:
                    assert version.runner
                    self.version, self._codec = version, version.codecs[target.format]
                    version.runner.scheduler.check_room(len(body))
                    if target.encoding or (len(body) > _SHORT_TEXT_BYTES and self._is_text(version)):
                        decoded = await self._convert(self._decode, body)
                    else:
                        decoded = self._decode(body)
            self._task = None
            self._submit(version, *decoded)
        except TimeoutError:
            self._fail(deadline_exceeded(seconds))
        except Exception as error:
            self._fail(error)

    async def _answer_slowly(self, outputs: Values) -> None:
        try:
            encoded = await self._convert(self._encode, outputs)
            self._release()  # the connection answers for it from here
            self._answer(encoded)
        except Exception as error:
            self._fail(error)

    async def _convert(self, function: Any, argument: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self.plane.converters, function, argument)

    def _decode(self, body: bytes) -> tuple[Values, Order]:
        if self.target.encoding:
            body = decompress(body, self.target.encoding, self.plane.max_body)
        return self._codec.decode(body, self.target.json_length)

    def _encode(self, outputs: Values) -> _Encoded:
        began = monotonic()
        extra = b',"timings":%b' % orjson.dumps(self._timings()) if self.wants_profile else b""
        body, json_length = self._codec.encode(outputs, self._order, self.request_id, extra)
        encoding = self.target.reply_encoding
        if encoding and len(body) <= MAX_COMPRESSED_REPLY:
            return compress(body, encoding), json_length, encoding, began
        return body, json_length, None, began

    def _timings(self) -> dict[str, Any]:
        assert self.run
        assert self.version
        if self.run.profile:
            return {"nodes": describe_run(self.run.profile), "batch_rows": self.run.rows}
        reason = self.version.timings_unavailable or "This run was too long to profile."
        return {"nodes": [], "batch_rows": self.run.rows, "unavailable": reason}

    def _answer(self, encoded: _Encoded) -> None:
        body, json_length, encoding, encode_began = encoded
        run, now, arrived = self.run, monotonic(), self.arrived
        assert run
        assert self.version
        self._finished = True
        decode, queue = arrived - self.began, run.started - arrived
        self.stages = decode, queue, run.ended - run.started, now - encode_began
        self.version.statistics.succeeded(self.stages, self.rows, now)
        self.succeeded(body, json_length, encoding)

    def _fail(self, error: Any) -> None:
        if not isinstance(error, OpserveError):
            log.error("A request failed.", exc_info=error, extra={"request_id": self.request_id.decode()})
            error = OpserveError(
                "The server failed on this request; its log has the cause, under the request's id."
            )
        if not self._finished:
            self._finish(error.code)
            self.failed(error)

    def _finish(self, outcome: str) -> None:
        self._finished, self._chunks = True, []
        self._release()
        now = monotonic()
        began = self.began or now
        arrived = self.arrived or now
        started = self.run.started if self.run else now
        self.stages = (arrived - began, started - arrived, now - started, 0.0)
        if version := self.version or self.plane.registry.running(self.target.name, self.target.number):
            version.statistics.failed(outcome, now - began)
        else:
            self.plane.unknown_model_failures += 1


def _overloaded() -> Unavailable:
    return Unavailable(
        "Too many large requests or replies are under way; try again shortly.", code="overloaded"
    )
