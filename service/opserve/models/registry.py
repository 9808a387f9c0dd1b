"""Finds models and versions for the server's requests, and waits for one to load where that is needed."""

import asyncio
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic

from opserve.errors import NotFound, Unavailable, unknown_model
from opserve.inference.cores import Cores
from opserve.inference.statistics import IdleWindows
from opserve.models.background import Background
from opserve.models.files import FileContext
from opserve.models.model import Model
from opserve.models.reconciler import Reconciler
from opserve.models.room import FILL
from opserve.models.states import State
from opserve.models.version import Context, Version
from opserve.models.watcher import Watcher
from opserve.settings import ServerSettings
from opserve.store.store import Store
from opserve.supervisor.needs import BARE_WORKER
from opserve.supervisor.supervisor import Supervisor

_UPKEEP_SECONDS = 2


class Registry:
    def __init__(self, settings: ServerSettings, supervisor: Supervisor) -> None:
        self.settings = settings
        self.supervisor = supervisor
        self.cores = Cores(settings.threads)
        self.store = Store(settings.store, supervisor.scratch / "store")
        self.background = Background()
        files = FileContext(self.store, supervisor, self._to_inline)
        context = Context(files, self.cores, asyncio.Semaphore(max(4, settings.threads)), IdleWindows())
        self.reconciler = Reconciler(settings, context, self.background)
        self.watcher = Watcher(settings, self.store, self.reconciler, supervisor)
        self.models = self.reconciler.models

    @property
    def ready(self) -> bool:
        return self.watcher.ready and self.fault is None

    @property
    def fault(self) -> str | None:
        """Why it can serve nothing. While some version serves, leaving the rotation would only do harm."""
        return None if self.reconciler.serving else self.supervisor.fault

    @property
    def spare_bytes(self) -> int:
        """The memory that can be taken without unloading anything."""
        ledger = self.supervisor.ledger
        return int(FILL * ledger.limit) - ledger.total

    def has_room_for(self, version: Version) -> bool:
        return BARE_WORKER.expected + 3 * int(version.info.get("size_bytes", 0)) <= self.spare_bytes

    async def open(self) -> None:
        """Starts to follow the store and the model folders."""
        await self.supervisor.check_workers()
        await self.watcher.start(self.background)
        self.background.repeat(_UPKEEP_SECONDS, self.supervisor.check_workers)
        self.background.repeat(_UPKEEP_SECONDS, self._keep_up_runners)

    async def close(self) -> None:
        self.background.close()
        self.reconciler.close()

    def running(self, name: str, number: int | None) -> Version | None:
        """The version, if it can take a request right now."""
        model = self.models.get(name)
        version = model and (model.default if number is None else model.versions.get(number))
        return version if version and version.runner else None

    async def model(self, name: str, number: int | None = None) -> Model:
        """Asks the store about what it does not know: another replica may have just stored it."""
        if not self._knows(name, number):
            await self.reconciler.routed(name)
        if not self._knows(name, number):
            await self.watcher.refresh(name)
        if name not in self.models:
            raise unknown_model(name)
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
            await self.reconciler.request(wanted := model.find(number))
            if wanted.state is not State.FAILED or not wanted.failure:
                continue
            if isinstance(error := wanted.failure.error, NotFound):  # another replica has deleted it
                await self.watcher.refresh(name)
            if number is None or sum(each.number == number for each in model.by_id.values()) > 1:
                await self.reconciler.loaded(name)  # a change that is under way may put another in its place
            if wanted.state is State.FAILED and model.get(number) is wanted:
                if isinstance(error, Unavailable):
                    raise Unavailable(error.message, code=error.code, problems=error.problems)
                message = f"Model {name!r} could not be loaded: {error.message}"
                raise Unavailable(message, code="not_ready", problems=error.problems)
        return version

    async def path_of(self, sees: Callable[[str], bool], name: str, number: int | None) -> Path:
        """The file of a model that a spec inlines. One that its sender may not see does not exist."""
        if not sees(name):
            raise unknown_model(name, "upload it first")
        return await (await self._to_inline(name, number)).files.path()

    def all_versions(self) -> Iterator[Version]:
        return (version for model in self.models.values() for version in model.versions.values())

    def _knows(self, name: str, number: int | None) -> bool:
        model = self.models.get(name)
        return model is not None and (number is None or number in model.versions or model.in_folder)

    async def _to_inline(self, name: str, number: int | None) -> Version:
        try:
            model = await self.model(name, number)
        except NotFound:
            raise unknown_model(name, "upload it first") from None
        return model.find(number)

    async def _keep_up_runners(self) -> None:
        runners = [version.runner for version in self.reconciler.serving.values() if version.runner]
        since = monotonic() - _UPKEEP_SECONDS
        in_use = [runner for runner in runners if runner.dispatcher.last_used > since]
        for runner in in_use:
            runner.share_sampling(len(in_use))
        for runner in runners:
            await runner.trim()
