"""Adds, reads and deletes stored versions and settings. Runs in the server.

Any number of servers may share one store. docs/store.md describes its format.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from opserve.errors import BadRequest, Conflict, NotFound, OpserveError, Unavailable
from opserve.settings import ModelSettings
from opserve.store import disk
from opserve.store.change_feed import ChangeFeed
from opserve.store.entries import highest_numbers
from opserve.store.events import events_of
from opserve.store.file_watch import FileWatch
from opserve.store.history import Entry, History
from opserve.store.local import LocalObjects
from opserve.store.log import ModelLog
from opserve.store.names import check_file_name, check_model_name, is_model_name
from opserve.store.objects import DamagedFile, Objects
from opserve.store.records import ModelRecord, StoredFile, StoredVersion

log = logging.getLogger(__name__)

FORMAT = b"opserve store, format 1\n"
LITTER_SECONDS = 6 * 3600.0
_NOTHING = History()
_EVENTS_AT_ONCE = 64


class Store:
    """Every method blocks, and may be called from any thread."""

    def __init__(self, location: str, cache: Path) -> None:
        self._objects = open_objects(location, cache)
        self._feed = ChangeFeed(self._objects, self._entries_covered)
        self._format_checked = False
        self._logs: dict[str, ModelLog] = {}  # by name in lower case, so that such names collide
        self._polling = threading.Lock()
        self._unread: dict[str, int] = {}
        self._reported: dict[str, History] = {}
        self._logged: set[str] = set()

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty local folder for one upload."""
        folder = self._objects.new_staging()
        try:
            yield folder
        except OSError as error:
            if error.errno in disk.NO_SPACE:
                raise disk.explain(error) from error
            raise
        finally:
            disk.remove(folder)

    def add_version(
        self,
        name: str,
        folder: Path,
        files: Sequence[str],
        info: dict[str, Any],
        *,
        activate: bool,
        caller: str | None = None,
    ) -> tuple[ModelRecord, int, bool]:
        """Returns the record, the version's number, and False if the files equal the newest version's."""
        check_model_name(name)
        for path in files:
            check_file_name(path)
        with disk.explained():
            stored = tuple(disk.describe(folder, path) for path in sorted(set(files)))
        self._check_format(create=True)
        history = self._model_log(name).catch_up()
        _check_spelling(history, name)
        twin = history.twin(stored, info)
        if twin and self._is_intact(name, twin):
            history = self._append(
                name, lambda now: _activation(now, activate) if now.twin(stored, info) else None, caller
            )
            if history.twin(stored, info):
                return history.record(name), max(history.versions), False

        with self._upload(name, folder, stored) as (upload, deadline):

            def decide(now: History) -> Entry | None:
                # Another writer may have just stored the same files.
                if now.twin(stored, info) not in (None, twin):
                    return _activation(now, activate)
                if time.time() > deadline:
                    raise Unavailable("Storing the model took hours: upload it again.", code="store_too_slow")
                return {
                    "action": "add",
                    "version": now.last_number + 1,
                    "activate": _may_activate(now, activate) or not now.versions,
                    "upload": upload,
                    "files": [asdict(file) for file in stored],
                    "info": info,
                }

            # Looking costs one read, and an append several requests even when it adds nothing.
            if _holding_default(self._model_log(name).catch_up(), activate):
                self._append(name, lambda now: _holding_default(now, activate), caller)
            history = self._append(name, decide, caller)
        return history.record(name), max(history.versions), upload in history.uploads

    def change_settings(
        self, name: str, changes: Mapping[str, Any], caller: str | None = None
    ) -> ModelRecord:
        """None restores a default. The model need not be stored: a folder's models have settings too."""

        def decide(now: History) -> Entry | None:
            for wanted in (changes.get("default_version"), *_rollout(changes)):
                if wanted is not None and now.versions and wanted not in now.versions:
                    raise _no_such_version(now, wanted)
            if all(
                repr(now.settings.get(key)) == repr(value) for key, value in changes.items()
            ):  # True is not 1
                return None
            return {"action": "set", "settings": dict(changes)}

        check_model_name(name)
        self._check_format(create=True)
        return self._append(name, decide, caller).record(name)

    def delete(self, name: str, version: int | None, caller: str | None = None) -> ModelRecord:
        """Deletes one version, or all. The settings go with the last one."""
        doomed: set[str] = set()

        def decide(now: History) -> Entry:
            if not now.exists:
                raise _no_such_model(name)
            if version is not None and version not in now.versions:
                raise _no_such_version(now, version)
            if version is not None and (setting := _rollout(now.settings).get(version)):
                message = (
                    f"The {setting} setting of model '{name}' names version {version}: change that first."
                )
                raise Conflict(message, code="version_in_use")
            _check_successor(now, name, version)
            doomed.update(now.uploads)
            return {"action": "delete", "version": version}

        if self.read(name) is None:
            raise _no_such_model(name)
        self._check_format(create=True)
        history = self._append(name, decide, caller)
        for upload in doomed - history.uploads:
            self._objects.remove_upload(upload_key(name, upload))
        return history.record(name)

    def read(self, name: str) -> ModelRecord | None:
        """The model as it is now, or None if the store has never heard of it."""
        if not is_model_name(name):
            return None
        self._check_format()
        key = name.lower()
        # A request for an unknown name must leave nothing behind in memory.
        if key not in self._logs and not ModelLog(self._objects, key).has_entries():
            return None
        history = self._model_log(name).catch_up()
        return history.record(name) if name in history.spellings else None

    def events(self, name: str, limit: int | None = None) -> list[dict[str, Any]]:
        """Newest first, also for a model that has been deleted."""
        if (record := self.read(name)) is None:
            return []
        events: list[dict[str, Any]] = []
        model_log, newest_first = self._model_log(name), range(record.sequence, 0, -1)
        with ThreadPoolExecutor(self._objects.readers) as pool:
            for start in range(0, len(newest_first), _EVENTS_AT_ONCE):
                for entry in pool.map(model_log.entry, newest_first[start : start + _EVENTS_AT_ONCE]):
                    events += events_of(entry) if entry["name"] == name else ()
                if limit is not None and len(events) >= limit:
                    break
        return events[:limit]

    def changes(self) -> list[ModelRecord]:
        """At first every model, then those that have changed since. A damaged log is logged and left out."""
        with self._polling:
            self._check_format()
            for key, length in self._feed.poll().items():
                if length > self._reported.get(key, _NOTHING).sequence:
                    self._unread[key] = length
            if not self._unread:
                return []
            histories = self._read_logs(self._unread)
            self._unread = {}
            return [record for key, history in histories.items() for record in self._report(key, history)]

    def fetch(self, name: str, version: StoredVersion) -> Path:
        """A local folder with model.onnx and its data, checked against their hashes. Do not write to it."""
        try:
            return self._objects.fetch_upload(upload_key(name, version.upload), version.files)
        except DamagedFile as damaged:
            if version.upload not in self._model_log(name).catch_up().uploads:
                raise NotFound(f"Version {version.number} of model '{name}' has been deleted.") from None
            raise OpserveError(
                f"The stored file '{damaged}' of model '{name}', version {version.number}, is missing or "
                "does not match its hash: upload the model again.",
                code="corrupt_file",
            ) from None

    def fetch_and_watch(self, name: str, version: StoredVersion) -> FileWatch:
        """As `fetch`, for a caller that must know if the files change between their check and its use."""
        watch = FileWatch(self._objects.local_folder(upload_key(name, version.upload)))
        self.fetch(name, version)
        watch.add_new_files()
        return watch

    def sweep(self) -> None:
        """Clears what killed servers have left, once it is too old to belong to an upload in progress."""
        self._check_format()
        for staging in self._objects.staging_folders():
            for path in staging.glob(disk.RANDOM_NAME):
                if disk.untouched(path, LITTER_SECONDS):
                    disk.remove(path)
        self._feed.sweep()
        old = self._objects.old_uploads(LITTER_SECONDS)
        suspects = self._unnamed(old, self._objects.log_lengths(self._entries_covered))
        # Taking a gap for the end of a log would lose files, so nothing is removed without a whole listing.
        # Litter is rare, and so is this cost.
        logs = {f"logs/{_model_of(upload)}" for upload in suspects}
        lengths = highest_numbers(key for folder in logs for key, _ in self._objects.list_under(folder))
        for upload in self._unnamed(suspects, lengths):
            self._objects.remove_upload(upload)

    def _unnamed(self, uploads: set[str], lengths: Mapping[str, int]) -> set[str]:
        """The uploads that their model's log does not name. Those of a damaged log are left out."""
        keys = {key for key in map(_model_of, uploads) if is_model_name(key)}
        histories = self._read_logs({key: lengths.get(key, 0) for key in keys})
        named = {f"files/{key}/{upload}" for key, history in histories.items() for upload in history.uploads}
        return {upload for upload in uploads - named if _model_of(upload) in histories}

    def _check_format(self, *, create: bool = False) -> None:
        if self._format_checked and not create:
            return
        found = self._objects.read("format")
        if found is None and create:
            found = FORMAT if self._objects.create("format", FORMAT) else self._objects.read("format")
        try:
            check_format(found)
        except Unavailable as error:
            self._log_once(error)
            raise
        self._format_checked = True

    def _log_once(self, error: OpserveError) -> None:
        """Polls meet the same fault again and again, and have no client to tell."""
        if error.message not in self._logged:
            self._logged.add(error.message)
            log.error("%s", error.message)

    def _model_log(self, name: str) -> ModelLog:
        key = name.lower()
        return self._logs.get(key) or self._logs.setdefault(key, ModelLog(self._objects, key))

    def _entries_covered(self, key: str) -> int:
        return self._model_log(key).entries_covered()

    def _append(self, name: str, decide: Callable[[History], Entry | None], caller: str | None) -> History:
        def decide_for_name(now: History) -> Entry | None:
            _check_spelling(now, name)
            if (entry := decide(now)) is None:
                return None
            entry = {**entry, "name": name, **({"caller": caller} if caller else {})}
            # For the history, which would otherwise have to read the log from its start to know this.
            if (
                entry["action"] in ("set", "delete")
                and (default := now.after(entry).default_version) != now.default_version
            ):
                entry["new_default"] = default
            return entry

        history = self._model_log(name).append(decide_for_name)
        if history.sequence:  # even if nothing was appended: this may repeat a request whose server died
            self._feed.publish(name.lower(), history.sequence)
        return history

    @contextmanager
    def _upload(self, name: str, folder: Path, files: Sequence[StoredFile]) -> Iterator[tuple[str, float]]:
        """Stores the files, and removes them again unless the log comes to name them.

        Gives their random name, and the time after which a sweep might take them before they are committed.
        """
        upload, deadline = disk.random_name(), time.time() + LITTER_SECONDS / 2
        in_doubt = False
        try:
            self._objects.put_upload(upload_key(name, upload), folder, files)
            yield upload, deadline
        except Unavailable as error:
            in_doubt = error.code == "store_unavailable"  # the commit may still arrive
            raise
        finally:
            with suppress(OpserveError):
                if not in_doubt and upload not in self._model_log(name).catch_up().uploads:
                    self._objects.remove_upload(upload_key(name, upload))

    def _is_intact(self, name: str, version: StoredVersion) -> bool:
        """Uploading a damaged version again makes a new one, which is how a user repairs it."""
        try:
            self._objects.fetch_upload(upload_key(name, version.upload), version.files, cached=False)
        except DamagedFile:
            return False
        return True

    def _read_logs(self, lengths: Mapping[str, int]) -> dict[str, History]:
        """The logs that can be read, each up to at least the given length."""

        def read(key: str) -> History | None:
            try:
                return self._model_log(key).read_to(lengths[key])
            except OpserveError as error:
                if error.code == "store_unavailable":
                    raise
                self._log_once(error)
                return None

        with ThreadPoolExecutor(self._objects.readers) as pool:
            histories = dict(zip(lengths, pool.map(read, lengths), strict=True))
        return {key: history for key, history in histories.items() if history}

    def _report(self, key: str, history: History) -> list[ModelRecord]:
        before, self._reported[key] = self._reported.get(key, _NOTHING), history
        for upload in before.uploads - history.uploads:
            self._objects.forget_upload(upload_key(key, upload))
        former_names = sorted(history.spellings - {history.name})
        return [history.record(name) for name in (*former_names, history.name)]


