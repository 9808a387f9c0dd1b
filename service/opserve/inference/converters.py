"""Decodes large requests and encodes large replies on threads of the server, one thread a core."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic
from typing import Any, TypeVar

from opserve.inference.cores import Cores
from opserve.inference.overload import HangUps, too_late
from opserve.inference.request import Request

T = TypeVar("T")


class Converters:
    """Decoding can be a server's whole load, so this queue sheds overload as the scheduler does."""

    def __init__(self, cores: Cores) -> None:
        self._cores = cores
        self._threads = ThreadPoolExecutor(cores.total, "convert")
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[Request, asyncio.Future[None]]] = deque()
        self._hang_ups = HangUps()

    async def encode(self, function: Callable[..., T], *arguments: Any) -> T:
        """Goes before all that waits to be decoded, since its run has been paid for."""
        self._cores.conversions += 1
        return await self._convert(function, arguments)

    async def decode(self, request: Request, function: Callable[..., T], *arguments: Any) -> T:
        turn = self._loop.create_future()
        self._waiting.append((request, turn))
        self._give_turns()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and not turn.exception():
                self._end_turn()
            if request.finished:
                self._hang_ups.hung_up(request, monotonic())
            raise
        finally:
            del turn  # as in `_convert`
        return await self._convert(function, arguments)

    async def _convert(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        work = self._threads.submit(function, *arguments)
        work.add_done_callback(self._hear_thread)  # a thread goes on even if its caller has gone
        try:
            return await asyncio.wrap_future(work)
        finally:
            del work  # its error refers to this frame, and that cycle would keep the body in memory

    def _hear_thread(self, _: Future[Any]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._end_turn)

    def _end_turn(self) -> None:
        self._cores.conversions -= 1
        self._give_turns()

    def _give_turns(self) -> None:
        waiting, now = self._waiting, monotonic()
        while waiting and self._cores.conversions < self._cores.total:
            oldest, turn = waiting[0]
            if turn.done():
                waiting.popleft()
            elif len(waiting) > 1 and now - oldest.began > oldest.deadline - now:
                waiting.popleft()  # the other half of its time is for the run
                turn.set_exception(too_late(oldest, now))
            else:
                _, turn = waiting.pop() if self._hang_ups.will_leave(oldest, now) else waiting.popleft()
                if not turn.done():
                    self._cores.conversions += 1
                    turn.set_result(None)
