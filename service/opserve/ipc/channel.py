"""Sends messages between the server and a worker over a socket, as pickles that follow their length."""

import pickle
import socket
import struct
import threading
from typing import TYPE_CHECKING, cast

from opserve.ipc.messages import ToServer, ToWorker

if TYPE_CHECKING:
    import asyncio  # it would cost the workers megabytes, since it brings ssl

_LENGTH = struct.Struct("<Q")


def frame(message: ToServer | ToWorker) -> bytes:
    payload = pickle.dumps(message)
    return _LENGTH.pack(len(payload)) + payload


async def read_message(reader: "asyncio.StreamReader") -> ToServer:
    """The server's end. Raises EOFError when the worker is gone."""
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return cast(ToServer, pickle.loads(await reader.readexactly(length)))


class Channel:
    """The worker's end: any thread may send, and one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: ToServer) -> None:
        framed = frame(message)
        with self._sending:
            self._connection.sendall(framed)

    def receive(self) -> ToWorker:
        self._reader.read(_LENGTH.size)
        return cast(ToWorker, pickle.load(self._reader))