def check_format(found: bytes | None) -> None:
    if found not in (None, FORMAT):
        raise Unavailable(
            "The store's file 'format' names a format that this release does not know: upgrade opserve, "
            "or give --store another place.",
            code="store_format",
        )


def open_objects(location: str, cache: Path) -> Objects:
    scheme, separator, _ = location.partition("://")
    if not separator:
        return LocalObjects(Path(location).expanduser(), cache)
    if scheme != "s3":
        raise BadRequest(f"A store cannot be at {scheme}://: give --store a folder or s3://bucket/prefix.")
    from opserve.store.bucket import BucketObjects  # obstore takes 5 MB, and a folder does without it

    return BucketObjects(location, cache)


def upload_key(name: str, upload: str) -> str:
    return f"files/{name.lower()}/{upload}"


def _model_of(upload_key: str) -> str:
    return upload_key.split("/")[1]


def _check_spelling(history: History, name: str) -> None:
    if history.exists and history.name != name:
        raise Conflict(
            f"'{name}' differs only in case from the model '{history.name}': use that name or another.",
            code="name_collision",
        )


def _rollout(settings: Mapping[str, Any]) -> dict[int, str]:
    given = {key: settings.get(key) for key in ("traffic", "shadow")}
    return ModelSettings.parse(ModelSettings.understood(given)).rollout


