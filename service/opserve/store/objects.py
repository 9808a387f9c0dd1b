"""Declares the operations that the store needs from a folder or a bucket. Runs in the server."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from opserve.errors import Unavailable
from opserve.store.records import StoredFile

log = logging.getLogger(__name__)


class Listed(NamedTuple):
    key: str
    age: float  # seconds


class DamagedFile(Exception):
    """Its argument is the path of a file that is missing or does not match its hash."""


class Objects(ABC):
    """Keys are paths with slashes. An upload is a key under which one version's files lie."""

    readers = 1  # how many reads at once are worth their threads
    _failures: tuple[type[Exception], ...] = (OSError,)  # those that mean that the store is out of reach

    def __init__(self) -> None:
        self._quiet_until = 0.0

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """The failures' messages hold addresses and paths, so they go to the log, at most once a minute."""
        try:
            yield
        except self._failures as error:
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + 60
                log.warning("The store failed: %s", str(error).partition("\n\nDebug source")[0])
            raise Unavailable(
                "The store cannot be reached or refuses this server: see the server's log, and try again.",
                code="store_unavailable",
            ) from error

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """None if there is no such key, or the store has not been made."""

    @abstractmethod
    def list_under(self, prefix: str) -> list[Listed]:
        """Every key below that folder, at any depth and in no order."""

    @abstractmethod
    def log_lengths(self, covered: Callable[[str], int]) -> dict[str, int]:
        """The highest entry number in each log. The first `covered(model)` entries need not be listed.

        The result may fall short after a long run of missing entries, which only `list_under` sees past.
        """

    @abstractmethod
    def create(self, key: str, content: bytes) -> bool:
        """Writes all or nothing, durably, unless the key is taken. True if it now holds `content`."""

    @abstractmethod
    def hint(self, key: str, content: bytes) -> None:
        """Writes something that the store can do without, so not durably."""

    @abstractmethod
    def remove(self, keys: Sequence[str]) -> None: ...

    @abstractmethod
    def new_staging(self) -> Path:
        """Makes an empty local folder, from which `put_upload` is cheap."""

    @abstractmethod
    def put_upload(self, upload: str, folder: Path, files: Sequence[StoredFile]) -> None:
        """Stores the files durably."""

    @abstractmethod
    def local_folder(self, upload: str) -> Path:
        """Where `fetch_upload` gives the files."""

    @abstractmethod
    def fetch_upload(self, upload: str, files: Sequence[StoredFile], *, cached: bool = True) -> Path:
        """A local folder with the files, just checked against their hashes. Raises DamagedFile."""

    @abstractmethod
    def remove_upload(self, upload: str) -> None: ...

    @abstractmethod
    def forget_upload(self, upload: str) -> None:
        """Drops any local copy of an upload that another server has removed."""

    @abstractmethod
    def old_uploads(self, seconds: float) -> set[str]:
        """The uploads, and local copies of uploads, in which nothing has been written for that long."""

    @abstractmethod
    def staging_folders(self) -> list[Path]:
        """Where `new_staging` makes its folders."""
