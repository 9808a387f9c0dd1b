"""One inference request, and what the transport that brings it must offer."""

import asyncio
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from opserve.codecs.interface import Interface
from opserve.errors import OpserveError
from opserve.run_profile import RunProfile
from opserve.values import Allocate, Values

if TYPE_CHECKING:
    from opserve.inference.dispatch import Dispatcher
    from opserve.inference.splits import Split
    from opserve.models.version import Version

Decoded = tuple[Values, tuple[str, ...], float | None]  # inputs, the outputs' names, and a timeout


class Caller(Protocol):
    """A transport's side of one request. It hears `succeeded` or `failed` once, unless it cancels."""

    def decodes_slowly(self, interface: Interface) -> bool:
        """Whether `decode` is to be called on another thread."""

    def decode(self, interface: Interface, allocate: Allocate) -> Decoded:
        """Called again if the version is replaced meanwhile."""

    def drop_body(self) -> None:
        """A large body has been decoded for the last time."""

    def encodes_slowly(self, output_bytes: int) -> bool:
        """Whether `encode` is to be called on another thread."""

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
    profile: RunProfile | None = None


class Request:
    """The scheduler also makes one, with no caller, for each part of a request that is split."""

    # A small model's requests spend their time on attributes.
    __slots__ = (
        *("model", "number", "id", "timeout", "wants_profile", "caller"),
        *("version", "interface", "dispatcher", "task", "held_bytes", "finished", "stages", "deliver"),
        *("inputs", "outputs", "began", "arrived", "deadline", "done", "result", "run"),
        *("size", "key", "rows", "length", "queued", "crashes", "split", "whole", "first_row"),
    )
    interface: Interface  # that it was decoded for
    inputs: Values
    outputs: tuple[str, ...]
    stages: tuple[float, float, float, float]  # seconds, in the order of statistics.STAGES
    deliver: Callable[["Request"], None]  # called once the scheduler has settled it
    first_row: int  # of a part, in its whole

    def __init__(
        self,
        model: str = "",
        number: int | None = None,
        id: bytes = b"",
        timeout: float | None = None,
        wants_profile: bool = False,
        caller: Any = None,
    ) -> None:
        """`number` is the version's, or None for the default one."""
        self.model, self.number, self.id = model, number, id
        self.timeout, self.wants_profile = timeout, wants_profile
        self.caller: Caller = caller

        # The entry's.
        self.version: Version | None = None
        self.dispatcher: Dispatcher | None = None
        self.task: asyncio.Task[None] | None = None
        self.held_bytes = 0  # of the budget
        self.finished = False  # its caller has been told, or has gone
        self.began = self.arrived = 0.0  # when it was submitted, and when it was decoded
        self.deadline = math.inf

        # The scheduler's. Once `done`, it has a `result` unless it was cancelled.
        self.done = self.queued = False
        self.result: Values | OpserveError | None = None
        self.run: Run | None = None
        self.size = self.length = self.crashes = 0
        self.rows = 1
        self.key: Hashable = None  # None: it runs alone
        self.split: Split | None = None
        self.whole: Request | None = None
