"""The server's hold on one worker process."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from opserve.ipc.arena import Arena
from opserve.ipc.channel import frame, read_message
from opserve.ipc.mailbox import Mailbox
from opserve.ipc.pages import create_memory
from opserve.supervisor.forks import Forks


class Worker:
    """`ended` gives the exit status: minus the signal's number for a worker that one ended."""

    def __init__(
        self, leash: socket.socket, arena: Arena | None, lanes: list[Mailbox], scratch: Path
    ) -> None:
        self.arena = arena
        self.lanes = lanes
        self.scratch = scratch
        self.pid = 0
        self._leash = leash
        self._reader: asyncio.StreamReader
        self._writer: asyncio.StreamWriter
        self.ended: asyncio.Task[int]

    @classmethod
    async def start(cls, forks: Forks, scratch: Path, lanes: int = 0, lane_bytes: int = 0) -> Self:
        (leash, far_leash), (control, far_control) = socket.socketpair(), socket.socketpair()
        theirs = [far_leash.detach(), far_control.detach()]
        try:
            arena, mailboxes = _share_memory(lanes, lane_bytes, theirs) if lanes else (None, [])
            await forks.fork(theirs)
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        leash.setblocking(False)
        worker = cls(leash, arena, mailboxes, Path(tempfile.mkdtemp(dir=scratch)))
        worker._reader, worker._writer = await asyncio.open_unix_connection(sock=control)
        worker.ended = asyncio.create_task(worker._await_end())
        return worker

    def send(self, message: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> Any:
        """Raises EOFError when the worker is gone."""
        try:
            return await read_message(self._reader)
        except ConnectionError:
            raise EOFError from None

    async def relay(self, listener: Callable[[Any], None]) -> int:
        """Passes on all that the worker says, and then gives its exit status."""
        with contextlib.suppress(EOFError):
            while True:
                listener(await self.receive())
        return await asyncio.shield(self.ended)

    def keep_lanes(self, count: int) -> None:
        for mailbox in self.lanes[count:]:
            mailbox.bell.close()
        del self.lanes[count:]

    def discard(self) -> None:
        self.keep_lanes(0)
        self.arena = None
        self.kill()

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._leash.shutdown(socket.SHUT_WR)

    async def _await_end(self) -> int:
        status = b""
        with self._leash, contextlib.suppress(ConnectionError):
            status = await asyncio.get_running_loop().sock_recv(self._leash, 16)
        # Later, so that a last message which is still in the socket can be read.
        asyncio.get_running_loop().call_later(0.1, self._writer.close)
        shutil.rmtree(self.scratch, ignore_errors=True)
        return int(status or -signal.SIGKILL)  # no status: it was killed along with the fork server


def _share_memory(lanes: int, size: int, theirs: list[int]) -> tuple[Arena, list[Mailbox]]:
    """Adds the worker's descriptors to `theirs`: the arena, and then each lane's bell and memory."""
    theirs.append(create_memory("opserve-arena", size))
    arena, mailboxes = Arena(theirs[-1]), []
    for _ in range(lanes):
        bell, far_bell = socket.socketpair()
        theirs.append(far_bell.detach())
        theirs.append(create_memory("opserve-lane", size, parts=2))
        mailboxes.append(Mailbox(bell, theirs[-1], arena))
    return arena, mailboxes


def describe_exit(status: int) -> str:
    return f"exit status {status}" if status >= 0 else signal.Signals(-status).name
