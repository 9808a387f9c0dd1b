"""Answers inference straight from the connection's callbacks, with no task, and leaves the rest to uvicorn.

A request takes this way when nothing else is under way on its connection and its headers pass every check.
Any other goes to the ASGI application, which has the same checks and the same data plane.
"""

from typing import Any, ClassVar
from urllib.parse import unquote

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from opserve.errors import OpserveError
from opserve.http.inference import Head, HttpCall, Inference
from opserve.http.patience import MAX_HEAD_BYTES, PatientProtocol, head_too_large

_NEEDS_UVICORN = {b"expect", b"transfer-encoding"}
_JOINED_BYTES = 16 << 10  # a shorter body is cheaper to copy than to write by itself
_KNOWN_HEADS = 1024
_KNOWN_HEAD_BYTES = 1024

# Clients repeat their request line and headers to the byte, and the same bytes pass the same checks.
_known_heads: dict[bytes, Head] = {}


class _DirectCycle:
    """What uvicorn asks of the request in progress, for pipelining and shutdown."""

    def __init__(self) -> None:
        self.response_started = self.waiting_for_100_continue = self.disconnected = False
        self.response_complete = self.keep_alive = True
        self.message_event = self

    def set(self) -> None:
        """As `message_event`: no task is waiting."""


class Connection(PatientProtocol):
    inference: ClassVar[Inference | None]  # None sends everything through ASGI

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._direct: Any = _DirectCycle()
        self._plane = self.limits.plane
        self._fields: list[tuple[bytes, bytes]] = []
        self._heads: list[Head | None] = []  # of the requests that began in the latest data
        self._body_bytes = 0  # that the parser found in the latest data
        self._incoming: HttpCall | None = None  # whose body is arriving
        self._missing = 0  # bytes of that body, if its head was known and so the parser has seen neither
        self._call: HttpCall | None = None  # that is not yet answered

    def connection_lost(self, exc: Exception | None) -> None:
        call, self._call, self._incoming = self._call, None, None
        if call:
            call.cancel()
        super().connection_lost(exc)

    def parse(self, data: bytes) -> None:
        if self.timeout_keep_alive_task:
            self._unset_keepalive_if_required()
        if self.receiving:
            return self._take_body(data) if self._missing else self._feed_parser(data)
        text = data[: data.find(b"\r\n\r\n", 0, _KNOWN_HEAD_BYTES) + 4]
        head = _known_heads.get(text)
        if not (head and self._is_free()):
            self._feed_parser(data)
            return self._remember(text, len(data))
        call, body = self._begin(head), data[len(text) :]
        if len(body) == head.content_length:
            call.feed(body)
            return call.start()
        self.head_complete()
        self.receiving, self._incoming, self._missing = True, call, head.content_length
        return self._take_body(body)

    def on_message_begin(self) -> None:
        self.receiving = self.in_head = True
        self.url = b""
        self._fields = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self.head_complete()
        if len(self.url) + sum(len(name) + len(value) for name, value in self._fields) > MAX_HEAD_BYTES:
            self.refuse(head_too_large())
            raise head_too_large()  # stops the parser
        head = self._admit() if self._is_free() else None
        self._heads.append(head)
        if head:
            self._incoming = self._begin(head)
        else:
            self._hand_to_uvicorn()

    def on_body(self, body: bytes) -> None:
        if self._incoming:
            self._body_bytes += len(body)
            self._incoming.feed(body)
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self.receiving = False
        if call := self._incoming:
            self._incoming = None
            call.start()
        elif not self.in_head:
            super().on_message_complete()

    def _take_body(self, data: bytes) -> None:
        assert self._incoming
        body, following = data[: self._missing], data[self._missing :]
        self._missing -= len(body)
        self._incoming.feed(body)
        if not self._missing:
            self.on_message_complete()
        if following:
            self._feed_parser(following)

    def _feed_parser(self, data: bytes) -> None:
        self._heads.clear()
        self._body_bytes = 0
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserError:
                return self.send_400_response("")
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    return self.send_400_response("")
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)

    def _head_without_upgrade(self) -> bytes:
        """Java's client offers HTTP/2 by default, and the parser then takes the body for that protocol."""
        fields = (b"%b: %b\r\n" % field for field in self._fields if field[0].lower() != b"upgrade")
        return b"%b %b HTTP/1.1\r\n%b\r\n" % (self.parser.get_method(), self.url, b"".join(fields))

    def _remember(self, text: bytes, length: int) -> None:
        """If the data was all or the start of one request for the direct way, and `text` its head."""
        head = self._heads[0] if len(self._heads) == 1 else None
        is_head = text.startswith(b"POST ") and text.endswith(b"\r\n\r\n")
        if head and is_head and len(text) + self._body_bytes == length:
            if len(_known_heads) == _KNOWN_HEADS:
                _known_heads.clear()
            _known_heads[text] = head

    def _is_free(self) -> bool:
        idle = self.cycle is None or self.cycle.response_complete
        return idle and not (self.flow.write_paused or self.server_state.lame_duck)

    def _admit(self) -> Head | None:
        parser, headers = self.parser, {name.lower(): value.rstrip(b" \t") for name, value in self._fields}
        usual = parser.get_method() == b"POST" and parser.get_http_version() == "1.1" and self.url.isascii()
        simple = b"#" not in self.url and _NEEDS_UVICORN.isdisjoint(headers)
        if not (self.inference and usual and simple and parser.should_keep_alive()):
            return None
        path, _, query = self.url.partition(b"?")
        try:
            return self.inference.admit(unquote(path), query, headers)
        except OpserveError:
            return None

    def _begin(self, head: Head) -> HttpCall:
        self.cycle = self._direct
        self._direct.response_complete = False
        self._call = call = HttpCall(self._plane, head, self._respond)
        return call

    def _hand_to_uvicorn(self) -> None:
        url, fields, self._fields = self.url, self._fields, []
        super().on_message_begin()
        self.url = url
        for name, value in fields:
            super().on_header(name, value)
        super().on_headers_complete()

    def _respond(self, status: int, lines: bytes, body: bytes) -> None:
        cycle, transport = self._direct, self.transport
        self._call, cycle.response_complete = None, True
        if transport.is_closing():
            return
        parts = (
            STATUS_LINE[status],
            lines,
            b"\r\n" if cycle.keep_alive else b"connection: close\r\n\r\n",
            body,
        )
        if len(body) < _JOINED_BYTES:
            transport.write(b"".join(parts))
        else:
            transport.writelines(parts)
        if not cycle.keep_alive:
            transport.close()
        elif self.pipeline:
            self.on_response_complete()
