"""Answers ModelInfer and ModelStreamInfer, through the server's one entry for inference."""

import asyncio
from functools import partial
from typing import Any, NoReturn

import grpc

from opserve.errors import OpserveError, Unavailable, status_of, unknown_model
from opserve.grpc.arrivals import Arrivals
from opserve.grpc.calls import (
    Context,
    Metadata,
    abort,
    address_of,
    details_of,
    headers_of,
    parse,
)
from opserve.grpc.definition import SERVICE, STREAM, message_class
from opserve.grpc.exchange import Exchange
from opserve.http.identity import Identity
from opserve.http.inference import version_number
from opserve.http.replies import Headers, log_request, request_id_of
from opserve.http.routes.common import Parts
from opserve.inference.budget import SMALL_BYTES
from opserve.inference.request import Request

_UNARY = "ModelInfer"
_MOST_UNANSWERED = 256  # of one stream, after which it is read no further
_Message, _StreamReply = message_class("ModelInferRequest"), message_class(f"{STREAM}Response")

_Submitted = tuple[Request, Exchange]


class InferenceCalls:
    def __init__(self, parts: Parts) -> None:
        self._inference, self._access = parts.inference, parts.access
        self._most_streams = parts.registry.settings.max_connections
        self._unanswered = 0  # requests, of calls and of streams
        self._arrivals = Arrivals(parts.inference, parts.registry)
        self._is_stopping = False
        self._readers: set[asyncio.Task[None]] = set()

    def stop_reading(self) -> None:
        """Streams answer what they have, and end. An idle one would otherwise hold up a shutdown."""
        self._is_stopping = True
        for reader in self._readers:
            reader.cancel()

    def admit(self, metadata: Metadata) -> Any:
        """The handler of one ModelInfer call. gRPC asks for it before it reads the message."""
        headers = headers_of(metadata)
        try:
            who = self._admit(headers)
        except OpserveError as error:
            return grpc.stream_unary_rpc_method_handler(partial(_refuse, _UNARY, headers, error))
        return grpc.unary_unary_rpc_method_handler(partial(self._infer, who, headers))

    async def _infer(self, who: Identity, headers: Headers, data: bytes, context: Context) -> bytes:
        try:
            request, exchange = self._submit(data, _UNARY, who, headers, context)
        except OpserveError as error:
            await _refuse(_UNARY, headers, error, None, context)
        try:
            outcome = await exchange.outcome
        finally:
            self._unanswered -= 1
            self._inference.cancel(request)
            if exchange.unsent:
                context.add_done_callback(exchange.release)
        if isinstance(outcome, OpserveError):
            await abort(context, outcome, request.id)
        return outcome

    async def stream(self, _: object, context: Context) -> None:
        """Its requests run side by side, and are answered in their order."""
        headers = headers_of(context.invocation_metadata())
        unanswered: asyncio.Queue[_Submitted | None] = asyncio.Queue()
        room = asyncio.Semaphore(_MOST_UNANSWERED)
        reader = asyncio.create_task(self._read(context, headers, unanswered, room))
        reader.add_done_callback(lambda _: unanswered.put_nowait(None))
        self._readers.add(reader)
        try:
            while submitted := await unanswered.get():
                await self._answer(context, headers, *submitted)
                room.release()
            if reader.cancelled():
                raise _stopping()
            reader.result()
        except OpserveError as error:
            await _refuse(STREAM, headers, error, None, context)
        finally:
            self._readers.remove(reader)
            reader.cancel()
            while not unanswered.empty():
                if submitted := unanswered.get_nowait():
                    self._forget(*submitted)

    async def _read(
        self,
        context: Context,
        headers: Headers,
        unanswered: "asyncio.Queue[_Submitted | None]",
        room: asyncio.Semaphore,
    ) -> None:
        self._admit(headers)
        while await room.acquire() and (data := await context.read()) is not grpc.aio.EOF:
            who = self._access.check_user(headers)  # a stream may outlast its token
            unanswered.put_nowait(self._submit(data, STREAM, who, headers, context))
            del data

    async def _answer(self, context: Context, headers: Headers, request: Request, exchange: Exchange) -> None:
        try:
            outcome = await exchange.outcome
            if isinstance(outcome, OpserveError):
                if headers.get(b"triton_grpc_error") == b"true":  # the client wants the stream to end
                    await abort(context, outcome, request.id)
                failure = _StreamReply(error_message=details_of(outcome), infer_response={"id": exchange.id})
                outcome = failure.SerializeToString()
            await context.write(outcome)
        finally:
            self._forget(request, exchange)

    def _forget(self, request: Request, exchange: Exchange) -> None:
        self._unanswered -= 1
        self._inference.cancel(request)
        exchange.release()

    def _admit(self, headers: Headers) -> Identity:
        """Before the message is read, so that a stranger cannot make the server hold one."""
        who = self._access.check_user(headers)
        if self._is_stopping:
            raise _stopping()
        if len(self._readers) > self._most_streams:
            raise Unavailable(
                "Too many streams are open; try again shortly, or raise --max-connections.", code="overloaded"
            )
        return who

    def _submit(
        self, data: bytes, method: str, who: Identity, headers: Headers, context: Context
    ) -> _Submitted:
        inference, message = self._inference, parse(_Message, data)
        exchange = Exchange(message, len(data), method, who, context, inference.budget)
        request = Request(message.model_name, None, request_id_of(headers), exchange)
        request.timeout = context.time_remaining()
        request.wants_profile = "timings" in message.parameters and message.parameters["timings"].bool_param
        if inference.tracer:
            request.trace = inference.tracer.begin(headers, method)
        try:
            if not who.sees(request.model):
                raise unknown_model(request.model)
            request.number = version_number(request.model, message.model_version or None)
            if len(data) > SMALL_BYTES:
                inference.budget.hold_body(request, len(data))
            # A single caller has nobody to wait for.
            (self._arrivals if self._unanswered else inference).submit(request)
        except OpserveError as error:
            inference.fail(request, error)
        self._unanswered += 1
        return request, exchange


async def _refuse(
    method: str, headers: Headers, error: OpserveError, _: object, context: Context
) -> NoReturn:
    request_id, path = request_id_of(headers), f"/{SERVICE}/{method}"
    log_request("gRPC", path, status_of(error), request_id, 0, code=error.code, address=address_of(context))
    await abort(context, error, request_id)


def _stopping() -> Unavailable:
    return Unavailable("The server is stopping; call again.", code="not_ready")
