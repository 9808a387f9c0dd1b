"""The HTTP side of inference, which the connection and the ASGI application share: one set of checks."""

import asyncio
import logging
import math
import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import parse_qsl

from starlette.types import Receive, Send

from opserve.codecs.compression import reply_encoding, request_encoding
from opserve.errors import BadRequest, NotFound, OpserveError
from opserve.http.access import Access
from opserve.http.replies import Headers, error_parts, given_request_id, log, log_request, new_request_id
from opserve.inference.dataplane import Call, DataPlane, Target

_ROUTE = re.compile(
    r"(?P<v2>/v2)?/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?/infer"
    r"|/v1/models/(?P<v1_name>[^/]+)(?:/versions/(?P<v1_version>[^/]+))?:predict"
)
_NUMBER = re.compile(r"[0-9]{1,18}")
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_JSON = b"content-type: application/json\r\n"
_BINARY = b"content-type: application/octet-stream\r\ninference-header-content-length: %d\r\n"
_ALWAYS = (
    b"%bcontent-length: %d\r\nx-request-id: %b\r\n"
    b"server-timing: decode;dur=%.3f, queue;dur=%.3f, run;dur=%.3f, encode;dur=%.3f\r\n"
)

# Takes a status, header lines that each end in CRLF, and a body.
Respond = Callable[[int, bytes, bytes], None]


class Head(NamedTuple):
    """A request line and headers that have passed every check."""

    path: str
    target: Target
    request_id: bytes | None
    content_length: int


class HttpCall(Call):
    __slots__ = ("_path", "_respond")

    def __init__(self, plane: DataPlane, head: Head, respond: Respond) -> None:
        self._path, target, request_id, _ = head
        self._respond = respond
        Call.__init__(self, plane, target, request_id or new_request_id())

    def succeeded(self, body: bytes, json_length: int | None, encoding: str | None) -> None:
        lines = _JSON if json_length is None else _BINARY % json_length
        self._reply(200, lines + b"content-encoding: %b\r\n" % encoding.encode() if encoding else lines, body)

    def failed(self, error: OpserveError) -> None:
        status, headers, body = error_parts(error)
        self._reply(
            status, _JSON + "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode(), body
        )

    def _reply(self, status: int, lines: bytes, body: bytes) -> None:
        decode, queue, run, encode = self.stages
        fields = lines, len(body), self.request_id, decode * 1e3, queue * 1e3, run * 1e3, encode * 1e3
        self._respond(status, _ALWAYS % fields, body)
        if status != 200 or log.isEnabledFor(logging.DEBUG):
            log_request("POST", self._path, status, self.request_id, decode + queue + run + encode)


class Inference:
    def __init__(self, plane: DataPlane, access: Access) -> None:
        self.plane = plane
        self._access = access

    def admit(self, path: str, query: bytes, headers: Headers) -> Head | None:
        """For a POST. None if the path is not an inference route."""
        if (route := _ROUTE.fullmatch(path)) is None:
            return None
        self._access.check_site(headers)
        self._access.check_user(headers)
        if (content_length := int(headers.get(b"content-length", 0))) > self.plane.max_body:
            raise self.plane.too_large()
        name, version = route["name"] or route["v1_name"], route["version"] or route["v1_version"]
        parameters = dict(parse_qsl(query.decode("latin-1"))) if query else {}
        target = Target(
            "oip" if route["v2"] else "plain" if route["name"] else "predict",
            name,
            version_number(name, version),
            _flag("timings", parameters.get("timings", "false")),
            _timeout(parameters.get("timeout_ms")),
            _json_length(headers.get(b"inference-header-content-length")),
            request_encoding(headers.get(b"content-encoding", b"").decode("latin-1")),
            reply_encoding(headers.get(b"accept-encoding", b"").decode("latin-1")),
        )
        return Head(path, target, given_request_id(headers), content_length)

    async def serve(self, head: Head, receive: Receive, send: Send) -> None:
        """Over ASGI."""
        reply: asyncio.Future[tuple[int, bytes, bytes]] = asyncio.get_running_loop().create_future()
        call = HttpCall(self.plane, head, lambda *parts: reply.set_result(parts))

        async def listen() -> None:
            while (message := await receive())["type"] == "http.request":
                call.feed(message.get("body", b""))
                if not message.get("more_body"):
                    call.start()

        listening = asyncio.create_task(listen())
        try:
            await asyncio.wait((reply, listening), return_when=asyncio.FIRST_COMPLETED)
        finally:
            listening.cancel()
            call.cancel()
        if reply.done():
            status, lines, body = reply.result()
            headers = [line.split(b": ", 1) for line in lines.splitlines()]
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": body})


def is_inference(path: str) -> bool:
    return _ROUTE.fullmatch(path) is not None


def version_number(name: str, version: str | None) -> int | None:
    if version is not None and not _NUMBER.fullmatch(version):
        message = f"Model {name[:200]!r} has no version {version[:40]!r}; versions are numbers."
        raise NotFound(message, code="unknown_version")
    return None if version is None else int(version)


def _flag(name: str, text: str) -> bool:
    if text.lower() not in _FLAGS:
        raise BadRequest(f"The query parameter {name} must be true or false.")
    return _FLAGS[text.lower()]


def _timeout(text: str | None) -> float | None:
    try:
        milliseconds = None if text is None else float(text)
    except ValueError:
        milliseconds = math.nan
    if milliseconds is not None and not 0 < milliseconds < math.inf:
        raise BadRequest("The query parameter timeout_ms must be a number above 0.")
    return milliseconds and milliseconds / 1000


def _json_length(header: bytes | None) -> int | None:
    if header is not None and not _NUMBER.fullmatch(header.decode("latin-1")):
        raise BadRequest("Inference-Header-Content-Length must be the length of the body's JSON, in bytes.")
    return None if header is None else int(header)
