"""Watches the store and the model folders from the server, and tells the reconciler what they want."""

import asyncio
import contextlib
import logging

from opserve.errors import OpserveError
from opserve.models.background import Background
from opserve.models.reconciler import Reconciler
from opserve.models.wanted import wanted_from
from opserve.repository.folders import ModelFolders
from opserve.repository.layouts import FolderModel
from opserve.settings import ServerSettings
from opserve.store.records import ModelRecord
from opserve.store.store import Store
from opserve.supervisor.supervisor import Supervisor

POLL_SECONDS = 1
_FIRST_ANSWER_SECONDS = 5  # after which an unreachable store no longer keeps the folders' models waiting
_FIRST_SWEEP_SECONDS, _SWEEP_SECONDS = 30, 600
_STORED_MODELS_AT_START = 32  # the most recent; the others load on first use

log = logging.getLogger(__name__)


class Watcher:
    def __init__(
        self, settings: ServerSettings, store: Store, reconciler: Reconciler, supervisor: Supervisor
    ) -> None:
        self.ready = False  # every model of the first look has loaded or failed
        self.records: dict[str, ModelRecord] = {}
        self.in_folders: dict[str, FolderModel] = {}
        self._store, self._reconciler, self._supervisor = store, reconciler, supervisor
        self._folders = ModelFolders(settings.models, settings.model_name)
        self._has_folders = bool(settings.models)
        self._store_answered = asyncio.Event()
        self.has_pulled = asyncio.Event()  # the repositories of --pull
        if not settings.pull:
            self.has_pulled.set()

    async def start(self, background: Background) -> None:
        """Learns the names. Their models load in the background."""
        first_look = asyncio.Event()

        async def poll_store() -> None:
            try:
                await self._poll_store()
            finally:
                first_look.set()

        background.repeat(POLL_SECONDS, poll_store, first=0)
        with background.logging_errors():
            await self.scan_folders()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(first_look.wait(), _FIRST_ANSWER_SECONDS)
        for name in [*self.in_folders, *self.records]:
            await self._reconciler.routed(name)
        background.start(self._load_first())
        background.repeat(_SWEEP_SECONDS, self._sweep, first=_FIRST_SWEEP_SECONDS)
        if self._has_folders:
            background.repeat(POLL_SECONDS, self._poll_folders)

    def note(self, record: ModelRecord) -> bool:
        """Passes a record on, and says so, if it is newer than the one that is known."""
        known = self.records.get(record.name)
        if known and known.sequence >= record.sequence:
            return False
        self.records[record.name] = record
        self._announce(record.name)
        return True

    async def refresh(self, name: str) -> None:
        """Reads one model's record now, without waiting for the next poll."""
        if record := await asyncio.to_thread(self._store.read, name):
            self.note(record)
        await self._reconciler.routed(name)

    async def scan_folders(self, *, settle: bool = True) -> list[str]:
        """Gives the names that have changed. With `settle`, files that are still being written wait."""
        found = await asyncio.to_thread(self._folders.scan, settle=settle)
        before, self.in_folders = self.in_folders, found
        if found is before:
            return []
        changed = sorted(name for name in before.keys() | found.keys() if before.get(name) != found.get(name))
        for name in changed:
            self._announce(name)
        return changed

    def _announce(self, name: str) -> None:
        self._reconciler.want(name, wanted_from(self.records.get(name), self.in_folders.get(name)))

    async def _load_first(self) -> None:
        if not self.in_folders:  # or a rollout with a wrong key would replace every working replica
            await self._store_answered.wait()
        names, is_late = [*sorted(self.in_folders), *self._most_recent()], not self._store_answered.is_set()
        self._reconciler.preload(names)
        for name in names:
            await self._reconciler.loaded(name)
        await self.has_pulled.wait()
        self.ready = True
        if not self._supervisor.fault:
            log.info("Ready. Models: %d.", len(self._reconciler.models))
        if is_late:
            await self._store_answered.wait()
            self._reconciler.preload(self._most_recent())

    def _most_recent(self) -> list[str]:
        stored = [
            each for each in self.records.values() if each.versions and each.name not in self.in_folders
        ]
        stored.sort(key=lambda record: -max(version.created for version in record.versions.values()))
        return [record.name for record in stored[:_STORED_MODELS_AT_START]]

    async def _poll_store(self) -> None:
        with contextlib.suppress(OpserveError):  # the store logs its own outages
            records = await asyncio.to_thread(self._store.changes)
            changed = [record.name for record in records if self.note(record)]
            if self._store_answered.is_set():
                self._reconciler.preload(changed)
            self._store_answered.set()

    async def _poll_folders(self) -> None:
        self._reconciler.preload(await self.scan_folders())

    async def _sweep(self) -> None:
        with contextlib.suppress(OpserveError):
            await asyncio.to_thread(self._store.sweep)
