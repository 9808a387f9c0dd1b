"""Starts the fork server, and asks it for workers. It runs in the server.

It imports little, so that the fork server can import the runtime while the server imports the rest.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import re
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opserve.errors import OpserveError, Unavailable

if TYPE_CHECKING:
    from opserve.ipc.messages import Setup
    from opserve.ipc.user_ops import UserOp

_WITHHELD = re.compile(
    r"^(AWS|AZURE|MINIO)_|^OTEL_.*HEADERS|(^|_)TOKEN(_|$)|SECRET|PASSW|CREDENTIAL|_KEY(_|$)", re.I
)
_IMPOSED = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's threads would not survive a fork, nor fit the thread budget
}
_generations = itertools.count()

log = logging.getLogger(__name__)


class ForkClient:
    def __init__(self) -> None:
        self.generation = next(_generations)
        self.ops: tuple[UserOp, ...] = ()  # that the user has added
        self._greeting = b""
        self._turn = asyncio.Lock()
        self._launch()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    async def prepare(self, setup: "Setup") -> None:
        """Loads the custom ops."""
        self._greeting = pickle.dumps(setup)
        await self._greet()

    async def fork(self, descriptors: Sequence[int]) -> None:
        """Starts a worker with these: its lifeline, its control socket, and two for each instance."""
        async with self._turn:
            if self.has_ended:
                self._socket.close()
                self._launch()
                before = self.ops
                await self._greet()
                if self.ops != before:
                    self.generation = next(_generations)
                    log.warning("The fork server had ended, and its successor has loaded edited ops.")
            try:
                await self._send(b"f", descriptors)
            except OSError as error:
                raise Unavailable(f"No worker could be started ({error.strerror}); try again.") from None

    async def retire(self) -> None:
        """The fork server ends with its last worker."""
        async with self._turn:
            with contextlib.suppress(OSError):  # it has ended already
                await self._send(b"r", [])

    def kill(self) -> None:
        """Ends it with its workers, even if it is stuck in an op's import."""
        self._process.kill()

    def close(self) -> None:
        """Ends all workers."""
        self._socket.close()
        if not self._greeting:
            self._process.kill()
        self._process.wait()

    async def _send(self, request: bytes, descriptors: Sequence[int]) -> None:
        while True:
            try:
                socket.send_fds(self._socket, [request], descriptors)
                return
            except BlockingIOError:
                await asyncio.sleep(0.01)

    def _launch(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        inherited = {k: v for k, v in os.environ.items() if not _WITHHELD.search(k)}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "opserve.fork_server", str(theirs.fileno())],
                env=inherited | _IMPOSED,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr.fileno(),  # what a Python op prints must not mix with a command's output
                process_group=0,  # Ctrl-C is for the server, which then finishes its requests
            )

    async def _greet(self) -> None:
        try:
            self._socket.send(self._greeting)
            answer = await asyncio.get_running_loop().sock_recv(self._socket, 1 << 20)
        except ConnectionError:
            answer = b""
        if not answer:
            message = "The runtime or a custom op crashed while loading; check --ops."
            raise OpserveError(message, code="invalid_ops")
        if isinstance(outcome := pickle.loads(answer), OpserveError):
            raise outcome
        self.ops = outcome
