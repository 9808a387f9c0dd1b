"""How a server learns of the others' changes without reading every log once a second.

A writer leaves a notice that names the log, then replaces `changed`. An idle poll reads only `changed`.
Notices are hints: a writer may die before it leaves one, so all logs are listed now and then.
"""

import logging
import re
import time

from opserve.errors import OpserveError
from opserve.store import disk
from opserve.store.objects import Objects

log = logging.getLogger(__name__)

CHANGED = "changed"
FULL_LISTING_SECONDS = 60.0
_NOTICE_SECONDS = 5 * FULL_LISTING_SECONDS
_ENTRY = re.compile(r"logs/([^/]+)/([0-9]{10})")
_NOTICE = re.compile(r"notices/([^/]+)\.([0-9]{10})")


class ChangeFeed:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._token: bytes | None = None
        self._next_full_listing = 0.0

    def leave(self, key: str, length: int) -> None:
        try:
            self._objects.hint(f"notices/{key}.{length:010}", b"")
            self._objects.hint(CHANGED, disk.random_name().encode())
        except OpserveError:
            log.warning("Other servers may take a minute to see the change to model '%s'.", key)

    def poll(self) -> dict[str, int]:
        """The lengths of the logs that may have grown since the last poll; at first, of all."""
        now = time.monotonic()
        token = self._objects.read(CHANGED)  # before the listing, so a change during it is seen next time
        lengths: dict[str, int] = {}
        if now >= self._next_full_listing:
            lengths = self.all_lengths()
            self._next_full_listing = now + FULL_LISTING_SECONDS
        elif token != self._token:
            lengths = self._lengths("notices", _NOTICE)
        self._token = token
        return lengths

    def all_lengths(self) -> dict[str, int]:
        return self._lengths("logs", _ENTRY)

    def sweep(self) -> None:
        notices = self._objects.list_under("notices")
        self._objects.remove(
            [key for key, age in notices if age > _NOTICE_SECONDS and _NOTICE.fullmatch(key)]
        )

    def _lengths(self, prefix: str, pattern: re.Pattern[str]) -> dict[str, int]:
        keys = sorted(listed.key for listed in self._objects.list_under(prefix))
        return {found[1]: int(found[2]) for found in map(pattern.fullmatch, keys) if found}
