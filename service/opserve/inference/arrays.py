"""Lets code in the server that has NumPy arrays await an inference."""

import asyncio
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from opserve.codecs._compiled import check_arrays
from opserve.codecs.interface import Interface
from opserve.codecs.values import Allocate, Values
from opserve.errors import OpserveError
from opserve.inference.request import Request
from opserve.inference.statistics import STAGES
from opserve.ipc.messages import Tokens

if TYPE_CHECKING:
    from opserve.inference.entry import Inference
    from opserve.tracing.sampling import Trace


class Answer(NamedTuple):
    version: int
    outputs: Values
    tokens: Tokens | None


async def infer(
    inference: "Inference",
    model: str,
    inputs: Values,
    *,
    version: int | None = None,
    outputs: Sequence[str] = (),
    timeout: float | None = None,
    request_id: bytes = b"",
    may_cut: bool = True,
    trace: "Trace | None" = None,
) -> Answer:
    """The inputs pass the same checks as a body's. Cancelling the task withdraws the request."""
    caller = _ArrayCaller(inputs, tuple(outputs))
    request = Request(model, version, request_id, caller)
    request.timeout, request.may_cut, request.trace = timeout, may_cut, trace
    return await _await(inference, request, caller)


async def run_in_shadow(
    inference: "Inference", model: str, version: int, inputs: Values, outputs: tuple[str, ...]
) -> tuple[Values, float]:
    """Also gives the seconds of the run."""
    request = Request(model, version, b"", caller := _ArrayCaller(inputs, outputs))
    request.is_shadow = True
    return (await _await(inference, request, caller)).outputs, request.stages[STAGES.index("run")]


async def _await(inference: "Inference", request: Request, caller: "_ArrayCaller") -> Answer:
    inference.submit(request)
    try:
        return await caller.answer
    finally:
        inference.cancel(request)


class _ArrayCaller:
    quick_bytes = sys.maxsize

    def __init__(self, inputs: Values, outputs: tuple[str, ...]) -> None:
        self.answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._inputs, self._outputs = inputs, outputs

    def decodes_slowly(self, interface: Interface) -> bool:
        return False

    def decode(self, request: Request, allocate: Allocate) -> None:
        request.inputs, request.outputs = check_arrays(
            request.interface.compiled, self._inputs, self._outputs
        )

    def drop_body(self) -> None:
        """It has none."""

    def encode(self, request: Request, outputs: Values) -> Answer:
        return Answer(
            request.interface.version, {name: outputs[name] for name in request.outputs}, request.tokens
        )

    def succeeded(self, request: Request, encoded: Answer) -> None:
        if not self.answer.cancelled():
            self.answer.set_result(encoded)

    def failed(self, request: Request, error: OpserveError) -> None:
        if not self.answer.cancelled():
            self.answer.set_exception(error)
