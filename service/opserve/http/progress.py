"""Answers a request whose work takes minutes, in the server. It can show progress, and hanging up ends it."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from opserve.errors import BadRequest, OpserveError, file_fault, status_of
from opserve.http.replies import JsonResponse

LINES = "application/x-ndjson"

Work = Callable[[Callable[[str], None]], Coroutine[Any, Any, tuple[int, Any]]]  # gives a status and a body

_REPEAT_SECONDS = 0.5  # a quiet connection is closed by proxies, and hides that its client has gone

T = TypeVar("T")


async def until_hang_up(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """For a request whose body has been read, so that nothing but its end can come."""
    task, hang_up = asyncio.create_task(work), asyncio.ensure_future(receive())
    hang_up.add_done_callback(lambda _: task.cancel())
    try:
        await asyncio.wait([task])
    finally:
        hang_up.cancel()
    if task.cancelled():
        raise BadRequest("The connection closed before the reply was ready.", code="cancelled")
    return task.result()


class LongResponse(Response):
    """With `in_lines`, it is a 200 with a line of JSON for each report, and one for the outcome."""

    def __init__(self, work: Work, *, in_lines: bool) -> None:
        super().__init__()
        self._work, self._in_lines = work, in_lines

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reports: asyncio.Queue[str | None] = asyncio.Queue()
        outcome = asyncio.create_task(self._outcome(receive, reports.put_nowait))
        outcome.add_done_callback(lambda _: reports.put_nowait(None))
        if self._in_lines:
            await send(
                {"type": "http.response.start", "status": 200, "headers": [(b"content-type", LINES.encode())]}
            )
        doing = "Starting"
        while not (outcome.done() and reports.empty()):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REPEAT_SECONDS):
                    doing = await reports.get() or doing
            if self._in_lines:
                await _send_line(send, {"progress": doing}, is_last=False)
        status, body = await outcome
        if self._in_lines:
            await _send_line(send, {"status": status, "body": body}, is_last=True)
        else:
            await JsonResponse(body, status)(scope, receive, send)

    async def _outcome(self, receive: Receive, report: Callable[[str], None]) -> tuple[int, Any]:
        try:
            return await until_hang_up(receive, self._work(report))
        except (OpserveError, OSError) as raised:
            error = raised if isinstance(raised, OpserveError) else file_fault(raised)
            return status_of(error), error.to_json()


async def _send_line(send: Send, line: Any, *, is_last: bool) -> None:
    body = orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)
    await send({"type": "http.response.body", "body": body, "more_body": not is_last})
