"""Tells whether a version's local files are still those that were checked or copied. Runs in the server."""

from contextlib import suppress
from pathlib import Path


class FileWatch:
    """Every method blocks. It reads no content, so it costs nothing beside a load."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._seen = self._look()

    def add_new_files(self) -> None:
        self._seen = self._look() | self._seen

    def has_changed(self) -> bool:
        return not self._seen.items() <= self._look().items()

    def _look(self) -> dict[Path, tuple[int, int, int]]:
        """Not the ctime, which changes when an upload's first name for the file is removed."""
        seen = {}
        with suppress(OSError):  # a file that is out of reach counts as gone
            for path in filter(Path.is_file, self.folder.rglob("*")):
                status = path.stat()
                seen[path] = status.st_ino, status.st_size, status.st_mtime_ns
        return seen
