"""Answers inference straight from the connection's callbacks, with no task, and leaves the rest to uvicorn.

A request takes this way when nothing else is under way on its connection and its headers pass every check.
Any other goes to the ASGI application, which has the same checks and the same entry.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar
from urllib.parse import unquote

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from opserve.codecs._compiled import add_field, index_fields
from opserve.errors import OpserveError
from opserve.http.exchange import Exchange
from opserve.http.inference import InferenceRoutes
from opserve.http.large_bodies import BodyReader, IncomingBody
from opserve.http.patience import MAX_HEAD_BYTES, PatientProtocol, head_too_large, in_turns
from opserve.http.replies import Headers
from opserve.inference.budget import SMALL_BYTES
from opserve.inference.request import Request
from opserve.values import Bytes

_JOINED_BYTES = 16 << 10  # a shorter body is cheaper to copy than to write by itself


class _DirectCycle:
    """What uvicorn asks of the request in progress, for pipelining and shutdown."""

    def __init__(self) -> None:
        self.response_started = self.waiting_for_100_continue = self.disconnected = False
        self.response_complete = self.keep_alive = True
        self.message_event = self

    def set(self) -> None:
        """As `message_event`: no task is waiting."""


class Connection(PatientProtocol):
    routes: ClassVar[InferenceRoutes]
    is_direct: ClassVar[bool]  # False sends everything through ASGI

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # The parser looks its callbacks up once, and these two then run no Python.
        self._url: list[bytes] = []
        self._fields: list[bytes] = []  # each name, and then its value
        self.on_url = self._url.append  # type: ignore[method-assign, assignment]
        self.on_header = partial(add_field, self._fields)  # type: ignore[method-assign]
        super().__init__(*arguments, **options)
        self._direct: Any = _DirectCycle()
        self._inference = self.routes.inference
        self._request: Request | None = None  # that is not yet answered
        self._incoming: Exchange | None = None  # whose body is arriving, if that is small
        self._large: IncomingBody | None = None  # or else
        self._turns: Iterator[list[Bytes]] | None = None  # the rest of a long reply

    def connection_lost(self, exc: Exception | None) -> None:
        request = self._request
        self._request = self._incoming = self._large = self._turns = None
        if request:
            self._inference.cancel(request)
        super().connection_lost(exc)

    def parse(self, data: bytes) -> None:
        if self.timeout_keep_alive_task:
            self._unset_keepalive_if_required()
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
                self.parser = httptools.HttpRequestParser(self)
        if self._large and self._large.length - self._large.received > SMALL_BYTES:
            BodyReader(self, self._large, self._end_body_unparsed)
        return None

    def on_message_begin(self) -> None:
        self.receiving = self.in_head = True
        self._url.clear()
        self._fields.clear()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self.head_complete()
        url = b"".join(self._url)
        if (headers := index_fields(self._fields, MAX_HEAD_BYTES - len(url))) is None:
            self.refuse(head_too_large())
            raise head_too_large()  # stops the parser
        if not (admitted := self._admit(url, headers)):
            self._hand_to_uvicorn(url)
            return
        self._request, exchange = admitted
        self.cycle = self._direct
        self._direct.response_complete, exchange.respond = False, self._respond
        if exchange.content_length > SMALL_BYTES:
            self._large = IncomingBody(self._inference, *admitted)
        else:
            self._incoming = exchange

    def on_body(self, body: bytes) -> None:
        if exchange := self._incoming:
            exchange.body += body  # type: ignore[operator]
        elif self._large:
            self._large.add(body)
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self.receiving = False
        if self._incoming and self._request:
            self._incoming = None
            self._inference.submit(self._request)
        elif large := self._large:
            self._large = None
            large.submit()
        elif not self.in_head:
            super().on_message_complete()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._turns:
            self.loop.call_soon(self._write_turn)

    def _end_body_unparsed(self) -> None:
        self.parser = httptools.HttpRequestParser(self)  # the old one still waits for what it never saw
        self.on_message_complete()

    def _pairs(self) -> list[tuple[bytes, bytes]]:
        return list(zip(self._fields[::2], self._fields[1::2], strict=True))

    def _head_without_upgrade(self) -> bytes:
        """Java's client offers HTTP/2 by default, and the parser then takes the body for that protocol."""
        fields = (b"%b: %b\r\n" % field for field in self._pairs() if field[0].lower() != b"upgrade")
        return b"%b %b HTTP/1.1\r\n%b\r\n" % (self.parser.get_method(), b"".join(self._url), b"".join(fields))

    def _admit(self, url: bytes, headers: Headers) -> tuple[Request, Exchange] | None:
        parser, cycle = self.parser, self.cycle
        is_busy = (cycle and not cycle.response_complete) or self.flow.write_paused
        if is_busy or not self.is_direct or self.server_state.lame_duck:
            return None
        is_usual = parser.get_method() == b"POST" and parser.get_http_version() == "1.1" and url.isascii()
        if not (is_usual and parser.should_keep_alive()):
            return None
        target = url.decode()
        if "#" in target or b"expect" in headers or b"transfer-encoding" in headers:
            return None
        path, _, query = target.partition("?")
        try:
            return self.routes.admit(unquote(path) if "%" in path else path, query, headers)
        except OpserveError:
            return None

    def _hand_to_uvicorn(self, url: bytes) -> None:
        super().on_message_begin()
        self.url = url
        for name, value in self._pairs():
            super().on_header(name, value)
        super().on_headers_complete()

    def _respond(self, status: int, head: bytes, pieces: list[Bytes]) -> None:
        self._request, cycle = None, self._direct
        if not cycle.keep_alive:
            head = b"connection: close\r\n" + head
        if len(pieces) == 1 and len(pieces[0]) < _JOINED_BYTES:
            if not self.transport.is_closing():
                self.transport.write(b"".join((STATUS_LINE[status], head, pieces[0])))
            self._end_reply()
        else:
            pieces.insert(0, STATUS_LINE[status] + head)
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
