"""Loads and stops versions. It is the only task in the server that changes their states.

Others tell it what is wanted, and may wait. It asks the policy for the next actions, and carries them out.
A pass over a model never awaits, and slow work runs in tasks of the reconciler's own, so a caller that is
cancelled cannot leave a change half made.
"""

import asyncio
import functools
import logging
from collections.abc import Iterable
from time import monotonic

from opserve.models import policy, room
from opserve.models.background import Background
from opserve.models.ensembles import passed_on
from opserve.models.memory import CHECK_SECONDS, MemoryWatch
from opserve.models.model import Model
from opserve.models.states import Mode, ModelStatus, State
from opserve.models.version import Context, Version
from opserve.models.wanted import Source, Wanted, is_spec
from opserve.settings import ServerSettings
from opserve.store.records import StoredVersion
from opserve.supervisor.supervisor import Loaded

_TICK_SECONDS = 1
_ROOM_SECONDS = 0.02  # between looks for a version that has fallen idle, while a job waits for memory

log = logging.getLogger(__name__)


class Reconciler:
    def __init__(self, settings: ServerSettings, context: Context, background: Background) -> None:
        self.models: dict[str, Model] = {}  # that exist
        self.serving: dict[int, Version] = {}  # by id
        self._all: dict[str, Model] = {}  # also those that are still draining
        self._with_specs: set[Model] = set()  # in a model folder
        self._due: dict[Model, None] = {}  # for a pass, in order
        self._preloading: set[Model] = set()  # whose default version loads only if there is memory to spare
        self._ledger = context.files.supervisor.ledger
        self._ledger.notify = self._schedule_room
        self._memory = MemoryWatch(self._ledger, self.serving)
        self._is_room_due = False
        self._room_timer: asyncio.TimerHandle | None = None
        self._has_work = asyncio.Event()
        self._settings, self._context, self._background = settings, context, background
        background.start(self._run())
        background.repeat(_TICK_SECONDS, self._tick)
        background.repeat(CHECK_SECONDS, self._memory.check)

    # What others may ask for.

    def want(self, name: str, wanted: Wanted | None) -> None:
        """None removes the model."""
        if wanted and name not in self._all:
            self._all[name] = Model(name)
        if model := self._all.get(name):
            if wanted and wanted.error and wanted.error != model.error:
                log.error("Could not be loaded: %s", wanted.error, extra={"model": name})
            model.wanted = wanted
            self._schedule(model)

    def preload(self, names: Iterable[str]) -> None:
        """Loads their default versions, as far as there is room."""
        known = (self._all[name] for name in names if name in self._all)
        waiting = [model for model in known if model.mode is Mode.ON_DEMAND and model.wanted]
        for model in waiting[: max(0, self._settings.max_loaded - len(self.serving))]:
            self.set_mode(model.name, Mode.RESIDENT)
            self._preloading.add(model)

    def set_mode(self, name: str, mode: Mode, *, retry: bool = False) -> None:
        """`retry` tries the versions that have failed again, without waiting out their pause."""
        if model := self._all.get(name):
            model.mode = mode
            self._preloading.discard(model)
            for version in model.by_id.values():
                if retry and version.state is State.FAILED:
                    version.tried_settings = None
            self._schedule(model)

    def retry_all(self) -> list[str]:
        """For new ops, which some versions use and others may have lacked. Gives the models concerned."""
        concerned = [
            name
            for name, model in self._all.items()
            if any(version.has_old_ops or version.failure for version in model.by_id.values())
        ]
        for name in concerned:
            self.set_mode(name, self._all[name].mode, retry=True)
        return concerned

    def offer(self, name: str, version: Version | StoredVersion, loaded: Loaded) -> None:
        """Hands over a worker that already holds a version, which saves loading it again."""
        if model := self._all.get(name):
            model.offers.append((version, loaded))
            self._schedule(model)
        else:
            loaded.worker.discard()

    async def request(self, version: Version) -> None:
        """Returns once the version serves, has failed, or is not to be loaded."""
        model = self._all[version.name]
        version.waiting_requests += 1
        try:
            if version.state is not State.LOADING:
                self._schedule(model)
            while model in self._due or version.state is State.LOADING:
                await model.reconciled.wait()
        finally:
            version.waiting_requests -= 1

    async def routed(self, name: str) -> None:
        """Returns once the model's routing takes account of all that has been asked for."""
        if (model := self._all.get(name)) and model in self._due:
            await model.reconciled.wait()

    async def loaded(self, name: str) -> None:
        """Returns once the loads that a change needs have ended too. Those that requests cause may never."""
        model = self._all.get(name)
        while model and (model in self._due or model.is_changing):
            await model.reconciled.wait()

    def close(self) -> None:
        """For the end of the server, once the task has been cancelled."""
        for model in self._all.values():
            for version in model.by_id.values():
                if version.runner or version.state is State.LOADING:
                    version.stop()

    # The task.

    def _schedule(self, model: Model) -> None:
        self._due[model] = None
        self._has_work.set()

    def _schedule_room(self) -> None:
        self._is_room_due = True
        self._has_work.set()

    async def _tick(self) -> None:
        """Time alone makes a failure due for another try, and a version idle."""
        for model in self._all.values():
            if any(v.failure or (v.runner and v is not model.default) for v in model.by_id.values()):
                self._schedule(model)

    async def _run(self) -> None:
        while await self._has_work.wait():
            while self._due or self._is_room_due:
                if self._due:
                    del self._due[model := next(iter(self._due))]
                    with self._background.logging_errors():
                        self._reconcile(model)
                    model.reconciled.set()
                    model.reconciled.clear()
                if self._is_room_due:
                    self._is_room_due = False
                    with self._background.logging_errors():
                        self._make_room()
                await asyncio.sleep(0)  # for requests, and first for those that waited for this model
            self._has_work.clear()

    def _reconcile(self, model: Model) -> None:
        before = model.routing
        while model.offers:
            self._take_offer(model, *model.offers.pop(0))
        while actions := self._next_actions(model):
            for action in actions:
                self._carry_out(model, action)
        if model.default and model.default.runner:
            model.mode = Mode.RESIDENT
        if not (model.default and model.default.state is State.LOADING):
            self._preloading.discard(model)
        self._update_indexes(model)
        for version in list(model.by_id.values()):
            if version.runner and version.id not in self.serving:
                self.serving[version.id] = version
                self._evict_for(version)
        if model.routing != before:
            self._schedule_specs_that_inline(model.name)

    def _next_actions(self, model: Model) -> list[policy.Action]:
        for version in model.by_id.values():
            version.observe()
            if version.id in self.serving and not version.runner:
                del self.serving[version.id]
                self._context.idle_windows.stopped(version.statistics)
        versions = {id: each.status(is_stale=self._is_stale(each)) for id, each in model.by_id.items()}
        status = ModelStatus(versions, model.routing, model.mode)
        return policy.next_actions(model.wanted, status, monotonic(), self._settings.idle_unload_s)

    def _carry_out(self, model: Model, action: policy.Action) -> None:
        match action:
            case policy.Add(number, source):
                self._add(model, number, source)
            case policy.Configure(id, settings, folder_settings):
                model.by_id[id].configure(settings, folder_settings)
                self._schedule_specs_that_inline(model.name)
            case policy.Reroute(routing):
                model.route(routing)
            case policy.Load(id):
                model.by_id[id].start_loading()
            case policy.Stop(id):
                model.by_id[id].stop()
            case policy.Remove(id):
                model.by_id.pop(id).remove()

    def _add(self, model: Model, number: int, source: Source) -> Version:
        version = Version(self._context, model.name, number, source, functools.partial(self._schedule, model))
        model.by_id[version.id] = version
        return version

    def _take_offer(self, model: Model, version: Version | StoredVersion, loaded: Loaded) -> None:
        if isinstance(stored := version, StoredVersion):
            known = (each for each in model.by_id.values() if each.source == stored)
            version = next(known, None) or self._add(model, stored.number, stored)
        assert isinstance(version, Version)
        has_one = version.runner and loaded.settings.same_worker(version.runner.worker_settings)
        if has_one or version.state is State.REMOVED:
            loaded.worker.discard()
        else:
            version.serve(loaded)

    def _update_indexes(self, model: Model) -> None:
        self._with_specs.discard(model)
        if any(is_spec(version.source) for version in model.by_id.values()):
            self._with_specs.add(model)
        if model.wanted:
            self.models[model.name] = model
            return
        model.mode = Mode.ON_DEMAND  # for when it comes back
        if self.models.get(model.name) is model:
            del self.models[model.name]
            log.info("Removed.", extra={"model": model.name})
        if not model.by_id and self._all.get(model.name) is model:
            del self._all[model.name]

    def _evict_for(self, newest: Version) -> None:
        if len(self.serving) <= self._settings.max_loaded:
            return
        statuses = [version.status() for version in self.serving.values() if version.runner]
        for id in policy.evictions(statuses, newest.id, self._settings.max_loaded):
            self._evict(self.serving[id])

    def _evict(self, version: Version) -> None:
        """It loads again when it is asked for."""
        model = self._all[version.name]
        if version is model.default and model.mode is Mode.RESIDENT:
            model.mode = Mode.ON_DEMAND
        version.stop()
        self._schedule(model)

    def _make_room(self) -> None:
        defaults = (model.default for model in self._preloading if model.default)
        preloads = {v.id: v for v in defaults if v.state is State.LOADING and not v.waiting_requests}
        for step in room.next_steps(self._memory.status(preloads), monotonic()):
            self._is_room_due = True
            match step:
                case room.Grant(waiter, size):
                    self._ledger.grant(waiter, size)
                case room.Refuse(waiter):
                    self._ledger.refuse(waiter)
                case room.Unload(id):
                    self._evict(version := self.serving[id])
                    log.info(
                        "Unloaded, to free memory.", extra={"model": version.name, "version": version.number}
                    )
                case room.EndPreloading():
                    log.info("Memory is full, so %d models will load on first use.", len(preloads))
                    for version in preloads.values():
                        self._evict(version)
        if self._room_timer:
            self._room_timer.cancel()
        if self._ledger.waiting:
            self._room_timer = asyncio.get_running_loop().call_later(_ROOM_SECONDS, self._schedule_room)

    def _is_stale(self, version: Version) -> bool:
        for (name, number), files in version.files.inlined.items():
            model = self.models.get(name)
            current = model.get(number) if model else None
            # A spec that inlines its own model's default changes that by loading, and would loop for ever.
            if (name, number) != (version.name, None) and (current and current.files) is not files:
                return True
            taken = version.files.members_settings.get((name, number))
            if current and taken and taken != passed_on(current):
                return True
        return False

    def _schedule_specs_that_inline(self, name: str) -> None:
        for model in self._with_specs:
            if any(inlined == name for each in model.by_id.values() for inlined, _ in each.files.inlined):
                self._schedule(model)
