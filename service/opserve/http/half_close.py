"""Tells a client that has only finished sending from one that has hung up, in the server.

Both send the same FIN. But a socket that is closed answers data with a reset, and the next write to it then
fails. Every reply begins with the same nine bytes, so those can be sent ahead, one at a time, to find out.
"""

import asyncio
from typing import Any

from opserve.codecs.values import Bytes

QUIET_SECONDS = 0.05  # a reply that is ready this soon after its request is sent in one piece
_START = b"HTTP/1.1 "
# The round trip is unknown, and a client may yet give up. So each pause is longer, up to 21 s in all.
_FIRST_PAUSE_SECONDS, _GROWTH = 0.001, 4


class HalfClosedTransport:
    """Stands in for the transport of a client that sends no more, before its last reply has begun."""

    def __init__(self, transport: asyncio.Transport, delay: float) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._sent_ahead = 0
        self._timer = self._loop.call_later(delay, self._send_ahead)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: Bytes) -> None:
        """The first call must have the whole status line."""
        self._timer.cancel()
        sent, self._sent_ahead = self._sent_ahead, 0
        self._transport.write(data[sent:])

    def writelines(self, pieces: list[Bytes]) -> None:
        self._timer.cancel()
        sent, self._sent_ahead = self._sent_ahead, 0
        self._transport.writelines([pieces[0][sent:], *pieces[1:]])

    def _send_ahead(self) -> None:
        sent = self._sent_ahead
        if sent < len(_START) and not self._transport.is_closing():
            self._sent_ahead += 1
            self._timer = self._loop.call_later(_FIRST_PAUSE_SECONDS * _GROWTH**sent, self._send_ahead)
            self._transport.write(_START[sent : sent + 1])
