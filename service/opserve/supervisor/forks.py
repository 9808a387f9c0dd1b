"""The server's hold on the fork server. Light to import, so that the fork server can start first."""

import asyncio
import os
import pickle
import re
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from opserve.errors import OpserveError, Unavailable

_WITHHELD = re.compile(r"^(AWS|AZURE|MINIO)_|(^|_)TOKEN(_|$)|SECRET|PASSW|CREDENTIAL|_KEY(_|$)", re.I)
_IMPOSED = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's threads would not survive a fork, nor fit the thread budget
}


class Forks:
    def __init__(self) -> None:
        self._greeting = b""
        self._turn = asyncio.Lock()
        self._launch()

    async def prepare(self, ops: Sequence[str], log_format: str, log_level: str, scratch: Path) -> None:
        """Loads the custom ops. `scratch` is removed when the server ends, however it does."""
        self._greeting = pickle.dumps((list(ops), log_format, log_level, scratch))
        await self._greet()

    async def fork(self, descriptors: Sequence[int]) -> None:
        """Starts a worker with these: its leash, its control socket, and two for each lane."""
        async with self._turn:
            if self._process.poll() is not None:
                self._socket.close()
                self._launch()
                await self._greet()
            while True:
                try:
                    socket.send_fds(self._socket, [b"f"], descriptors)
                    return
                except BlockingIOError:
                    await asyncio.sleep(0.01)
                except OSError as error:
                    raise Unavailable(f"No worker could be started ({error.strerror}); try again.") from None

    def close(self) -> None:
        """Ends all workers."""
        self._socket.close()
        if not self._greeting:
            self._process.kill()
        self._process.wait()

    def _launch(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        inherited = {k: v for k, v in os.environ.items() if not _WITHHELD.search(k)}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "opserve.worker.fork_server", str(theirs.fileno())],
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
        refusal = (
            pickle.loads(answer)
            if answer
            else "The runtime or a custom op crashed while loading; check --ops."
        )
        if refusal:
            raise OpserveError(refusal, code="invalid_ops")
