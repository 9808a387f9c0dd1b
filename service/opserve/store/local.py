"""Keeps a store in a local folder. Runs in the server.

It does without obstore, which takes 5 MB and never calls fsync: a file must be on disk before its name is.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from opserve.store import checkpoint, disk
from opserve.store.entries import entry_key, highest_numbers
from opserve.store.objects import DamagedFile, Listed, Objects
from opserve.store.records import StoredFile

_RESERVE_BYTES = 64 * 1024


class LocalObjects(Objects):
    def __init__(self, root: Path, cache: Path) -> None:
        super().__init__()
        self._root = root.absolute()
        self._staging = self._root / "staging"
        self._spare_staging = cache / "staging"  # so that a server with a read-only store can still validate
        self._reserve = self._root / "reserve"

    def read(self, key: str) -> bytes | None:
        with self._explained():
            try:
                return (self._root / key).read_bytes()
            except (FileNotFoundError, IsADirectoryError):
                return None

    def list_under(self, prefix: str) -> list[Listed]:
        with self._explained():
            return list(self._walk(prefix, time.time()))

    def _walk(self, prefix: str, now: float) -> Iterator[Listed]:
        """Skips what another server removes meanwhile. Any other fault must not pass for an empty folder."""
        with suppress(FileNotFoundError), os.scandir(f"{self._root}/{prefix}") as entries:
            for entry in entries:
                key = f"{prefix}/{entry.name}"
                if entry.is_dir():
                    yield from self._walk(key, now)
                else:
                    with suppress(FileNotFoundError):
                        yield Listed(key, now - entry.stat().st_mtime)

    def log_lengths(self, covered: Callable[[str], int]) -> dict[str, int]:
        lengths: dict[str, int] = {}
        with self._explained():
            for model in self._logged_models():
                if (start := covered(model)) >= checkpoint.INTERVAL:
                    lengths[model] = self._last_entry_from(model, start)
                else:
                    lengths |= highest_numbers(key for key, _ in self.list_under(f"logs/{model}"))
        return lengths

    def _logged_models(self) -> list[str]:
        with suppress(FileNotFoundError), os.scandir(self._root / "logs") as found:
            return [folder.name for folder in found if folder.is_dir()]
        return []

    def _last_entry_from(self, model: str, start: int) -> int:
        """A folder cannot be listed from the middle, so this asks for each entry by name.

        It looks a whole checkpoint interval past the last one, so that a gap does not pass for the end.
        """
        last = sequence = start
        while (sequence := sequence + 1) <= last + checkpoint.INTERVAL:
            with suppress(FileNotFoundError):
                (self._root / entry_key(model, sequence)).stat()
                last = sequence
        return last

    def create(self, key: str, content: bytes) -> bool:
        with disk.explained():
            try:
                return self._create(key, content)
            except OSError as error:
                if error.errno not in disk.NO_SPACE:
                    raise
            disk.remove(self._reserve)  # or a full disk could not record the deletion that would free it
            return self._create(key, content)

    def _create(self, key: str, content: bytes) -> bool:
        target, draft = self._root / key, self._staging / disk.random_name()
        try:
            self._make_staging_folder()
            draft.write_bytes(content)
            disk.sync(draft)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.link(draft, target)
        except FileExistsError:
            if target.read_bytes() != content:  # else an earlier attempt made it, or NFS lost its own reply
                return False
        finally:
            disk.remove(draft)
        self._sync_folders([key])
        return True

    def hint(self, key: str, content: bytes) -> None:
        draft = self._staging / disk.random_name()
        with disk.explained():
            try:
                self._staging.mkdir(exist_ok=True)  # a restored backup has none
                (self._root / key).parent.mkdir(exist_ok=True)
                draft.write_bytes(content)
                draft.replace(self._root / key)
            finally:
                disk.remove(draft)

    def remove(self, keys: Sequence[str]) -> None:
        for key in keys:
            disk.remove(self._root / key)

    def new_staging(self) -> Path:
        name = disk.random_name()
        with disk.explained():
            try:
                self._make_staging_folder()
                (folder := self._staging / name).mkdir()
            except OSError as error:
                if error.errno not in disk.READ_ONLY:
                    raise
                (folder := self._spare_staging / name).mkdir(parents=True)
        return folder

    def put_upload(self, upload: str, folder: Path, files: Sequence[StoredFile]) -> None:
        keys = [f"{upload}/{file.path}" for file in files]
        with disk.explained():
            self._keep_reserve()
            disk.link_files(folder, (file.path for file in files), self._root / upload)
            for key in keys:
                disk.sync(self._root / key)
            self._sync_folders(keys)

    def local_folder(self, upload: str) -> Path:
        return self._root / upload

    def fetch_upload(self, upload: str, files: Sequence[StoredFile], *, cached: bool = True) -> Path:
        with self._explained():
            damaged = disk.first_damaged(self._root / upload, files)
        if damaged:
            raise DamagedFile(damaged.path)
        return self._root / upload

    def remove_upload(self, upload: str) -> None:
        disk.remove(self._root / upload)

    def forget_upload(self, upload: str) -> None:
        """Files are served where they lie, so there is no copy."""

    def old_uploads(self, seconds: float) -> set[str]:
        folders = self._root.glob(f"files/*/{disk.RANDOM_NAME}")
        return {str(path.relative_to(self._root)) for path in folders if disk.untouched(path, seconds)}

    def staging_folders(self) -> list[Path]:
        return [self._staging, self._spare_staging]

    def _keep_reserve(self) -> None:
        with suppress(FileNotFoundError):
            if self._reserve.stat().st_size == _RESERVE_BYTES:
                return
        self.hint(self._reserve.name, os.urandom(_RESERVE_BYTES))  # random, or a file system may compress it

    def _make_staging_folder(self) -> None:
        missing = [folder for folder in self._staging.parents if not folder.exists()]
        self._staging.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            disk.sync(folder.parent)

    def _sync_folders(self, keys: Sequence[str]) -> None:
        """Every folder above the keys, since the writer that made one may not have synced it yet."""
        for folder in {parent for key in keys for parent in Path(key).parents}:
            disk.sync(self._root / folder)
