"""Keeps the server's `Date` header up to date, so that no reply has to format one."""

import asyncio
import time
from email.utils import formatdate

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from opserve.errors import STATUSES

# Both are changed in place, so that a reply has the time at which it is sent, however long it took.
OPENINGS: dict[int, bytes] = {}  # by status: the status line and the header
DATE_HEADERS: list[tuple[bytes, bytes]] = []  # the same for uvicorn


def keep_date() -> None:
    """Calls itself again at the start of each second, as long as the event loop runs."""
    now = time.time()
    date = formatdate(now, usegmt=True).encode()
    DATE_HEADERS[:] = [(b"date", date)]
    for status in (200, *STATUSES.values()):
        OPENINGS[status] = b"%bdate: %b\r\n" % (STATUS_LINE[status], date)
    asyncio.get_running_loop().call_later(1.001 - now % 1, keep_date)
