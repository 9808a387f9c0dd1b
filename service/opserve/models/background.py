"""Runs the server's long-lived tasks, which must go on whatever happens in one of their rounds."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

log = logging.getLogger(__name__)


class Background:
    def __init__(self) -> None:
        self._tasks: list[asyncio.Task[None]] = []
        self._last_fault = ""

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(asyncio.create_task(work))

    def repeat(
        self, seconds: float, work: Callable[[], Awaitable[object]], *, first: float | None = None
    ) -> None:
        """Pauses for `seconds` before each round; for `first`, if it is given, before the first one."""

        async def rounds() -> None:
            await asyncio.sleep(seconds if first is None else first)
            while True:
                with self.logging_errors():
                    await work()
                await asyncio.sleep(seconds)

        self.start(rounds())

    @contextlib.contextmanager
    def logging_errors(self) -> Iterator[None]:
        """Logs an exception once, though a poll may meet it every second."""
        try:
            yield
        except Exception as error:
            if repr(error) != self._last_fault:
                self._last_fault = repr(error)
                log.exception("Keeping the models up to date failed.")

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
