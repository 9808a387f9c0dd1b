"""Decodes one inference request that came over gRPC, and writes its reply."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import orjson

from opserve.codecs.codec import OIP
from opserve.codecs.interface import Interface
from opserve.codecs.values import LARGE_BYTES, Allocate, Values
from opserve.errors import OpserveError, status_of
from opserve.grpc.calls import Context, Failure, address_of
from opserve.grpc.definition import SERVICE, STREAM, message_class
from opserve.grpc.tensors import add_outputs, as_body
from opserve.http.exchange import timings_of
from opserve.http.identity import Identity
from opserve.http.replies import log, log_request
from opserve.inference.budget import SMALL_BYTES, Budget
from opserve.inference.request import Request

_Reply, _StreamReply = message_class("ModelInferResponse"), message_class(f"{STREAM}Response")


class Exchange:
    """A `Caller`. Its `outcome` is the reply's bytes, or the error."""

    quick_bytes = LARGE_BYTES

    def __init__(
        self, message: Any, size: int, method: str, who: Identity, context: Context, budget: Budget
    ) -> None:
        self.outcome: asyncio.Future[bytes | Failure] = asyncio.get_running_loop().create_future()
        self.id: str = message.id
        self.release: Callable[..., None] | None = None  # for when a large reply is sent, or never will be
        self._message, self.size, self._method = message, size, method
        self._who, self._context, self._budget = who, context, budget

    def decodes_slowly(self, interface: Interface) -> bool:
        return self.size > LARGE_BYTES and (
            interface.converts_binary or self.size > 16 * LARGE_BYTES or not self._message.raw_input_contents
        )

    def decode(self, request: Request, allocate: Allocate) -> None:
        request.inputs, request.outputs, timeout, self._form = OIP.decode(
            request.interface.compiled, *as_body(self._message, allocate), allocate
        )
        if timeout:
            request.timeout = min(timeout, request.timeout or timeout)

    def drop_body(self) -> None:
        self._message = None

    def encode(self, request: Request, outputs: Values) -> bytes:
        whole = reply = _Reply()
        if self._method == STREAM:
            whole = _StreamReply()
            reply = whole.infer_response
            reply.parameters["triton_final_response"].bool_param = True
        interface = request.interface
        reply.model_name, reply.model_version, reply.id = interface.name, str(interface.version), self.id
        add_outputs(reply, interface, outputs, request.outputs, self._form)
        if request.wants_profile:
            reply.parameters["timings"].string_param = orjson.dumps(timings_of(request))
        return whole.SerializeToString()  # type: ignore[no-any-return]

    def succeeded(self, request: Request, encoded: bytes) -> None:
        if not self.outcome.done():
            if len(encoded) > SMALL_BYTES:
                self._budget.free_bytes -= len(encoded)
                self.release = partial(_give_back, self._budget, len(encoded))
            self.outcome.set_result(encoded)
        if log.isEnabledFor(logging.DEBUG):
            self._log(request, 200, None)

    def failed(self, request: Request, error: OpserveError) -> None:
        self._message = None
        if not self.outcome.done():
            self.outcome.set_result(Failure.of(error))
        self._log(request, status_of(error), error.code)

    def _log(self, request: Request, status: int, code: str | None) -> None:
        log_request(
            *("gRPC", f"/{SERVICE}/{self._method}", status, request.id, sum(request.stages)),
            code=code,
            model=request.model,
            version=request.version.number if request.version else request.number,
            caller=self._who.name,
            address=address_of(self._context),
        )


def _give_back(budget: Budget, size: int, *_: object) -> None:
    """No method: gRPC keeps its callback in a cycle, which would hold the reply until a collection."""
    budget.free_bytes += size
