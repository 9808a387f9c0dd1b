"""Receives an inference body that is large or of unknown length, within the server's memory budget."""

import asyncio
from collections.abc import Callable

from opserve.errors import TooLarge, Unavailable
from opserve.http.exchange import Exchange
from opserve.http.timeouts import BYTES_A_TURN, TimeoutProtocol
from opserve.inference.budget import SMALL_BYTES
from opserve.inference.entry import Inference
from opserve.inference.request import Request
from opserve.ipc.arena import ALIGNMENT

_DISCARDED = memoryview(bytearray(256 << 10))  # the rest of a refused body is read into this


class IncomingBody:
    """A large one goes straight to memory that the worker can read, where binary tensors then stay."""

    def __init__(self, inference: Inference, request: Request, exchange: Exchange) -> None:
        self.received = 0
        self.length = exchange.content_length
        self._inference, self._request, self._exchange = inference, request, exchange
        self._growing = bytearray()  # for a body of unknown length
        self._room: memoryview | None = None
        if self.length > SMALL_BYTES:
            lead = -(exchange.json_length or 0) % ALIGNMENT  # so that the first tensor is aligned
            self._room = inference.allocate(request, lead + self.length).data[lead:]

    def add(self, chunk: bytes) -> None:
        if self._room is not None:
            self._room[self.received : self.received + len(chunk)] = chunk
        elif not self._request.finished:
            self._growing += chunk
        self.count(len(chunk))

    def room(self, most: int) -> memoryview:
        """Where the next bytes of a body of known length go. `count` then says how many came."""
        room = _DISCARDED if self._room is None else self._room[self.received :]
        return room[: min(most, self.length - self.received)]

    def count(self, size: int) -> None:
        self.received += size
        if self.received <= SMALL_BYTES or self._request.finished:
            return
        try:
            if self.received > self._inference.max_body:
                raise body_too_large(self._inference.max_body)
            self._inference.budget.hold_body(self._request, self.received)
        except (TooLarge, Unavailable) as error:
            self._room, self._growing = None, bytearray()
            self._inference.fail(self._request, error)

    def submit(self) -> None:
        self._exchange.body = memoryview(self._growing) if self._room is None else self._room[: self.received]
        self._room, self._growing = None, bytearray()
        self._inference.submit(self._request)


class BodyReader(asyncio.BufferedProtocol):
    """Stands in for a connection while the rest of a body arrives, so that the kernel writes it in place."""

    def __init__(self, connection: TimeoutProtocol, body: IncomingBody, then: Callable[[], None]) -> None:
        self._connection, self._body, self._then = connection, body, then
        self._transport = connection.transport
        self._turn_ends_at = body.received + BYTES_A_TURN
        self._hand_over(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._body.room(self._turn_ends_at - self._body.received)

    def buffer_updated(self, nbytes: int) -> None:
        body = self._body
        self._connection.bytes_moved += nbytes
        body.count(nbytes)
        if body.received == body.length:
            self._hand_over(self._connection)
            del self._body  # uvloop keeps this reader until the next, and would so keep the body's memory
            self._then()
        elif body.received == self._turn_ends_at:  # a fast sender would keep the loop to itself
            self._turn_ends_at += BYTES_A_TURN
            self._transport.pause_reading()
            self._connection.loop.call_soon(self._resume)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()

    def _hand_over(self, protocol: asyncio.BaseProtocol) -> None:
        if not self._transport.is_closing():
            self._transport.pause_reading()  # the transport chooses how it reads only when it starts to
            self._transport.set_protocol(protocol)
            self._transport.resume_reading()

    def _resume(self) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()


def body_too_large(limit: int) -> TooLarge:
    return TooLarge(f"The body is larger than {limit >> 20} MiB; split the request or raise --max-body-mb.")
