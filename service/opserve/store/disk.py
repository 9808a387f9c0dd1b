"""Hashes, links, syncs and removes local files, and words disk errors for clients. Runs in the server."""

import errno
import hashlib
import logging
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from opserve.errors import Forbidden, OpserveError, Unavailable
from opserve.store.records import StoredFile

log = logging.getLogger(__name__)

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
READ_ONLY = (errno.EROFS, errno.EACCES)
RANDOM_NAME = "[0-9a-f]" * 32  # as a glob or a regular expression; nothing else is ever taken for litter


def random_name() -> str:
    return uuid.uuid4().hex


def explain(error: OSError) -> OpserveError:
    log.warning("The store failed: %s", error)
    if error.errno in NO_SPACE:
        return Unavailable("The store's disk is full: delete a model or add space.", code="disk_full")
    if error.errno in READ_ONLY:
        return Forbidden(
            "This server may not write to its store: start it with a writable --store.",
            code="store_read_only",
        )
    return Unavailable(
        f"The store's folder cannot be used ({error.strerror}): check --store.", code="store_unavailable"
    )


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise explain(error) from error


def describe(folder: Path, path: str) -> StoredFile:
    with (folder / path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
        return StoredFile(path, file.tell(), digest.hexdigest())


def first_damaged(folder: Path, files: Sequence[StoredFile]) -> StoredFile | None:
    for file in files:
        try:
            if describe(folder, file.path) != file:
                return file
        except FileNotFoundError:
            return file
    return None


def link_files(source: Path, paths: Iterable[str], target: Path) -> None:
    """Links rather than moves, because a live session may have the source mapped."""
    for path in paths:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source / path, target / path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.copyfile(source / path, target / path)


def sync(path: Path) -> None:
    """Puts a file's content, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Removes a file or a folder if it can. What stays is litter for a later sweep."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def untouched(path: Path, seconds: float) -> bool:
    """Whether nothing in a file or folder has been written for that long."""
    try:
        return all(time.time() - part.stat().st_mtime > seconds for part in (path, *path.rglob("*")))
    except OSError:
        return False
