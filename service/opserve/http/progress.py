"""Answers a request whose work takes minutes, in the server. It can show progress, and hanging up ends it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from opserve.errors import OpserveError, file_fault, status_of
from opserve.http.replies import JsonResponse

LINES = "application/x-ndjson"

Work = Callable[[Callable[[str], None]], Awaitable[tuple[int, Any]]]  # gives a status and a body

_GONE = 499  # for the log, as nginx has it


class LongResponse(Response):
    """With `in_lines`, it is a 200 with a line of JSON for each report, and one for the outcome."""

    def __init__(self, work: Work, *, in_lines: bool) -> None:
        super().__init__()
        self._work, self._in_lines = work, in_lines

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reports: asyncio.Queue[str | None] = asyncio.Queue()
        work = asyncio.create_task(self._outcome(reports.put_nowait))
        work.add_done_callback(lambda _: reports.put_nowait(None))
        hang_up = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
        hang_up.add_done_callback(lambda _: work.cancel())
        try:
            if self._in_lines:
                await send(
                    {
                        "type": "http.response.start",
                        "status": 200,
                        "headers": [(b"content-type", LINES.encode())],
                    }
                )
            while (report := await reports.get()) is not None:
                if self._in_lines:
                    await _send_line(send, {"progress": report}, is_last=False)
        finally:
            hang_up.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([work])
        status, body = (_GONE, {}) if work.cancelled() else work.result()
        if self._in_lines:
            await _send_line(send, {"status": status, "body": body}, is_last=True)
        else:
            await JsonResponse(body, status)(scope, receive, send)

    async def _outcome(self, report: Callable[[str], None]) -> tuple[int, Any]:
        try:
            return await self._work(report)
        except (OpserveError, OSError) as raised:
            error = raised if isinstance(raised, OpserveError) else file_fault(raised)
            return status_of(error), error.to_json()


async def _send_line(send: Send, line: Any, *, is_last: bool) -> None:
    body = orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)
    await send({"type": "http.response.body", "body": body, "more_body": not is_last})
