"""Represents one worker process in the server: its sockets, its shared memory and its exit status."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from opserve.ipc.arena import Arena
from opserve.ipc.channel import frame, read_message
from opserve.ipc.mailbox import Mailbox
from opserve.ipc.messages import ToServer, ToWorker
from opserve.ipc.pages import create_memory
from opserve.supervisor.fork_client import ForkClient

_REMOVERS = ThreadPoolExecutor(1, "remove")  # the loop's own threads are gone when the last worker ends


class Worker:
    """`ended` gives the exit status: minus the signal's number for a worker that one ended."""

    def __init__(
        self, lifeline: socket.socket, arena: Arena | None, mailboxes: list[Mailbox], scratch: Path
    ) -> None:
        self.arena = arena
        self.mailboxes = mailboxes
        self.scratch = scratch  # which the worker makes
        self.pid = 0
        self.is_retired = False  # it ends once it has answered the requests that it has
        self.is_killed = False
        self._lifeline = lifeline
        self._reader: asyncio.StreamReader
        self._writer: asyncio.StreamWriter
        self.ended: asyncio.Task[int]

    @classmethod
    async def start(
        cls, fork_client: ForkClient, scratch: Path, instances: int = 0, instance_bytes: int = 0
    ) -> Self:
        (lifeline, far_lifeline), (control, far_control) = socket.socketpair(), socket.socketpair()
        theirs = [far_lifeline.detach(), far_control.detach()]
        lifeline.setblocking(False)
        try:
            arena, mailboxes = _share_memory(instances, instance_bytes, theirs) if instances else (None, [])
            worker = cls(lifeline, arena, mailboxes, scratch / uuid.uuid4().hex)
            await fork_client.fork(theirs)
            worker._reader, worker._writer = await asyncio.open_unix_connection(sock=control)
        except BaseException:
            lifeline.close()  # which ends the worker, if there is one
            raise
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        worker.ended = asyncio.create_task(worker._await_end())
        return worker

    def send(self, message: ToWorker) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> ToServer:
        """Raises EOFError when the worker is gone."""
        try:
            return await read_message(self._reader)
        except ConnectionError:
            raise EOFError from None

    async def relay(self, listener: Callable[[ToServer], None]) -> int:
        """Passes on all that the worker says, and then gives its exit status."""
        with contextlib.suppress(EOFError):
            while True:
                listener(await self.receive())
        return await asyncio.shield(self.ended)

    def keep_instances(self, count: int) -> None:
        for mailbox in self.mailboxes[count:]:
            mailbox.socket.close()
        del self.mailboxes[count:]

    def discard(self) -> None:
        self.keep_instances(0)
        self.arena = None
        self.kill()

    def kill(self) -> None:
        self.is_killed = True
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    async def _await_end(self) -> int:
        status = b""
        with self._lifeline, contextlib.suppress(ConnectionError):
            status = await asyncio.get_running_loop().sock_recv(self._lifeline, 16)
        # Later, so that a last message which is still in the socket can be read.
        asyncio.get_running_loop().call_later(0.1, self._writer.close)
        _REMOVERS.submit(shutil.rmtree, self.scratch, ignore_errors=True)
        return int(status or -signal.SIGKILL)  # no status: it was killed along with the fork server


def _share_memory(instances: int, size: int, theirs: list[int]) -> tuple[Arena, list[Mailbox]]:
    """Adds the worker's descriptors to `theirs`: the arena, and then each instance's socket and memory."""
    theirs.append(create_memory("opserve-arena", size))
    arena, mailboxes = Arena(theirs[-1]), []
    for _ in range(instances):
        connection, far_end = socket.socketpair()
        theirs.append(far_end.detach())
        theirs.append(create_memory("opserve-instance", size, parts=2))
        mailboxes.append(Mailbox(connection, theirs[-1], arena))
    return arena, mailboxes


def describe_exit(status: int) -> str:
    names = {-known.value: known.name for known in signal.Signals}  # most real-time signals have no name
    return f"exit status {status}" if status >= 0 else names.get(status, f"signal {-status}")
