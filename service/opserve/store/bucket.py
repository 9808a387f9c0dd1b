"""Keeps a store in an S3 bucket, and caches the versions in use on the local disk. Runs in the server."""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from opserve.errors import OpserveError, Unavailable
from opserve.store import disk
from opserve.store.change_feed import CHANGED
from opserve.store.entries import ENTRY_KEY, entry_key, highest_numbers
from opserve.store.objects import DamagedFile, Listed, Objects
from opserve.store.records import StoredFile

_UPLOAD = re.compile(f"files/[^/]+/{disk.RANDOM_NAME}(?=/)")
_PART_BYTES = 8 * 1024 * 1024  # S3 takes 10,000 parts, so a file may have 78 GiB
_PARTS_AT_ONCE = 4
_CREATE_ATTEMPTS = 3
_PAGE_KEYS = 1000  # in one reply to a listing


class BucketObjects(Objects):
    readers = 16
    _failures = (BaseError, OSError)

    def __init__(self, url: str, cache: Path) -> None:
        super().__init__()
        self._url = url
        self._cache = cache
        self._staging = cache / "staging"
        self._refuses_overwrites = False
        self._cache_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    @cached_property
    def _quick(self) -> S3Store:
        return _client(self._url, timeout="5s", read_timeout="5s")

    @cached_property
    def _bulk(self) -> S3Store:
        """For a model's files, which may be large and the link slow."""
        return _client(self._url, timeout="3h", read_timeout="2m")

    def read(self, key: str) -> bytes | None:
        with self._explained():
            try:
                return bytes(obstore.get(self._quick, key).bytes())
            except FileNotFoundError:
                return None

    def list_under(self, prefix: str) -> list[Listed]:
        with self._explained():
            try:
                found = obstore.list(self._quick, prefix).collect()
            except FileNotFoundError:
                return []
        now = time.time()
        return [Listed(item["path"], now - item["last_modified"].timestamp()) for item in found]

    def log_lengths(self, covered: Callable[[str], int]) -> dict[str, int]:
        """Skips ahead only between pages, so it never takes more requests than a plain listing."""
        lengths: dict[str, int] = {}
        with self._explained(), suppress(FileNotFoundError):
            pages = self._log_pages(after=None)
            while keys := next(pages, None):
                for model, length in highest_numbers(keys).items():
                    lengths[model] = max(length, lengths.get(model, 0))
                # A service that lists in no order, as directory buckets do, has to be read to the end.
                can_skip = len(keys) == _PAGE_KEYS and keys == sorted(keys)
                if can_skip and (last := ENTRY_KEY.fullmatch(keys[-1])):
                    model = last[1]
                    if (start := covered(model)) > lengths[model]:
                        lengths[model] = start
                        pages = self._log_pages(after=entry_key(model, start))
        return lengths

    def _log_pages(self, after: str | None) -> Iterator[list[str]]:
        for page in obstore.list(self._quick, "logs", offset=after, chunk_size=_PAGE_KEYS):
            yield [item["path"] for item in page]

    def create(self, key: str, content: bytes) -> bool:
        attempts_left = _CREATE_ATTEMPTS
        with self._explained():
            while True:
                try:
                    self._check_conditional_writes()
                    obstore.put(self._quick, key, content, mode="create", use_multipart=False)
                    return True
                except BaseError:
                    # A failed request may have been carried out, and a race may be lost with a reset
                    # connection instead of a refusal. Only reading the key back tells.
                    if (found := self.read(key)) is not None:
                        return found == content
                    if not (attempts_left := attempts_left - 1):
                        raise
                time.sleep(0.1)  # S3 also refuses while a rival's write is still under way

    def _check_conditional_writes(self) -> None:
        """Some S3 services ignore the condition, and racing servers would overwrite each other's commits."""
        if self._refuses_overwrites:
            return
        try:
            for _ in range(2):
                obstore.put(self._quick, CHANGED, disk.random_name().encode(), mode="create")
        except AlreadyExistsError:
            self._refuses_overwrites = True
        else:
            raise Unavailable(
                "The store's S3 service ignores If-None-Match on writes, which could lose uploads: "
                "upgrade it, or give --store a folder.",
                code="store_unsuitable",
            )

    def hint(self, key: str, content: bytes) -> None:
        with self._explained():
            obstore.put(self._quick, key, content)

    def remove(self, keys: Sequence[str]) -> None:
        if keys:
            with self._explained():
                obstore.delete(self._quick, list(keys))

    def new_staging(self) -> Path:
        with disk.explained():
            (folder := self._staging / disk.random_name()).mkdir(parents=True)
        return folder

    def put_upload(self, upload: str, folder: Path, files: Sequence[StoredFile]) -> None:
        with self._explained():
            for file in files:
                key, source = f"{upload}/{file.path}", folder / file.path
                obstore.put(self._bulk, key, source, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE)
        with suppress(OSError):  # it only saves a download
            disk.link_files(folder, (file.path for file in files), self._cache / upload)

    def local_folder(self, upload: str) -> Path:
        return self._cache / upload

    def fetch_upload(self, upload: str, files: Sequence[StoredFile], *, cached: bool = True) -> Path:
        folder = self._cache / upload
        with self._cache_locks[upload], disk.explained():
            for file in files:
                if not cached or disk.first_damaged(folder, [file]):
                    self._download(f"{upload}/{file.path}", file)
        return folder

    def _download(self, key: str, file: StoredFile) -> None:
        """Replaces the cached file in one step, so a session that has the old one mapped is not disturbed."""
        staging = self.new_staging()
        try:
            draft, target = staging / file.path, self._cache / key
            draft.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as output:
                output.writelines(self._stream(key, file))
            if disk.first_damaged(staging, [file]):
                raise DamagedFile(file.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(target)
        finally:
            disk.remove(staging)

    def _stream(self, key: str, file: StoredFile) -> Iterator[bytes]:
        with self._explained():
            try:
                yield from obstore.get(self._bulk, key).stream(_PART_BYTES)
            except FileNotFoundError:
                raise DamagedFile(file.path) from None

    def remove_upload(self, upload: str) -> None:
        self.forget_upload(upload)
        with suppress(OpserveError):  # what stays is litter for a later sweep
            self.remove([listed.key for listed in self.list_under(upload)])

    def forget_upload(self, upload: str) -> None:
        disk.remove(self._cache / upload)
        self._cache_locks.pop(upload, None)

    def old_uploads(self, seconds: float) -> set[str]:
        copies = self._cache.glob(f"files/*/{disk.RANDOM_NAME}")
        old = {str(path.relative_to(self._cache)) for path in copies if disk.untouched(path, seconds)}
        recent: set[str] = set()
        for listed in self.list_under("files"):
            if found := _UPLOAD.match(listed.key):
                (old if listed.age > seconds else recent).add(found[0])
        return old - recent

    def staging_folders(self) -> list[Path]:
        return [self._staging]


def _client(url: str, *, timeout: str, read_timeout: str) -> S3Store:
    """The endpoint, the region and the keys come from the usual AWS_* variables."""
    endpoints = [value for name, value in os.environ.items() if name.startswith("AWS_ENDPOINT")]
    return S3Store.from_url(
        url,
        client_options={
            "allow_http": any(endpoint.startswith("http://") for endpoint in endpoints),
            "connect_timeout": "3s",
            "read_timeout": read_timeout,
            "timeout": timeout,
        },
        # A client is waiting, so an outage is reported in seconds, not after obstore's three minutes.
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=4)},
    )
