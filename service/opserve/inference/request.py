"""Defines one inference request in the server, and what the transport that brings it must offer."""

import asyncio
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from opserve.codecs.interface import Interface
from opserve.codecs.values import Allocate, Values
from opserve.errors import OpserveError
from opserve.ipc.messages import Tokens
from opserve.ipc.run_profile import RunProfile

if TYPE_CHECKING:
    from opserve.inference.dispatch import Dispatcher
    from opserve.inference.splits import Split
    from opserve.models.version import Version
    from opserve.tracing.sampling import Trace


class Caller(Protocol):
    """A transport's side of one request. It hears `succeeded` or `failed` once, unless it cancels."""

    quick_bytes: int  # larger outputs are encoded on another thread

    def decodes_slowly(self, interface: Interface) -> bool:
        """Whether `decode` is to be called on another thread."""

    def decode(self, request: "Request", allocate: Allocate) -> None:
        """Sets `inputs` and `outputs` to suit `request.interface`. Called again if that is replaced."""

    def drop_body(self) -> None:
        """A large body has been decoded for the last time."""

    def encode(self, request: "Request", outputs: Values) -> Any:
        """`outputs` may hold more than `request.outputs` names."""

    def succeeded(self, request: "Request", encoded: Any) -> None: ...

    def failed(self, request: "Request", error: OpserveError) -> None: ...


@dataclass(slots=True)
class Run:
    """What a request may learn about its batch, without keeping the other requests alive."""

    started: float
    rows: int
    ended: float = 0
    output_bytes: int = 0
    is_sampled: bool = False  # it was profiled, though its `profile` may come later
    profile: RunProfile | None = None


class Request:
    """The scheduler also makes one, with no caller, for each part of a request that is split."""

    # A small model's requests spend their time on attributes.
    __slots__ = (
        *("model", "number", "id", "timeout", "wants_profile", "caller", "may_cut", "tokens"),
        *("is_drawn", "is_shadow", "trace"),
        *("version", "interface", "dispatcher", "task", "held_bytes", "finished", "stages"),
        *("inputs", "outputs", "began", "arrived", "deadline", "done", "result", "run"),
        *("size", "key", "rows", "length", "queued", "crashes", "is_suspect", "split", "whole", "first_row"),
    )
    interface: Interface  # that it was decoded for
    inputs: Values
    outputs: tuple[str, ...]
    stages: tuple[float, float, float, float]  # seconds, in the order of statistics.STAGES
    # The scheduler sets these when it takes the request.
    size: int
    rows: int
    length: int  # if it may be padded, else 0
    key: Hashable  # None: it runs alone
    first_row: int  # of a part, in its whole

    def __init__(
        self, model: str = "", number: int | None = None, id: bytes = b"", caller: Any = None
    ) -> None:
        """`number` is the version's, or None for the default one."""
        self.model, self.number, self.id = model, number, id
        self.caller: Caller = caller
        self.timeout: float | None = None
        self.wants_profile = False
        self.may_cut = True  # a text that is too long for the model
        self.is_shadow = False  # no caller waits for it, so it counts in no statistics
        self.trace: Trace | None = None  # if it is sampled for tracing

        # The entry's.
        self.is_drawn = False  # the traffic setting chose its `number`
        self.version: Version | None = None
        self.dispatcher: Dispatcher | None = None
        self.task: asyncio.Task[None] | None = None
        self.tokens: Tokens | None = None  # of its texts, if the model has a tokenizer
        self.held_bytes = 0  # of the budget
        self.finished = False  # its caller has been told, or has gone
        self.began = self.arrived = 0.0  # when it was submitted, and when it was decoded
        self.deadline = math.inf

        # The scheduler's. Once `done`, it has a `result` unless it was cancelled.
        self.done = self.queued = False
        self.result: Values | OpserveError | None = None
        self.run: Run | None = None
        self.crashes = 0
        self.is_suspect = False  # it was in a merged run that had to be stopped
        self.split: Split | None = None
        self.whole: Request | None = None