def _check_successor(now: History, name: str, deleted: int | None) -> None:
    """A candidate in the shadow must not begin to answer callers unasked."""
    successor = now.after({"action": "delete", "version": deleted, "name": name}).default_version
    if successor in (None, now.default_version, *now.activated):
        return
    if successor and _rollout(now.settings).get(successor) == "shadow":
        raise Conflict(
            f"Deleting version {deleted} would make the shadow, version {successor}, the default: "
            "set default_version first.",
            code="version_in_use",
        )


def _may_activate(history: History, asked: bool) -> bool:
    """Decided with the entry, so that a model which another server has just pinned stays as it is."""
    return asked and history.settings.get("pinned") is not True


def _holding_default(history: History, activate: bool) -> Entry | None:
    """A default that is only the highest version would pass to the next upload, unless it is activated."""
    default = history.default_version
    is_chosen = default in (history.settings.get("default_version"), *history.activated)
    return (
        None if is_chosen or _may_activate(history, activate) else {"action": "activate", "version": default}
    )


def _activation(history: History, activate: bool) -> Entry | None:
    """The entry, if one is needed, for an upload that equals the newest version."""
    newest = max(history.versions)
    is_settled = history.default_version == newest and "default_version" not in history.settings
    if _may_activate(history, activate) and not is_settled:
        return {"action": "activate", "version": newest}
    return None


def _no_such_model(name: str) -> NotFound:
    return NotFound(f"No model named {name[:140]!r} is stored: see GET /models.")


def _no_such_version(history: History, number: int) -> NotFound:
    known = ", ".join(map(str, history.versions)) or "none"
    return NotFound(f"Model '{history.name}' has no version {number}: its stored versions are {known}.")
