"""Keeps the server's account of memory: what each worker holds, and which jobs wait for room.

It decides nothing. The reconciler reads it, unloads versions, and grants or refuses each claim.
"""

import asyncio
import contextlib
import itertools
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic

from opserve.errors import InvalidModel, Problem, Unavailable, invalid_model
from opserve.supervisor.fork_servers import ForkServers
from opserve.supervisor.handle import Worker
from opserve.supervisor.needs import Need
from opserve.system.process_memory import shared_bytes, usage_of

_WATCH_SECONDS = 0.01  # in which a worker can fill some tens of megabytes
_ids = itertools.count(1)

# The id of the version that this task is loading. Its copy and its build are part of that.
loading_version: ContextVar[int | None] = ContextVar("loading_version", default=None)


class NoRoom(Exception):
    """A claim was refused: it would not fit even if it were alone."""


@dataclass(eq=False)
class Claim:
    """One worker's memory, from before it starts until it has ended."""

    need: Need
    is_load: bool
    id: int = field(default_factory=lambda: next(_ids))
    version: int | None = field(default_factory=loading_version.get)
    since: float = field(default_factory=monotonic)  # it was made, or granted, or its job was done
    answer: asyncio.Future[None] = field(default_factory=asyncio.Future)
    worker: Worker | None = None
    reserved: int = 0  # for its peak, until its job is done
    used: int = 0
    peak: int = 0
    shared: int = 0  # with the fork server and other workers, and so not its own
    is_outgrown: bool = False  # its worker was killed for taking room that others had

    @property
    def size(self) -> int:
        return max(self.reserved, self.used)


class Ledger:
    def __init__(self, limit: int, longest_wait: float, forks: ForkServers) -> None:
        self.limit = limit
        self.base = 0  # the server and its fork servers
        self.buffers = 0  # through which tensors reach the workers
        self.waiting: dict[int, Claim] = {}
        self.granted: dict[int, Claim] = {}
        self.by_worker: dict[Worker, Claim] = {}
        self.notify: Callable[[], None] = lambda: None  # the reconciler, of a change
        self._longest_wait = longest_wait
        self._forks = forks
        self._inherited = 0  # by each worker, from the fork server

    @property
    def total(self) -> int:
        return self.base + self.buffers + sum(claim.size for claim in self.granted.values())

    # For the reconciler.

    def grant(self, id: int, size: int) -> None:
        claim = self.granted[id] = self.waiting.pop(id)
        claim.reserved, claim.shared, claim.since = size, self._inherited, monotonic()
        claim.answer.set_result(None)

    def refuse(self, id: int) -> None:
        self.waiting.pop(id).answer.set_exception(NoRoom())

    def measure_base(self) -> None:
        server, fork_server, *replaced = map(usage_of, (os.getpid(), *self._forks.pids))
        self.base = server.resident + fork_server.resident + sum(each.anonymous for each in replaced)
        self.buffers = server.buffers
        self._inherited = fork_server.anonymous

    def measure(self, worker: Worker) -> None:
        if (claim := self.by_worker.get(worker)) and worker.pid:
            usage = usage_of(worker.pid)
            claim.used = max(0, usage.resident - claim.shared)
            claim.peak = max(claim.peak, usage.peak - self._inherited)

    # For the supervisor.

    @contextlib.asynccontextmanager
    async def room(self, need: Need, *, is_load: bool) -> AsyncIterator[Claim]:
        """Waits for room, and keeps it reserved. What the worker holds after that counts until it ends."""
        claim = Claim(need, is_load)
        self.waiting[claim.id] = claim
        self.notify()
        try:
            await self._await_answer(claim)
            yield claim
        finally:
            claim.reserved, claim.since = 0, monotonic()
            self.waiting.pop(claim.id, None)
            if claim.worker is None:
                self.granted.pop(claim.id, None)
            self.notify()

    @contextlib.contextmanager
    def watching(self, claim: Claim, worker: Worker) -> Iterator[None]:
        """A job may take more than was reserved, while there is room. Beyond that its worker is killed."""
        claim.worker, self.by_worker[worker] = worker, claim
        worker.ended.add_done_callback(lambda _: self._forget(worker))
        watch = asyncio.create_task(self._watch(claim, worker))
        try:
            yield
        finally:
            watch.cancel()

    async def settle(self, claim: Claim, worker: Worker) -> None:
        """Finds what a worker that has loaded its model holds alone, which is what unloading it frees."""
        claim.shared = await asyncio.to_thread(shared_bytes, worker.pid) or claim.shared
        self.measure(worker)

    def refusal(self, least: int) -> InvalidModel:
        message = (
            f"The model needs at least {least >> 20} MiB at its peak, but --max-memory-mb is "
            f"{self.limit >> 20} and the server itself takes {self.base >> 20} MiB of that; "
            "give the server more memory and raise --max-memory-mb, or use a smaller model."
        )
        return invalid_model([Problem("error", "not_enough_memory", message)])

    async def _await_answer(self, claim: Claim) -> None:
        try:
            async with asyncio.timeout(self._longest_wait):
                await claim.answer
        except TimeoutError:
            raise Unavailable(
                f"No room for {claim.need.expected >> 20} MiB came free in {self._longest_wait:.3g} s, with "
                f"{self.total >> 20} of {self.limit >> 20} MiB in use; try again, or raise --max-memory-mb.",
                code="overloaded",
            ) from None

    async def _watch(self, claim: Claim, worker: Worker) -> None:
        while not claim.is_outgrown:
            await asyncio.sleep(_WATCH_SECONDS)
            self.measure(worker)
            if claim.used > claim.reserved:
                claim.is_outgrown = self.total > self.limit
                self.notify()
        worker.kill()

    def _forget(self, worker: Worker) -> None:
        del self.granted[self.by_worker.pop(worker).id]
        self.notify()
