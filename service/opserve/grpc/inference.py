"""Answers ModelInfer and ModelStreamInfer, through the server's one entry for inference."""

from functools import partial
from typing import Any

import grpc

from opserve.errors import OpserveError, Unavailable, status_of, unknown_model
from opserve.grpc.arrivals import Arrivals
from opserve.grpc.calls import Context, Failure, Metadata, address_of, headers_of, parse
from opserve.grpc.definition import SERVICE, STREAM, message_class
from opserve.grpc.exchange import Exchange
from opserve.grpc.stream import Stream, Submitted, stopping
from opserve.http.identity import Identity
from opserve.http.inference import version_number
from opserve.http.replies import Headers, log_request, request_id_of
from opserve.http.routes.common import Parts
from opserve.inference.budget import SMALL_BYTES
from opserve.inference.request import Request

_UNARY = "ModelInfer"
_Message = message_class("ModelInferRequest")


class InferenceCalls:
    def __init__(self, parts: Parts) -> None:
        self._inference, self._access = parts.inference, parts.access
        self._settings = parts.registry.settings
        self._unanswered = 0  # requests, of calls and of streams
        self._arrivals = Arrivals(parts.inference, parts.registry)
        self._is_stopping = False
        self._streams: set[Stream] = set()

    def stop_reading(self) -> None:
        """Streams answer what they have, and end. An idle one would otherwise hold up a shutdown."""
        self._is_stopping = True
        for stream in self._streams:
            stream.stop_reading()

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
            return await _refuse(_UNARY, headers, error, None, context)
        try:
            outcome = await exchange.outcome
        finally:
            self._forget(request)
            if exchange.release:
                context.add_done_callback(exchange.release)
        return outcome.end(context, request.id) if isinstance(outcome, Failure) else outcome

    async def stream(self, _: object, context: Context) -> None:
        def submit(data: bytes) -> Submitted:
            who = self._access.check_user(headers)  # a stream may outlast its token
            return self._submit(data, STREAM, who, headers, context)

        headers, stream = headers_of(context.invocation_metadata()), None
        try:
            self._admit(headers)
            if len(self._streams) >= self._settings.max_connections:
                message = "Too many streams are open; try again shortly, or raise --max-connections."
                raise Unavailable(message, code="overloaded")
            self._streams.add(stream := Stream(context, self._settings, submit, self._forget))
            await stream.answer(ends_at_error=headers.get(b"triton_grpc_error") == b"true")
        except OpserveError as error:
            await _refuse(STREAM, headers, error, None, context)
        finally:
            self._streams.discard(stream)

    def _forget(self, request: Request) -> None:
        self._unanswered -= 1
        self._inference.cancel(request)

    def _admit(self, headers: Headers) -> Identity:
        """Before the message is read, so that a stranger cannot make the server hold one."""
        who = self._access.check_user(headers)
        if self._is_stopping:
            raise stopping()
        return who

    def _submit(
        self, data: bytes, method: str, who: Identity, headers: Headers, context: Context
    ) -> Submitted:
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


async def _refuse(method: str, headers: Headers, error: OpserveError, _: object, context: Context) -> bytes:
    request_id, path = request_id_of(headers), f"/{SERVICE}/{method}"
    log_request("gRPC", path, status_of(error), request_id, 0, code=error.code, address=address_of(context))
    return Failure.of(error).end(context, request_id)
