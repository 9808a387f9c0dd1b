"""Records the status of each path that a scan reads, to tell cheaply if any changed. Runs in the server."""

import errno
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES)
_STAMPS_A_SECOND = 500
_LONGEST_REST_SECONDS = 10
_CLOCK_TICK_NS = 2_000_000_000  # the coarsest among file systems


class Stamp(NamedTuple):
    """A path's status. Writing a file changes its ctime, even if its size and mtime are kept."""

    mode: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


class Snapshot:
    """Links are followed. A path out of reach counts as absent, but a failing disk raises OSError."""

    def __init__(self) -> None:
        self._started_ns = time.time_ns()
        self._stamps: dict[str, tuple[int, ...] | None] = {}
        self._trustworthy = True
        self._checked = time.monotonic()

    def is_due(self) -> bool:
        """Very large folders are checked less often, so that an idle server stays idle."""
        rest = min(len(self._stamps) // _STAMPS_A_SECOND, _LONGEST_REST_SECONDS)
        return not self._trustworthy or time.monotonic() - self._checked >= rest

    def is_current(self) -> bool:
        self._checked = time.monotonic()
        try:
            return self._trustworthy and all(_stamp(path) == seen for path, seen in self._stamps.items())
        except OSError:
            return False

    def distrust(self) -> None:
        """Makes the next scan read the folders again, even if no stamp has changed."""
        self._trustworthy = False

    def stamp(self, path: Path) -> Stamp | None:
        key = str(path)
        if key not in self._stamps:
            self._stamps[key] = _stamp(key)
        if (seen := self._stamps[key]) is None:
            return None
        stamp = Stamp(*seen)
        if abs(self._started_ns - stamp.ctime_ns) < _CLOCK_TICK_NS:
            self.distrust()  # a second change within the same tick would leave the same stamp
        return stamp

    def is_file(self, path: Path) -> bool:
        return (stamp := self.stamp(path)) is not None and stat.S_ISREG(stamp.mode)

    def is_folder(self, path: Path) -> bool:
        return (stamp := self.stamp(path)) is not None and stat.S_ISDIR(stamp.mode)

    def children(self, folder: Path) -> list[Path]:
        """Without hidden ones, such as rsync's partial files and the workings of a Kubernetes volume."""
        if not self.is_folder(folder):
            return []
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "lost+found")))

    def files_under(self, folder: Path, depth: int = 3) -> Iterator[Path]:
        for path in self.children(folder):
            if self.is_file(path):
                yield path
            elif depth > 1:
                yield from self.files_under(path, depth - 1)


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        found = os.stat(path)  # noqa: PTH116 (an idle scan is little but this call, and Path doubles its cost)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise
    return found.st_mode, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
