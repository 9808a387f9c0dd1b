"""Holds one ModelStreamInfer call, whose requests run side by side and are answered in their order."""

import asyncio
from collections.abc import Callable

import grpc

from opserve.errors import DeadlineExceeded, Unavailable
from opserve.grpc.calls import Context, Failure
from opserve.grpc.definition import STREAM, message_class
from opserve.grpc.exchange import Exchange
from opserve.inference.request import Request
from opserve.settings import ServerSettings

_MOST_UNANSWERED = 256
_Reply = message_class(f"{STREAM}Response")

Submitted = tuple[Request, Exchange]


class Stream:
    def __init__(
        self,
        context: Context,
        settings: ServerSettings,
        submit: Callable[[bytes], Submitted],
        forget: Callable[[Request], None],
    ) -> None:
        self._context, self._submit, self._forget = context, submit, forget
        self._stall_seconds = settings.client_timeout_s
        self._free_bytes = settings.max_body_mb << 20  # so that a fast sender waits, and is not refused
        self._has_room = asyncio.Event()
        self._unanswered: asyncio.Queue[Submitted | None] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read())
        self._reader.add_done_callback(lambda _: self._unanswered.put_nowait(None))

    def stop_reading(self) -> None:
        self._reader.cancel()

    async def answer(self, ends_at_error: bool) -> None:
        """Raises for a fault of the stream, and not for one of a request."""
        try:
            while submitted := await self._unanswered.get():
                request, exchange = submitted
                try:
                    if isinstance(outcome := await exchange.outcome, Failure):
                        if ends_at_error:
                            outcome.end(self._context, request.id)
                            return
                        reply = _Reply(error_message=outcome.details, infer_response={"id": exchange.id})
                        outcome = reply.SerializeToString()
                    await self._write(outcome)
                finally:
                    self._end(request, exchange)
            if self._reader.cancelled():
                raise stopping()
            self._reader.result()
        except grpc.aio.InternalError:  # the client has cancelled it
            pass
        finally:
            self._reader.cancel()
            while not self._unanswered.empty():
                if submitted := self._unanswered.get_nowait():
                    self._end(*submitted)

    async def _read(self) -> None:
        while (data := await self._context.read()) is not grpc.aio.EOF:
            self._unanswered.put_nowait(self._submit(data))
            self._free_bytes -= len(data)
            del data
            while self._free_bytes <= 0 or self._unanswered.qsize() >= _MOST_UNANSWERED:
                self._has_room.clear()
                await self._has_room.wait()

    async def _write(self, reply: bytes) -> None:
        try:
            async with asyncio.timeout(self._stall_seconds + (len(reply) >> 20)):
                await self._context.write(reply)
        except TimeoutError:
            raise DeadlineExceeded("The stream's replies were not read; read them as they come.") from None

    def _end(self, request: Request, exchange: Exchange) -> None:
        self._forget(request)
        if exchange.release:
            exchange.release()
        self._free_bytes += exchange.size
        self._has_room.set()


def stopping() -> Unavailable:
    return Unavailable("The server is stopping; call again.", code="not_ready")
