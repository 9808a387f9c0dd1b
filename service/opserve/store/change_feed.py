"""Tells a server which logs have grown, so that it need not read each once a second. Runs in the server.

After a commit, the writer publishes a change marker: an empty file under `notices/` whose name gives the
log and its length. It then replaces the file `changed`, which is all that an idle poll reads. A writer may
die before it publishes, so the logs themselves are listed once a minute.
"""

import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress

from opserve.errors import OpserveError
from opserve.store import disk
from opserve.store.entries import highest_numbers
from opserve.store.objects import Objects

log = logging.getLogger(__name__)

CHANGED = "changed"
FULL_LISTING_SECONDS = 60.0
_MARKER_SECONDS = 5 * FULL_LISTING_SECONDS
_MARKERS = "notices"
_MARKER = re.compile(_MARKERS + r"/([^/]+)\.([0-9]{10})")


class ChangeFeed:
    def __init__(self, objects: Objects, entries_covered: Callable[[str], int]) -> None:
        """`entries_covered` says how much of a model's log a full listing may skip."""
        self._objects = objects
        self._entries_covered = entries_covered
        self._token: bytes | None = None
        self._next_full_listing = 0.0

    def publish(self, key: str, length: int) -> None:
        try:
            self._objects.hint(_marker(key, length), b"")
            self._objects.hint(CHANGED, disk.random_name().encode())
        except OpserveError:
            log.warning("Other servers may take a minute to see the change to model '%s'.", key)
            return
        if length > 1:
            with suppress(OpserveError):  # the sweep removes a marker that stays
                self._objects.remove([_marker(key, length - 1)])

    def poll(self) -> dict[str, int]:
        """The lengths of the logs that may have grown since the last poll; at first, of all."""
        now = time.monotonic()
        token = self._objects.read(CHANGED)  # before the listing, so a change during it is seen next time
        lengths: dict[str, int] = {}
        if now >= self._next_full_listing:
            lengths = self._objects.log_lengths(self._entries_covered)
            self._next_full_listing = now + FULL_LISTING_SECONDS
        elif token != self._token:
            lengths = highest_numbers((key for key, _ in self._objects.list_under(_MARKERS)), _MARKER)
        self._token = token
        return lengths

    def sweep(self) -> None:
        """Removes the markers whose changes every server has found by a full listing."""
        listed = self._objects.list_under(_MARKERS)
        self._objects.remove([key for key, age in listed if age > _MARKER_SECONDS and _MARKER.fullmatch(key)])


def _marker(key: str, length: int) -> str:
    return f"{_MARKERS}/{key}.{length:010}"
