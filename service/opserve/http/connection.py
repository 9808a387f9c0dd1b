"""Handles one client's connection in the server, and answers inference straight from its callbacks.

That saves a task for each request. An inference request takes this way when nothing else is under way on its
connection and its headers pass every check. Any other request goes through uvicorn to the ASGI application,
which has the same checks and the same entry.
"""

import math
import re
from collections.abc import Iterator
from functools import partial
from time import monotonic
from typing import Any, ClassVar

import httptools

from opserve.codecs._compiled import add_field, add_url, begin_head, read_usual_head
from opserve.codecs.values import Bytes
from opserve.errors import OpserveError, Unavailable
from opserve.http.dates import DATE_HEADERS, OPENINGS
from opserve.http.exchange import Exchange
from opserve.http.half_close import QUIET_SECONDS, HalfClosedTransport
from opserve.http.inference import InferenceRoutes
from opserve.http.large_bodies import BodyReader, IncomingBody
from opserve.http.timeouts import MAX_HEAD_BYTES, TimeoutProtocol, head_too_large, in_turns
from opserve.inference.budget import SMALL_BYTES
from opserve.inference.request import Request

_JOINED_BYTES = 16 << 10  # a shorter body is cheaper to copy than to write by itself
_LATE_SECONDS = 1  # a client that stops sending this late, in the middle of its reply, has hung up
# What is answered even when all connections are taken, so that a busy server is not taken for a broken one.
_PROBE = re.compile(rb"/(|v2/health/[^/]+|v2/models/[^/]+(/versions/[^/]+)?/ready|v1/models/[^/]+)")


class _DirectCycle:
    """What uvicorn asks of the request in progress, for pipelining and shutdown."""

    def __init__(self) -> None:
        self.response_started = self.waiting_for_100_continue = self.disconnected = False
        self.response_complete = self.keep_alive = True
        self.message_event = self

    def set(self) -> None:
        """As `message_event`: no task is waiting."""


