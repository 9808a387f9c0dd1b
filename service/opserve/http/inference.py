"""Matches the server's inference routes and checks their headers, for direct and ASGI requests alike."""

import asyncio
import math
import re
from functools import partial
from urllib.parse import parse_qsl

from starlette.types import Receive, Send

from opserve.codecs.codec import OIP, PLAIN, PREDICT
from opserve.codecs.compression import decompress, reply_encoding, request_encoding
from opserve.codecs.values import Bytes
from opserve.errors import BadRequest, NotFound, unknown_model
from opserve.http.access import Access
from opserve.http.exchange import Exchange, Respond
from opserve.http.large_bodies import IncomingBody, body_too_large
from opserve.http.replies import Headers, request_id_of
from opserve.http.timeouts import in_turns
from opserve.inference.entry import Inference
from opserve.inference.request import Request

_ROUTE = re.compile(r"(/v2|(/v1)|)/models/([^/]+)(?:/versions/([^/]+))?(?(2):predict|/infer)")
_CODECS = {"": PLAIN, "/v2": OIP, "/v1": PREDICT}
_SPAN_NAMES = {
    "": "POST /models/{name}/infer",
    "/v2": "POST /v2/models/{name}/infer",
    "/v1": "POST /v1/models/{name}:predict",
}
_NUMBER = re.compile(r"[0-9]{1,18}")
_FLAGS = {"true": True, "1": True, "false": False, "0": False}

Admitted = tuple[Request, Exchange]


class InferenceRoutes:
    def __init__(self, inference: Inference, access: Access) -> None:
        self.inference = inference
        self._access = access

    def admit(
        self, path: str, query: str, headers: Headers, respond: Respond, address: str | None
    ) -> Admitted | None:
        """Checks the head of a POST. None if the path is not an inference route."""
        if (route := _ROUTE.fullmatch(path)) is None:
            return None
        self._access.check_site(headers)
        who = self._access.check_user(headers)
        if (content_length := int(headers.get(b"content-length", 0))) > self.inference.max_body:
            raise body_too_large(self.inference.max_body)
        prefix, _, name, version = route.groups()
        if not who.sees(name):
            raise unknown_model(name)
        exchange = Exchange(path, _CODECS[prefix], content_length, respond, who, address)
        number = version_number(name, version) if version else None
        request = Request(name, number, request_id_of(headers), exchange)
        if tracer := self.inference.tracer:
            request.trace = tracer.begin(headers, _SPAN_NAMES[prefix])
        if query:
            parameters = dict(parse_qsl(query))
            request.wants_profile = _flag("timings", parameters.get("timings", "false"))
            request.timeout = _timeout(parameters.get("timeout_ms"))
        if b"inference-header-content-length" in headers:
            exchange.json_length = _json_length(headers[b"inference-header-content-length"])
        if b"content-encoding" in headers and (sent := request_encoding(headers[b"content-encoding"])):
            exchange.decompress = partial(decompress, encoding=sent, limit=self.inference.max_body)
        if b"accept-encoding" in headers and (
            wanted := reply_encoding(headers[b"accept-encoding"], headers.get(b"user-agent", b""))
        ):
            exchange.compress_reply(wanted)
        return request, exchange

    async def serve(
        self, path: str, query: str, headers: Headers, address: str | None, receive: Receive, send: Send
    ) -> bool:
        """A POST over ASGI. False if the path is not an inference route."""
        reply: asyncio.Future[tuple[int, bytes, list[Bytes]]] = asyncio.get_running_loop().create_future()
        if not (
            admitted := self.admit(path, query, headers, lambda *parts: reply.set_result(parts), address)
        ):
            return False
        listening = asyncio.create_task(self._listen(IncomingBody(self.inference, *admitted), receive))
        try:
            await asyncio.wait((reply, listening), return_when=asyncio.FIRST_COMPLETED)
        finally:
            listening.cancel()
            self.inference.cancel(admitted[0])
        if reply.done():
            await self._send(send, *reply.result())
        return True

    async def _listen(self, body: IncomingBody, receive: Receive) -> None:
        """Ends when the client hangs up."""
        while (message := await receive())["type"] == "http.request":
            body.add(message.get("body", b""))
            if not message.get("more_body"):
                body.submit()

    async def _send(self, send: Send, status: int, head: bytes, pieces: list[Bytes]) -> None:
        headers = [line.split(b": ", 1) for line in head.splitlines() if line]
        budget, unsent = self.inference.budget, sum(map(len, pieces))
        budget.free_bytes -= unsent
        try:
            await send({"type": "http.response.start", "status": status, "headers": headers})
            for turn in in_turns(pieces):
                body = b"".join(turn)
                budget.free_bytes, unsent = budget.free_bytes + len(body), unsent - len(body)
                await send({"type": "http.response.body", "body": body, "more_body": unsent > 0})
                if unsent:
                    await asyncio.sleep(0)  # `send` pauses only for a client that has fallen behind
        finally:
            budget.free_bytes += unsent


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


def _json_length(header: bytes) -> int:
    if not _NUMBER.fullmatch(header.decode("latin-1")):
        raise BadRequest("Inference-Header-Content-Length must be the length of the body's JSON, in bytes.")
    return int(header)
