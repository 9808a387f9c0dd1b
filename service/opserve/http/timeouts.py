"""Closes the server's connections to clients that stall, and limits what a slow one can hold."""

import asyncio
import math
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any, ClassVar

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from opserve.codecs.values import Bytes
from opserve.errors import BadRequest, OpserveError, TooLarge
from opserve.http.dates import OPENINGS
from opserve.http.replies import error_parts
from opserve.inference.budget import Budget

KEEP_ALIVE_SECONDS = 75  # longer than proxies keep theirs, so that the proxy is the one that closes
MAX_HEAD_BYTES = 64 << 10
BYTES_A_TURN = 1 << 20  # that one connection may read or write before the event loop serves the others
_SLOWEST_BYTES_A_SECOND = 1024
_SURPLUS_SECONDS = 2  # in which a connection over the limit must begin its request, which may be a probe


@dataclass(frozen=True)
class Limits:
    connections: int
    stall_seconds: float
    budget: Budget  # which holds the replies that are not yet read


class _Flow(FlowControl):
    """Reads no further while pipelined requests wait, so that their number is bounded."""

    def __init__(self, transport: asyncio.Transport, protocol: HttpToolsProtocol) -> None:
        super().__init__(transport)
        self._pipeline = protocol.pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class TimeoutProtocol(HttpToolsProtocol):
    """It only counts while data flows; the server calls `inspect` once a second to judge."""

    limits: ClassVar[Limits]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.head: list[bytes] = []  # what has arrived of one; empty between heads
        self.in_body = False
        self.is_surplus = False
        self.bytes_moved = 0  # since the last inspection
        self.pending_bytes = 0  # of a reply, that the transport has not been given yet
        self.head_bytes = 0
        self._unsent = 0
        self._held = 0
        self.allowance = math.inf  # the seconds that it may still stall
        self._idle_since = monotonic() - KEEP_ALIVE_SECONDS + self.limits.stall_seconds

    @property
    def owes_reply(self) -> bool:
        """To a request that has arrived whole."""
        return not (self.cycle.response_complete or self.in_body)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self)
        self.is_surplus = len(self.connections) > self.limits.connections
        if self.is_surplus:
            self._idle_since = monotonic() - KEEP_ALIVE_SECONDS + _SURPLUS_SECONDS

    def connection_lost(self, exc: Exception | None) -> None:
        self.pending_bytes = 0
        self._hold(0)
        super().connection_lost(exc)

    def count_head(self, size: int) -> None:
        """For data that leaves a head incomplete. The first does not count: it may hold other requests."""
        self.head_bytes = self.head_bytes + size if self.head_bytes else 1
        if self.head_bytes > MAX_HEAD_BYTES:
            self.refuse(head_too_large())

    def timeout_keep_alive_handler(self) -> None:
        """`inspect` closes idle connections, whichever way their requests went."""

    def pause_writing(self) -> None:
        super().pause_writing()
        self.hold_unsent()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.bytes_moved += max(0, self._held - self.pending_bytes)
        self._hold(self.pending_bytes)

    def hold_unsent(self) -> None:
        buffered = self.transport.get_write_buffer_size() if self.flow.write_paused else 0
        self._hold(self.pending_bytes + buffered)

    def send_400_response(self, msg: str) -> None:
        self.refuse_last(
            BadRequest("The request is not valid HTTP/1.1; check that the client uses http://, not https://.")
        )

    def refuse_last(self, error: OpserveError) -> None:
        """For a parser that has stopped. An earlier request would take the refusal for its own reply."""
        if self.owes_reply:
            self.cycle.keep_alive = False
            self.head.clear()
        else:
            self.refuse(error)

    def refuse(self, error: OpserveError) -> None:
        status, headers, body = error_parts(error)
        fields: dict[str, Any] = {
            "content-type": "application/json",
            "content-length": len(body),
            "connection": "close",
        }
        lines = "".join(f"{name}: {value}\r\n" for name, value in (fields | headers).items())
        if self.head and self.head[0] and self.parser.get_method() == b"HEAD":
            body = b""
        if not self.transport.is_closing():
            self.transport.write(b"%b%b\r\n%b" % (OPENINGS[status], lines.encode(), body))
            self.transport.close()

    def inspect(self, now: float, elapsed: float) -> None:
        """Bytes that move buy time, up to the stall limit; so a trickle runs out of it too."""
        unsent = self.transport.get_write_buffer_size()
        moved, self.bytes_moved, self._unsent = self.bytes_moved + abs(self._unsent - unsent), 0, unsent
        if unsent or ((self.head or self.in_body) and self._awaits_client()):
            bought = self.allowance + moved / _SLOWEST_BYTES_A_SECOND - elapsed
            self.allowance, self._idle_since = min(bought, self.limits.stall_seconds), now
            if self.allowance <= 0:
                self.transport.abort()
            return
        self.allowance = math.inf
        if moved or not self.cycle.response_complete:
            self._idle_since = now
        elif now - self._idle_since > KEEP_ALIVE_SECONDS:
            self.transport.close()

    def _awaits_client(self) -> bool:
        return not self.flow.read_paused and not self.cycle.waiting_for_100_continue

    def _hold(self, size: int) -> None:
        self.limits.budget.free_bytes += self._held - size
        self._held = size


def in_turns(pieces: list[Bytes]) -> Iterator[list[Bytes]]:
    """Empties `pieces` as it goes, so that a long reply is freed bit by bit."""
    pieces.reverse()
    while pieces:
        turn, room = [], BYTES_A_TURN
        while pieces and room:
            if len(piece := pieces.pop()) > room:
                pieces.append(memoryview(piece)[room:])
                piece = memoryview(piece)[:room]
            turn.append(piece)
            room -= len(piece)
        yield turn


def head_too_large() -> TooLarge:
    return TooLarge(f"The request line and headers exceed {MAX_HEAD_BYTES >> 10} KiB; send fewer.")
