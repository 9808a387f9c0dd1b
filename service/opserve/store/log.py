"""Reads one model's log and appends to it. Runs in the server.

Entries are numbered, and each is created only if its number is free, so writers need no lock. None is ever
removed: a writer that had fallen behind would find its number free again, and commit where nobody reads.
"""

import json
import logging
import threading
import time
import uuid
from collections.abc import Callable

from opserve.errors import OpserveError, Unavailable
from opserve.store import checkpoint, entries
from opserve.store.checkpoint import Position
from opserve.store.history import Entry, History
from opserve.store.objects import Objects

log = logging.getLogger(__name__)


class ModelLog:
    def __init__(self, objects: Objects, key: str) -> None:
        self.history = History()
        self._objects = objects
        self._key = key
        self._position: Position | None = None  # the last entry in `history`
        self._known_length = 0
        self._checkpointed = 0  # where a checkpoint was last loaded, saved or attempted
        self._resumed_at: set[Position] = set()  # where reading has paused and gone on, since then
        self._lock = threading.RLock()

    def has_entries(self) -> bool:
        return self._objects.read(entries.entry_key(self._key, 1)) is not None

    def entries_covered(self) -> int:
        """How many entries a listing may skip, because they have been read or a checkpoint covers them."""
        if not self.history.sequence:
            with self._lock:
                self._load_checkpoint()
        return self.history.sequence

    def read_to(self, length: int) -> History:
        """Applies the entries that a listing has shown to exist, and asks for no others."""
        with self._lock:
            self._known_length = max(self._known_length, length)
            return self._read(to_end=False)

    def catch_up(self) -> History:
        """Applies entries until the next one does not exist."""
        with self._lock:
            return self._read(to_end=True)

    def replay(self, length: int) -> History:
        """Applies the first `length` entries, and neither reads nor saves a checkpoint."""
        with self._lock:
            while self.history.sequence < length:
                if (content := self._objects.read(self._next_key())) is None:
                    raise self._damaged("is missing")
                self._apply(content)
            return self.history

    def entry(self, sequence: int) -> Entry:
        """One that is known to exist. Any number of threads may ask at once."""
        content = self._objects.read(entries.entry_key(self._key, sequence))
        if (line := entries.checked_json(content or b"")) is None:
            raise self._damaged("does not match its hash" if content else "is missing", sequence)
        return dict(json.loads(line))

    def append(self, decide: Callable[[History], Entry | None]) -> History:
        """Appends what `decide` makes of the latest state, if anything. A lost race asks it again."""
        with self._lock:
            self._check_still_there()
            while (entry := decide(self.catch_up())) is not None:
                content = entries.encode({**entry, "time": time.time(), "id": uuid.uuid4().hex})
                if self._objects.create(self._next_key(), content):
                    self._apply(content)
                    break
            result = self.history  # the next step may move on to other writers' entries
            self._renew_checkpoint()
            return result

    def _read(self, *, to_end: bool) -> History:
        far_behind = self._known_length - self.history.sequence >= checkpoint.INTERVAL
        if far_behind or (to_end and not self.history.sequence):
            self._load_checkpoint()
        start = self._position
        while to_end or self.history.sequence < self._known_length:
            content = self._objects.read(self._next_key())
            if content is None:
                if self.history.sequence < self._known_length:
                    raise self._damaged("is missing")
                break
            if start:
                self._resumed_at.add(start)
            self._apply(content)
        self._renew_checkpoint()
        return self.history

    def _next_key(self) -> str:
        return entries.entry_key(self._key, self.history.sequence + 1)

    def _apply(self, content: bytes) -> None:
        line = entries.checked_json(content)
        if line is None:
            raise self._damaged("does not match its hash")
        try:
            self.history = self.history.after(json.loads(line))
        except KeyError:
            raise Unavailable(
                f"Model '{self._key}' was changed by a newer release of opserve: upgrade this server.",
                code="store_format",
            ) from None
        except (TypeError, ValueError):
            raise self._damaged("is malformed") from None
        self._position = Position(self.history.sequence, entries.sha256(content))

    def _load_checkpoint(self) -> bool:
        """Moves to the stored checkpoint, unless this server has read further."""
        found = checkpoint.load(self._objects, self._key)
        if found is None or found[0].sequence < self.history.sequence:
            return False
        self.history, self._position = found
        self._checkpointed = self.history.sequence
        self._resumed_at.clear()
        return True

    def _renew_checkpoint(self) -> None:
        """Saves one at each multiple of the interval. Readers do too, since an older release saves none."""
        due = self.history.sequence // checkpoint.INTERVAL > self._checkpointed // checkpoint.INTERVAL
        if not due or self._position is None or self._load_checkpoint():
            return
        self._checkpointed = self.history.sequence  # a read-only store is not tried again at every read
        try:
            # If the log was replaced between two reads, this history mixes two logs. A restart cures that,
            # but would not once the mixture had been saved.
            if all(position.is_in_log(self._objects, self._key) for position in self._resumed_at):
                self._resumed_at.clear()
                checkpoint.save(self._objects, self._key, self.history, self._position)
        except OpserveError:
            log.warning("No checkpoint was saved for model '%s', which only makes a start slower.", self._key)

    def _check_still_there(self) -> None:
        """An entry appended to a log that was emptied or restored meanwhile would follow a gap."""
        if self._position and not self._position.is_in_log(self._objects, self._key):
            raise Unavailable(
                f"The stored log of model '{self._key}' was removed or replaced while this server ran: "
                "restart the server.",
                code="store_replaced",
            )

    def _damaged(self, fault: str, sequence: int | None = None) -> OpserveError:
        number = sequence or self.history.sequence + 1
        return OpserveError(
            f"Entry {number} in the stored log of model '{self._key}' {fault}: "
            "restore it from a backup, or upload the model under another name.",
            code="corrupt_file",
        )
