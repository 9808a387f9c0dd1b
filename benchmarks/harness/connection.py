"""A client for large messages, whose own copies would otherwise cost as much as the server's work."""

import http.client
import socket
import sys
import time

from harness.requests import TIMEOUT_SECONDS

CHUNK_BYTES = 1 << 20


class Connection:
    """Sends messages that were made beforehand, and reads every reply into the same small buffer."""

    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._buffer = bytearray(CHUNK_BYTES)
        self.reply_bytes = 0
        self.reply_encoding: str | None = None

    def exchange(self, message: bytes) -> float:
        """Returns the seconds from the first byte sent to the last one read."""
        began = time.monotonic()
        self._socket.sendall(message)
        with http.client.HTTPResponse(self._socket) as reply:
            reply.begin()
            if reply.status != 200:
                sys.exit(f"A request failed with {reply.status}: {reply.read(500)!r}")
            self.reply_bytes = sum(iter(lambda: reply.readinto(self._buffer), 0))
            self.reply_encoding = reply.getheader("Content-Encoding")
        return time.monotonic() - began

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()
