"""Decodes one inference request's body and writes its HTTP reply, in the server."""

import logging
from collections.abc import Callable
from typing import Any

import orjson

from opserve.codecs._compiled import reply_head
from opserve.codecs.codec import Codec
from opserve.codecs.compression import MAX_COMPRESSED_REPLY, compress
from opserve.codecs.interface import Interface
from opserve.codecs.values import LARGE_BYTES, Allocate, Bytes, Values
from opserve.errors import OpserveError
from opserve.http.identity import Identity
from opserve.http.replies import error_parts, log, log_request
from opserve.inference.request import Request
from opserve.inference.timings_report import NOT_PROFILED, describe_run

_JSON = b"content-type: application/json\r\n"
_BINARY = b"content-type: application/octet-stream\r\ninference-header-content-length: %d\r\n"
_COMPRESSED_ON_THE_LOOP = 4 << 10

# Takes a status, header lines with the empty one that ends them, and the body in pieces.
Respond = Callable[[int, bytes, list[Bytes]], None]


class Exchange:
    """A `Caller`. Its owner gathers the `body` before it submits the request."""

    __slots__ = (
        *("path", "codec", "content_length", "respond", "who", "address", "body"),
        *("json_length", "decompress", "reply_encoding", "quick_bytes", "_form"),
    )

    def __init__(
        self,
        path: str,
        codec: Codec,
        content_length: int,
        respond: Respond,
        who: Identity,
        address: str | None,
    ) -> None:
        self.path, self.codec, self.who, self.address = path, codec, who, address
        self.content_length, self.respond = content_length, respond
        self.body: Bytes = b""
        self.json_length: int | None = None
        self.decompress: Callable[[Bytes], Bytes] | None = None
        self.reply_encoding: str | None = None
        self.quick_bytes = LARGE_BYTES

    def compress_reply(self, encoding: str) -> None:
        self.reply_encoding, self.quick_bytes = encoding, _COMPRESSED_ON_THE_LOOP

    def decodes_slowly(self, interface: Interface) -> bool:
        if self.decompress:
            return True
        if len(self.body) <= LARGE_BYTES:
            return False
        return self.json_length is None or self.json_length > LARGE_BYTES or interface.converts_binary

    def decode(self, request: Request, allocate: Allocate) -> None:
        body = self.decompress(self.body) if self.decompress else self.body
        request.inputs, request.outputs, timeout, self._form = self.codec.decode(
            request.interface.compiled, body, self.json_length, allocate
        )
        if timeout and not request.timeout:
            request.timeout = timeout

    def drop_body(self) -> None:
        self.body = b""

    def encode(self, request: Request, outputs: Values) -> tuple[bytes, list[Bytes]]:
        extra = b',"timings":%b' % orjson.dumps(timings_of(request)) if request.wants_profile else b""
        pieces, json_length = self.codec.encode(
            request.interface.compiled, outputs, request.outputs, self._form, request.id, extra
        )
        lines = request.interface.version_header + (_JSON if json_length is None else _BINARY % json_length)
        if (encoding := self.reply_encoding) and sum(map(len, pieces)) <= MAX_COMPRESSED_REPLY:
            return lines + b"content-encoding: %b\r\n" % encoding.encode(), compress(pieces, encoding)
        return lines, pieces

    def succeeded(self, request: Request, encoded: tuple[bytes, list[Bytes]]) -> None:
        lines, pieces = encoded
        self.respond(200, reply_head(lines, pieces, request.id, request.stages), pieces)
        if log.isEnabledFor(logging.DEBUG):
            self._log(request, 200, None)

    def failed(self, request: Request, error: OpserveError) -> None:
        status, headers, body = error_parts(error)
        lines = _JSON + "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
        if request.version:
            lines += request.interface.version_header
        self.respond(status, reply_head(lines, [body], request.id, request.stages), [body])
        self._log(request, status, error.code)

    def _log(self, request: Request, status: int, code: str | None) -> None:
        log_request(
            *("POST", self.path, status, request.id, sum(request.stages)),
            code=code,
            model=request.model,
            version=request.version.number if request.version else request.number,
            caller=self.who.name,
            address=self.address,
        )


def timings_of(request: Request) -> dict[str, Any]:
    assert request.run
    assert request.version
    if request.run.profile:
        return {"nodes": describe_run(request.run.profile), "batch_rows": request.run.rows}
    reason = request.version.timings_unavailable or NOT_PROFILED
    return {"nodes": [], "batch_rows": request.run.rows, "unavailable": reason}
