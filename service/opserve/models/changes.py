"""Makes an administrator's changes to models, in the server.

A change is tried in a worker, and only then written to the store. The reconciler changes what runs.
"""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from opserve.errors import BadRequest, Conflict, InvalidModel, NotFound, unknown_model
from opserve.models.admission import Refused, Terms, is_refused
from opserve.models.model import Model
from opserve.models.op_reload import OpReloader
from opserve.models.registry import Registry
from opserve.models.rollouts import split_warnings
from opserve.models.setting_checks import check_settings
from opserve.models.states import Mode
from opserve.models.version import Version
from opserve.models.vetting import (
    Findings,
    compare_with,
    discarded_on_error,
    naming_edited_ops,
    refusal_report,
    try_model,
)
from opserve.models.wanted import stored_settings
from opserve.settings import ModelSettings
from opserve.store.names import check_model_name
from opserve.supervisor.supervisor import MODEL_FILE, Loaded
from opserve.system.threads import to_the_end

_OF_A_SPLIT = ("strict", "traffic", "default_version")
_NEW_NAME = ", and --before-upload (?before_upload=true) takes a new name"


class Published(NamedTuple):
    model: Model
    number: int
    created: bool
    report: dict[str, Any]


class Changes:
    def __init__(self, registry: Registry) -> None:
        self.ops = OpReloader(registry)
        self._registry = registry
        self._supervisor = registry.supervisor
        self._watcher, self._reconciler = registry.watcher, registry.reconciler
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._slots = asyncio.Semaphore(max(4, registry.settings.threads))

    def check_name(self, name: str) -> None:
        """Whether an upload may have it."""
        check_model_name(name)
        for taken in self._watcher.in_folders:
            if taken.lower() == name.lower():
                raise Conflict(
                    f"The name {taken!r} belongs to a model folder; change its files, or use another name."
                )

    async def validate(self, path: Path, terms: Terms, name: str | None = None) -> dict[str, Any]:
        """With a `name`, as an upload to it would be: under its settings, and against its default version."""
        settings = ModelSettings() if name is None else await self.settings_for(name)
        terms = replace(terms, strict=terms.strict or settings.strict)
        try:
            async with self._slots:
                loaded, findings = await try_model(self._supervisor, path, settings, terms)
        except InvalidModel as error:
            return refusal_report(error)
        loaded.worker.discard()
        if (model := self._registry.models.get(name or "")) and model.default:
            await compare_with(model.default, findings, settings)
        return {"valid": not is_refused(findings.judged(terms)), **findings.to_json(terms)}

    async def build(
        self, spec: Path, folder: Path, sees: Callable[[str], bool], *, portable: bool = False
    ) -> Path:
        """`sees` says which models the spec may inline."""
        async with self._slots, naming_edited_ops(self._supervisor):
            resolver = partial(self._registry.path_of, sees)
            return await self._supervisor.build(spec, folder, resolver, portable=portable)

    async def export(self, version: Version, output: Path) -> None:
        async with self._slots:
            await self._supervisor.export(await version.files.path(), output)

    async def settings_for(self, name: str) -> ModelSettings:
        """Those that a new version of this name would run under."""
        await self._watcher.refresh(name)
        return ModelSettings.parse(stored_settings(self._watcher.records.get(name)))

    async def publish(
        self,
        name: str,
        folder: Path,
        terms: Terms,
        caller: str,
        *,
        activate: bool,
        facts: Mapping[str, Any] = {},
        review: Callable[[Findings], None] | None = None,
    ) -> Published:
        """Stores and serves the model in `folder`. The worker that validates it goes on to serve it.

        `facts` are kept with the version. `review` may amend the findings, or raise, while no other change to
        the name can be made. Once storing has begun, cancelling no longer stops it.
        """
        settings = await self.settings_for(name)
        async with self.ops.held_off(), contextlib.AsyncExitStack() as turn:
            async with self._slots:
                loaded, findings = await try_model(self._supervisor, folder / MODEL_FILE, settings, terms)
            with discarded_on_error(loaded):
                model = await turn.enter_async_context(self._current(name))
                self.check_name(name)
                await self._reconciler.loaded(name)
                if model and model.default:
                    await compare_with(model.default, findings, settings)
                if review:
                    review(findings)
                terms = replace(terms, strict=terms.strict or (await self.settings_for(name)).strict)
                if is_refused(problems := findings.judged(terms)):
                    raise Refused(problems, findings.checked)
            given = {**facts, "forced": is_refused(findings.judged(replace(terms, force=False)))}
            info = findings.to_store() | {key: value for key, value in given.items() if value}
            number, created = await to_the_end(self._store(name, folder, loaded, info, activate, caller))
        return Published(await self._registry.model(name), number, created, findings.to_json(terms))

    async def change_settings(
        self, name: str, changes: Mapping[str, Any], caller: str, *, before_upload: bool = False
    ) -> Model | None:
        """`before_upload` admits a name that has no model yet, whose first upload may need the settings."""
        ModelSettings.parse(
            {k: v for k, v in changes.items() if v is not None or k not in ModelSettings.model_fields}
        )
        async with self.ops.held_off(), self._current(name) as model:
            if model is None and not before_upload:
                raise unknown_model(
                    name, "GET /models lists them" + _NEW_NAME * ("default_version" not in changes)
                )
            if model is None:
                self.check_name(name)
            await self._reconciler.loaded(name)
            version, settings = self._preview(name, model, changes)
            await self._load_rollout(name, model, changes)
            if model and version and settings.strict and not changes.keys().isdisjoint(_OF_A_SPLIT):
                for warning in split_warnings(model, version, settings):
                    raise BadRequest(
                        f"A strict model refuses this. {warning.message}", code="invalid_settings"
                    )
            loaded = await self._try_settings(version, settings, changes) if version else None
            with discarded_on_error(loaded):
                record = await asyncio.to_thread(self._registry.store.change_settings, name, changes, caller)
            self._watcher.note(record)
            if version and loaded:
                self._reconciler.offer(name, version, loaded)
            if model and not model.unloaded:
                self._reconciler.set_mode(name, Mode.RESIDENT)
            await self._reconciler.loaded(name)
        return model

    async def delete(self, name: str, number: int | None, caller: str) -> Model | None:
        """A name may have settings and no model: from before an upload, or after its folder has gone."""
        async with self._current(name) as model:
            record = self._watcher.records.get(name)
            if model is None and not (record and record.settings):
                raise unknown_model(name)
            if model and model.in_folder:
                raise Conflict(f"Model {name!r} belongs to a model folder; remove its files there.")
            if model and number is not None:
                model.find(number)
            self._watcher.note(await asyncio.to_thread(self._registry.store.delete, name, number, caller))
            await self._reconciler.routed(name)
        return self._registry.models.get(name)

    async def load(self, name: str) -> None:
        """Looks at the model's files again, and returns once it serves them."""
        self._reconciler.preload(await self._watcher.scan_folders(settle=False))
        await self._reconciler.routed(name)
        model = await self._registry.model(name)
        self._reconciler.set_mode(name, Mode.RESIDENT, retry=True)
        await self._reconciler.loaded(name)
        if model.error:
            raise InvalidModel(model.error)
        await self._registry.acquire(name, None)

    async def unload(self, name: str) -> None:
        await self._registry.model(name)
        self._reconciler.set_mode(name, Mode.UNLOADED)
        await self._reconciler.routed(name)

    async def _store(
        self, name: str, folder: Path, loaded: Loaded, info: dict[str, Any], activate: bool, caller: str
    ) -> tuple[int, bool]:
        add = partial(self._registry.store.add_version, activate=activate, caller=caller)
        with discarded_on_error(loaded):
            record, number, created = await asyncio.to_thread(add, name, folder, loaded.report.files, info)
        self._watcher.note(record)
        self._reconciler.offer(name, record.versions[number], loaded)
        self._reconciler.set_mode(name, Mode.RESIDENT)
        await self._reconciler.loaded(name)
        return number, created

    def _lock(self, name: str) -> asyncio.Lock:
        """Changes to one name take turns, so that each is tried with the settings that it will meet."""
        return self._locks.setdefault(name, asyncio.Lock())

    @contextlib.asynccontextmanager
    async def _current(self, name: str) -> AsyncIterator[Model | None]:
        """The model as the store has it now, and the right to change it."""
        async with self._lock(name):
            await self._watcher.refresh(name)
            yield self._registry.models.get(name)

    def _preview(
        self, name: str, model: Model | None, changes: Mapping[str, Any]
    ) -> tuple[Version | None, ModelSettings]:
        """The default version and the settings, as they would be after the changes."""
        number, folder = changes.get("default_version"), self._watcher.in_folders.get(name)
        if model is None and number is not None:
            raise NotFound(f"Model {name!r} has no versions yet; upload one first.", code="unknown_version")
        stored = stored_settings(self._watcher.records.get(name)) | dict(changes)
        stored = {key: value for key, value in stored.items() if value is not None}
        settings = ModelSettings.parse({**(folder.settings if folder else {}), **stored})
        if model is None:
            return None, settings
        return model.default if number is None else model.find(number), settings

    async def _load_rollout(self, name: str, model: Model | None, changes: Mapping[str, Any]) -> None:
        """Loads the versions that are about to get requests, so that the first need not wait or fail."""
        changed = ModelSettings.parse({key: changes.get(key) for key in ("traffic", "shadow")})
        for number in changed.rollout:
            if model is None:
                raise NotFound(
                    f"Model {name!r} has no versions yet; upload one first.", code="unknown_version"
                )
            model.find(number)
            if not model.unloaded:
                await self._registry.acquire(name, number)

    async def _try_settings(
        self, version: Version, settings: ModelSettings, changes: Mapping[str, Any]
    ) -> Loaded | None:
        """A new worker, if the settings need one. Raises if they do not suit the model."""
        runner = version.runner
        is_chosen = changes.get("strict") or changes.get("default_version") is not None
        if settings.strict and is_chosen and (op_changes := version.op_changes):
            message = f"A strict model would not load version {version.number}. {op_changes[0].message}"
            raise BadRequest(message, code="invalid_settings", problems=op_changes)
        needs_worker = not settings.same_worker(runner.worker_settings if runner else version.settings)
        if not needs_worker and (runner or changes.get("default_version") is None):
            if version.info:
                check_settings(version.signature, (), settings, changes)
            return None
        async with self._slots:
            loaded = await version.launch(settings)
        with discarded_on_error(loaded):
            check_settings(loaded.report.signature, loaded.report.problems, settings, changes)
        return loaded
