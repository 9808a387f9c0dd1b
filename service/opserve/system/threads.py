"""Keeps calls that block on the disk off the server's event loop."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


@contextlib.asynccontextmanager
async def in_thread(make: Callable[[], contextlib.AbstractContextManager[T]]) -> AsyncIterator[T]:
    """Makes, enters and leaves a context on another thread."""
    stack = contextlib.ExitStack()
    entered = await asyncio.to_thread(lambda: stack.enter_context(make()))
    try:
        yield entered
    finally:
        await asyncio.shield(asyncio.to_thread(stack.__exit__, *sys.exc_info()))


async def to_the_end(work: Awaitable[T]) -> T:
    """Puts off a cancellation until the work is done, since a thread of it cannot be stopped half way."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