class Connection(TimeoutProtocol):
    routes: ClassVar[InferenceRoutes]
    is_direct: ClassVar[bool]  # False sends everything through ASGI

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # These callbacks run no Python. A parser looks them up when it is made.
        self.on_message_begin = partial(begin_head, self.head)  # type: ignore[method-assign]
        self.on_url = partial(add_url, self.head)  # type: ignore[method-assign]
        self.on_header = partial(add_field, self.head)  # type: ignore[method-assign]
        self._renew_parser()
        self._direct = _DirectCycle()
        self.cycle: Any = self._direct
        self._inference = self.routes.inference
        self._request: Request | None = None  # that is not yet answered
        self._incoming: Exchange | None = None  # whose body is arriving, if that is small
        self._large: IncomingBody | None = None  # that is arriving, if it is large
        self._turns: Iterator[list[Bytes]] | None = None  # the rest of a long reply
        self._handed_over_at = 0.0  # the latest request that went to uvicorn

    def connection_lost(self, exc: Exception | None) -> None:
        request = self._request
        self._request = self._incoming = self._large = self._turns = None
        if request:
            self._inference.cancel(request)
        super().connection_lost(exc)

    def eof_received(self) -> bool:  # type: ignore[override]
        """True keeps the connection open for the reply. Pipelined requests are read before the end is."""
        if not self.owes_reply:
            return False
        if self.cycle.response_started and monotonic() > self._handed_over_at + _LATE_SECONDS:
            return False
        self.cycle.keep_alive = False
        self.head.clear()  # of a further request, which will never be whole
        if not (self.cycle.response_started or self._turns):
            now = monotonic()
            asked_at = (self._request.began or now) if self._request else self._handed_over_at
            stand_in: Any = HalfClosedTransport(self.transport, max(0, asked_at + QUIET_SECONDS - now))
            self.transport = self.cycle.transport = stand_in
        return True

    def data_received(self, data: bytes) -> None:
        self.bytes_moved += len(data)
        while True:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserError:
                return self.send_400_response("")
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    return self.send_400_response("")
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self._renew_parser()
        if self.head:
            self.count_head(len(data))
        elif self._large and self._large.length - self._large.received > SMALL_BYTES:
            BodyReader(self, self._large, self._end_body_unparsed)
        return None

    def on_headers_complete(self) -> None:
        self.in_body, self.head_bytes, self.allowance = True, 0, math.inf
        is_free = self.cycle.response_complete and not (self.flow.write_paused or self.is_surplus)
        if is_free and self.is_direct and not self.server_state.lame_duck:
            try:
                usual = read_usual_head(self.head, self.parser, MAX_HEAD_BYTES)
                admitted = usual and self.routes.admit(*usual, self._respond, self.client and self.client[0])
            except OpserveError:
                admitted = None
            if admitted:
                self.head.clear()
                self._request, exchange = admitted
                self.cycle = self._direct
                self.cycle.response_complete = False
                if exchange.content_length > SMALL_BYTES:
                    self._large = IncomingBody(self._inference, *admitted)
                else:
                    self._incoming = exchange
                return
        if not self.parser.should_upgrade():
            self._hand_to_uvicorn()

    def on_body(self, body: bytes) -> None:
        if exchange := self._incoming:
            exchange.body += body  # type: ignore[operator]
        elif self._large:
            self._large.add(body)
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self.in_body = False
        if self._incoming and self._request:
            self._incoming = None
            self._inference.submit(self._request)
        elif large := self._large:
            self._large = None
            large.submit()
        elif not self.parser.should_upgrade():
            self.head.clear()  # of a chunked body's trailers
            super().on_message_complete()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._turns:
            self.loop.call_soon(self._write_turn)

    def _renew_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        # As uvicorn does, so that a request is answered though more follows its `Connection: close`.
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _end_body_unparsed(self) -> None:
        self._renew_parser()  # the old one still waits for what it never saw
        self.on_message_complete()

    def _fields(self) -> list[tuple[bytes, bytes]]:
        return list(zip(self.head[1::2], self.head[2::2], strict=True))

    def _head_without_upgrade(self) -> bytes:
        """Java's client offers HTTP/2 by default, and the parser then takes the body for that protocol."""
        fields = (b"%b: %b\r\n" % field for field in self._fields() if field[0].lower() != b"upgrade")
        return b"%b %b HTTP/1.1\r\n%b\r\n" % (self.parser.get_method(), self.head[0], b"".join(fields))

    def _hand_to_uvicorn(self) -> None:
        has_no_room = self.is_surplus and not self._is_probe()
        if has_no_room or sum(map(len, self.head)) > MAX_HEAD_BYTES:
            self.in_body = False
            self.refuse_last(error := _too_many_connections() if has_no_room else head_too_large())
            raise error  # stops the parser
        super().on_message_begin()
        self.url = self.head[0]
        for name, value in self._fields():
            super().on_header(name, value)
        self.head.clear()
        super().on_headers_complete()
        self.cycle.default_headers, self._handed_over_at = DATE_HEADERS, monotonic()
        if self.is_surplus:
            self.cycle.keep_alive = False

    def _is_probe(self) -> bool:
        path = self.head[0].partition(b"?")[0]
        return self.parser.get_method() in (b"GET", b"HEAD") and _PROBE.fullmatch(path) is not None

    def _respond(self, status: int, head: bytes, pieces: list[Bytes]) -> None:
        self._request = None
        if not self._direct.keep_alive:
            head = b"connection: close\r\n" + head
        if len(pieces) == 1 and len(pieces[0]) < _JOINED_BYTES:
            if not self.transport.is_closing():
                self.transport.write(OPENINGS[status] + head + pieces[0])
            self._end_reply()
        else:
            pieces.insert(0, OPENINGS[status] + head)
            self.pending_bytes, self._turns = sum(map(len, pieces)), in_turns(pieces)
            self._write_turn()

    def _write_turn(self) -> None:
        if self._turns is None or self.transport.is_closing():
            return
        if not self.flow.write_paused:
            turn = next(self._turns)
            self.pending_bytes -= sum(map(len, turn))
            self.transport.writelines(turn)
        self.hold_unsent()
        if not self.pending_bytes:
            self._turns = None
            self._end_reply()
        elif not self.flow.write_paused:
            self.loop.call_soon(self._write_turn)

    def _end_reply(self) -> None:
        self._direct.response_complete = True
        if not self._direct.keep_alive:
            self.transport.close()
        elif self.pipeline:
            self.on_response_complete()


def _too_many_connections() -> Unavailable:
    return Unavailable("The server has too many connections; try again shortly.", code="overloaded")
