"""Keeps calls that block on the disk off the server's event loop."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Callable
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
