"""One model's log: numbered entries, each made by create-if-absent, so that writers need no lock."""

import hashlib
import json
import threading
import time
import uuid
from collections.abc import Callable

from opserve.errors import OpserveError, Unavailable
from opserve.store.history import Entry, History
from opserve.store.objects import Objects


class ModelLog:
    def __init__(self, objects: Objects, key: str) -> None:
        self.history = History()
        self._objects = objects
        self._key = key
        self._last_entry: bytes | None = None
        self._known_length = 0
        self._lock = threading.RLock()

    def has_entries(self) -> bool:
        return self._objects.read(self._entry_key(1)) is not None

    def read_to(self, length: int) -> History:
        """Applies the entries that a listing has shown to exist, and asks for no others."""
        with self._lock:
            self._known_length = max(self._known_length, length)
            while self.history.sequence < self._known_length:
                if not self._read_next():
                    raise self._damaged("is missing")
            return self.history

    def catch_up(self) -> History:
        with self._lock:
            self.read_to(0)
            while self._read_next():
                pass
            return self.history

    def append(self, decide: Callable[[History], Entry | None]) -> History:
        """Appends what `decide` makes of the latest state, if anything. A lost race asks it again."""
        with self._lock:
            self._check_still_there()
            while (entry := decide(self.catch_up())) is not None:
                content = _encode({**entry, "time": time.time(), "id": uuid.uuid4().hex})
                if self._objects.create(self._entry_key(self.history.sequence + 1), content):
                    self._apply(content)
                    break
            return self.history

    def _read_next(self) -> bool:
        content = self._objects.read(self._entry_key(self.history.sequence + 1))
        if content is not None:
            self._apply(content)
        return content is not None

    def _entry_key(self, sequence: int) -> str:
        return f"logs/{self._key}/{sequence:010}"

    def _apply(self, content: bytes) -> None:
        line = content.partition(b"\n")[0]
        if content != _with_hash(line):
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
        self._last_entry = content

    def _check_still_there(self) -> None:
        """An entry appended to a log that was emptied or restored meanwhile would follow a gap."""
        if (
            self._last_entry
            and self._objects.read(self._entry_key(self.history.sequence)) != self._last_entry
        ):
            raise Unavailable(
                f"The stored log of model '{self._key}' was removed or replaced while this server ran: "
                "restart the server.",
                code="store_replaced",
            )

    def _damaged(self, fault: str) -> OpserveError:
        return OpserveError(
            f"Entry {self.history.sequence + 1} in the stored log of model '{self._key}' {fault}: "
            "restore it from a backup, or upload the model under another name.",
            code="corrupt_file",
        )


def _encode(entry: Entry) -> bytes:
    return _with_hash(json.dumps(entry, separators=(",", ":")).encode())


def _with_hash(line: bytes) -> bytes:
    return b"%s\n%s\n" % (line, hashlib.sha256(line).hexdigest().encode())
