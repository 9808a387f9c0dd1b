"""Keeps the server's fork servers: the one that starts workers, and those that a reload of ops replaced."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from opserve.errors import OpserveError
from opserve.ipc.messages import Setup
from opserve.supervisor.fork_client import ForkClient


class ForkServers:
    """A process cannot unload an op, so new code needs a new fork server."""

    def __init__(self, first: ForkClient, setup: Setup) -> None:
        self.current = first
        self._setup = setup
        self._others: list[ForkClient] = []

    @property
    def pids(self) -> list[int]:
        """The current one's comes first."""
        self._others = [other for other in self._others if not other.has_ended]
        return [each.pid for each in (self.current, *self._others)]

    async def open(self) -> None:
        await self.current.prepare(self._setup)

    @contextlib.asynccontextmanager
    async def candidate(self, seconds: float) -> AsyncIterator[ForkClient]:
        """One that has read the ops' files again. It ends afterwards, unless it has become current."""
        self._others.append(new := ForkClient())
        try:
            try:
                await asyncio.wait_for(new.prepare(self._setup), seconds)
            except TimeoutError:
                new.kill()
                message = f"The ops did not load in {seconds:.3g} s; mend them, or raise --load-timeout-s."
                raise OpserveError(message, code="invalid_ops") from None
            yield new
        finally:
            if new is not self.current:
                await new.retire()

    async def switch_to(self, new: ForkClient) -> None:
        self._others.remove(new)
        self._others.append(old := self.current)
        self.current = new
        await old.retire()

    def close(self) -> None:
        for other in self._others:
            other.kill()
        for each in (*self._others, self.current):
            each.close()
