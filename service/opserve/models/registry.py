"""Every model of this server, kept in step with the store and the model folders."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Coroutine, Iterator
from pathlib import Path
from time import monotonic
from typing import Any

from opserve.errors import NotFound, OpserveError, Unavailable
from opserve.inference.cores import Cores
from opserve.inference.runner import Runner
from opserve.inference.statistics import IdleWindows
from opserve.models.model import Model, Prepared
from opserve.models.version import Version
from opserve.models.wanted import Wanted, wanted_from
from opserve.repository.folders import ModelFolders
from opserve.repository.layouts import FolderModel
from opserve.settings import ServerSettings
from opserve.store.records import ModelRecord
from opserve.store.store import Store
from opserve.supervisor.supervisor import Supervisor

POLL_SECONDS = 1
_TRIM_SECONDS = 2
_SWEEP_SECONDS = 30, 600  # until the first clearing of the store's litter, and between later ones
_STORED_MODELS_AT_START = 32  # the most recent; the others load on first use

log = logging.getLogger(__name__)


class Registry:
    def __init__(self, settings: ServerSettings, supervisor: Supervisor) -> None:
        self.settings = settings
        self.supervisor = supervisor
        self.cores = Cores(settings.threads)
        self.store = Store(settings.store, supervisor.scratch / "store")
        self.models: dict[str, Model] = {}
        self.ready = False  # every model of the first look has loaded or failed
        self.load_slots = asyncio.Semaphore(max(4, settings.threads))
        self._folders = ModelFolders(settings.models, settings.model_name)
        self._in_folders: dict[str, FolderModel] = {}
        self._records: dict[str, ModelRecord] = {}
        self._applied: dict[str, ModelRecord] = {}  # a poll notes a record before it has the lock
        self._store_answered = asyncio.Event()
        self._last_surprise = ""
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._loaded: dict[Runner, Version] = {}
        self._idle_windows = IdleWindows()
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        """Learns the names. Their models load in the background."""
        # An unreachable store must not keep the folders' models from serving.
        first_look = asyncio.create_task(self._read_store())
        with self._surviving():
            await self.scan_folders()
        await asyncio.wait([first_look], timeout=5)
        late_look = None if first_look.done() else first_look  # decided now: it may end at the next await
        for name in self._in_folders.keys() | self._records.keys():
            await self._follow(name, eager=False)
        self._spawn(self._load_first())
        self._spawn(self._watch_folders())
        self._spawn(self._trim_memory())
        self._spawn(self._watch_store(late_look))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for model in self.models.values():
            model.close()

    def running(self, name: str, number: int | None) -> Version | None:
        """The version, if it can take a request right now."""
        model = self.models.get(name)
        version = model and (model.default if number is None else model.versions.get(number))
        return version if version and version.runner else None

    async def model(self, name: str, number: int | None = None) -> Model:
        """Asks the store about what it does not know: another replica may have just stored it."""
        model = self.models.get(name)
        if model is None or (number is not None and number not in model.versions and not model.in_folder):
            async with self.lock(name):
                await self.refresh(name)
        if name not in self.models:
            raise NotFound(f"There is no model {name[:200]!r}; GET /models lists them.", code="unknown_model")
        return self.models[name]

    async def version(self, name: str, number: int | None) -> Version:
        return (await self.model(name, number)).find(number)

    async def acquire(self, name: str, number: int | None) -> Version:
        """The version, loaded."""
        while (version := self.running(name, number)) is None:
            model = await self.model(name, number)
            if model.unloaded:
                raise Unavailable(
                    f"Model {name!r} is unloaded; POST /v2/repository/models/{name}/load.", code="not_ready"
                )
            wanted = model.find(number)
            try:
                await wanted.start()
            except OpserveError as error:
                if await self._is_replaced(wanted, number, error):
                    continue
                if isinstance(error, Unavailable):
                    raise
                message = f"Model {name!r} could not be loaded: {error.message}"
                raise Unavailable(message, code="not_ready", problems=error.problems) from None
        return version

    async def files_of(self, name: str, number: int | None, inlining: tuple[Version, ...] = ()) -> Path:
        """For a spec that inlines the model. The name's lock may be held, so this must not wait for it."""
        model = self.models.get(name)
        known = model is not None and (model.in_folder or number is None or number in model.versions)
        if not known and not self.lock(name).locked():
            await self.model(name, number)
        if name not in self.models:
            raise NotFound(f"There is no model {name[:200]!r}; upload it first.", code="unknown_model")
        return await self.models[name].find(number).files(inlining)

    def all_versions(self) -> Iterator[Version]:
        return (version for model in self.models.values() for version in model.versions.values())

    def lock(self, name: str) -> asyncio.Lock:
        """Held while a name changes. `refresh` and `sync` need it."""
        return self._locks.setdefault(name, asyncio.Lock())

    def record(self, name: str) -> ModelRecord | None:
        return self._records.get(name)

    def folder_model(self, name: str) -> FolderModel | None:
        return self._in_folders.get(name)

    def folder_names(self) -> list[str]:
        return list(self._in_folders)

    def note(self, record: ModelRecord) -> bool:
        """Whether the record is news."""
        known = self._records.get(record.name)
        if known and known.sequence >= record.sequence:
            return False
        self._records[record.name] = record
        return True

    async def refresh(self, name: str) -> None:
        if record := await asyncio.to_thread(self.store.read, name):
            self.note(record)
        if self._records.get(name) is not self._applied.get(name):
            await self.sync(name, eager=False)

    async def sync(self, name: str, prepared: Prepared | None = None, *, eager: bool = True) -> None:
        if name in self._records:
            self._applied[name] = self._records[name]
        wanted: Wanted | None = wanted_from(self._records.get(name), self._in_folders.get(name))
        if wanted is None:
            if model := self.models.pop(name, None):
                model.close()
                log.info("Removed.", extra={"model": name})
            return
        if name not in self.models:
            self.models[name] = Model(self, name)
        if wanted.error and wanted.error != self.models[name].error:
            log.error("Could not be loaded: %s", wanted.error, extra={"model": name})
        await self.models[name].update(wanted, prepared, eager)

    async def scan_folders(self, *, settle: bool = True) -> list[str]:
        """The names that have changed."""
        before, self._in_folders = (
            self._in_folders,
            await asyncio.to_thread(self._folders.scan, settle=settle),
        )
        if before is self._in_folders:
            return []
        return [
            n for n in before.keys() | self._in_folders.keys() if before.get(n) != self._in_folders.get(n)
        ]

    def follow(self, names: list[str]) -> None:
        """Brings these names up to date in the background, each at its own pace."""
        room = self.settings.max_loaded - len(self._loaded)
        for index, name in enumerate(names):
            self._spawn(self._follow(name, eager=index < room))

    def started(self, version: Version, runner: Runner) -> None:
        self._loaded[runner] = version
        self._idle_windows.started(version.statistics)
        runner.life.add_done_callback(lambda _: self._ended(runner))
        if model := self.models.get(version.name):
            model.started(version)
        others = [r for r, v in self._loaded.items() if v.runner is r and r is not runner]
        others.sort(key=lambda other: (other.scheduler.has_callers, other.last_used))
        for other in others[: max(0, len(others) + 1 - self.settings.max_loaded)]:
            self._loaded[other].stop()

    def _ended(self, runner: Runner) -> None:
        version = self._loaded.pop(runner)
        if version.runner is None and version in self.all_versions():
            self._idle_windows.stopped(version.statistics)

    async def _is_replaced(self, failed: Version, number: int | None, error: OpserveError) -> bool:
        """Whether a change that was under way, here or on another replica, has put another in its place."""
        async with self.lock(failed.name):
            if isinstance(error, NotFound):
                await self.refresh(failed.name)
        return failed.runner is not None or await self.version(failed.name, number) is not failed

    async def _follow(self, name: str, eager: bool) -> None:
        async with self.lock(name):
            with self._surviving():
                await self.sync(name, eager=eager)

    async def _load_first(self) -> None:
        if not self._in_folders:  # or a rollout with a wrong key would replace every working replica
            await self._store_answered.wait()
        stored = [r for r in self._records.values() if r.versions and r.name not in self._in_folders]
        stored.sort(
            key=lambda record: max(version.created for version in record.versions.values()), reverse=True
        )
        names = [*sorted(self._in_folders), *(record.name for record in stored[:_STORED_MODELS_AT_START])]
        await asyncio.gather(*(self._follow(name, eager=True) for name in names[: self.settings.max_loaded]))
        self.ready = True
        log.info("Ready, with %d models.", len(self.models))

    async def _read_store(self) -> list[str]:
        with self._surviving(), contextlib.suppress(OpserveError):  # the store logs its own outages
            records = await asyncio.to_thread(self.store.changes)
            self._store_answered.set()
            return [record.name for record in records if self.note(record)]
        return []

    async def _watch_store(self, late_look: asyncio.Task[list[str]] | None) -> None:
        if late_look:
            self.follow(await late_look)
        sweep_at = monotonic() + _SWEEP_SECONDS[0]
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self.follow(await self._read_store())
            if monotonic() > sweep_at:
                sweep_at = monotonic() + _SWEEP_SECONDS[1]
                self._spawn(self._sweep())

    async def _sweep(self) -> None:
        with self._surviving(), contextlib.suppress(OpserveError):
            await asyncio.to_thread(self.store.sweep)

    async def _watch_folders(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            with self._surviving():
                self.follow(await self.scan_folders() if self.settings.models else [])
            with self._surviving():
                self.follow(
                    [n for n, m in self.models.items() if m.worth_retrying and not self.lock(n).locked()]
                )
                self._stop_idle_versions()
                self._share_sampling()

    async def _trim_memory(self) -> None:
        while True:
            await asyncio.sleep(_TRIM_SECONDS)
            for runner in list(self._loaded):
                with self._surviving():
                    await runner.trim()

    def _share_sampling(self) -> None:
        since = monotonic() - POLL_SECONDS
        in_use = [runner for runner in self._loaded if runner.last_used > since]
        for runner in in_use:
            runner.share_sampling(len(in_use))

    def _stop_idle_versions(self) -> None:
        cutoff = monotonic() - self.settings.idle_unload_s
        for runner, version in list(self._loaded.items()):
            idle = version.runner is runner and runner.last_used < cutoff and not runner.scheduler.has_callers
            if (
                idle
                and self.running(version.name, None) is not version
                and not self.lock(version.name).locked()
            ):
                version.stop()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        """Work in the background goes on whatever happens. A poll may meet the same fault every second."""
        try:
            yield
        except Exception as error:
            if repr(error) != self._last_surprise:
                self._last_surprise = repr(error)
                log.exception("Keeping the models up to date failed.")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
