"""What an administrator does to models. Each change is tried in a worker before the store hears of it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from opserve.codecs.signature import Signature
from opserve.errors import BadRequest, Conflict, InvalidModel, NotFound, OpserveError, Problem
from opserve.ipc.messages import ValidationReport
from opserve.models.model import Model, Prepared
from opserve.models.registry import Registry
from opserve.models.version import Version
from opserve.models.wanted import stored_settings
from opserve.settings import ModelSettings
from opserve.store.names import check_model_name
from opserve.supervisor.supervisor import MODEL_FILE, Loaded


class Published(NamedTuple):
    model: Model
    number: int
    created: bool
    report: ValidationReport


class Changes:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._supervisor = registry.supervisor
        self._slots = asyncio.Semaphore(max(4, registry.settings.threads))

    def check_name(self, name: str) -> None:
        """Whether an upload may have it."""
        check_model_name(name)
        for taken in self._registry.folder_names():
            if taken.lower() == name.lower():
                raise Conflict(
                    f"The name {taken!r} belongs to a model folder; change its files, or use another name."
                )

    async def validate(self, path: Path, settings: ModelSettings) -> dict[str, Any]:
        try:
            async with self._slots:
                loaded = await self._supervisor.load(path, settings)
        except InvalidModel as error:
            return refusal_report(error)
        loaded.worker.discard()
        return {"valid": True, **loaded.report.to_json()}

    async def build(self, spec: Path, folder: Path, *, portable: bool = False) -> Path:
        async with self._slots:
            return await self._supervisor.build(spec, folder, self._registry.files_of, portable=portable)

    async def export(self, version: Version, output: Path) -> None:
        async with self._slots:
            await self._supervisor.export(await version.files(), output)

    async def settings_for(self, name: str) -> ModelSettings:
        """Those that a new version of this name would run under."""
        async with self._registry.lock(name):
            await self._registry.refresh(name)
        return ModelSettings.parse(stored_settings(self._registry.record(name)))

    async def publish(self, name: str, folder: Path, *, activate: bool) -> Published:
        """Stores and serves the model in `folder`. The worker that validates it goes on to serve it."""
        registry, settings = self._registry, await self.settings_for(name)
        async with self._slots:
            loaded = await self._supervisor.load(folder / MODEL_FILE, settings)
        with _discarded_unless_adopted(loaded):
            async with registry.lock(name):
                self.check_name(name)
                report = loaded.report
                record, number, created = await asyncio.to_thread(
                    registry.store.add_version,
                    name,
                    folder,
                    report.files,
                    report.to_json(),
                    activate=activate,
                )
                registry.note(record)
                if model := registry.models.get(name):
                    model.unloaded = False
                serving = registry.running(name, number)
                await registry.sync(name, None if serving else Prepared(record.versions[number], loaded))
        return Published(await registry.model(name), number, created, report)

    async def change_settings(
        self, name: str, changes: Mapping[str, Any], *, before_upload: bool = False
    ) -> Model | None:
        """`before_upload` admits a name that has no model yet, whose first upload may need the settings."""
        registry = self._registry
        ModelSettings.parse(
            {k: v for k, v in changes.items() if v is not None or k not in ModelSettings.model_fields}
        )
        async with self._current(name) as model:
            if model is None and not before_upload:
                raise _unknown(name, "GET /models lists them, and ?before_upload=true takes a new name")
            if model is None:
                self.check_name(name)
            prepared = await self._prepare(name, model, changes)
            with _discarded_unless_adopted(prepared.loaded if prepared else None):
                registry.note(await asyncio.to_thread(registry.store.change_settings, name, changes))
                await registry.sync(name, prepared)
        return model

    async def delete(self, name: str, number: int | None) -> Model | None:
        """A name may have settings and no model: from before an upload, or after its folder has gone."""
        async with self._current(name) as model:
            record = self._registry.record(name)
            if model is None and not (record and record.settings):
                raise _unknown(name, "GET /models lists them")
            if model and model.in_folder:
                raise Conflict(f"Model {name!r} belongs to a model folder; remove its files there.")
            if model and number is not None:
                model.find(number)
            self._registry.note(await asyncio.to_thread(self._registry.store.delete, name, number))
            await self._registry.sync(name, eager=False)
        return self._registry.models.get(name)

    async def load(self, name: str) -> None:
        """Looks at the model's files again, and returns once it serves them."""
        registry = self._registry
        registry.follow([other for other in await registry.scan_folders(settle=False) if other != name])
        async with registry.lock(name):
            if model := registry.models.get(name):
                model.unloaded = False
            await registry.sync(name)
        model = await registry.model(name)
        if model.error:
            raise InvalidModel(model.error)
        await registry.acquire(name, None)

    async def unload(self, name: str) -> None:
        model = await self._registry.model(name)
        async with self._registry.lock(name):
            model.unloaded = True
            for version in model.versions.values():
                version.stop()

    @contextlib.asynccontextmanager
    async def _current(self, name: str) -> AsyncIterator[Model | None]:
        """The model as the store has it now, and the right to change it."""
        async with self._registry.lock(name):
            await self._registry.refresh(name)
            yield self._registry.models.get(name)

    async def _prepare(self, name: str, model: Model | None, changes: Mapping[str, Any]) -> Prepared | None:
        number, folder = changes.get("default_version"), self._registry.folder_model(name)
        if model is None and number is not None:
            raise NotFound(f"Model {name!r} has no versions yet; upload one first.", code="unknown_version")
        stored = stored_settings(self._registry.record(name)) | dict(changes)
        stored = {key: value for key, value in stored.items() if value is not None}
        settings = ModelSettings.parse({**(folder.settings if folder else {}), **stored})
        version = model and (model.default if number is None else model.find(number))
        loaded = await self._try_settings(version, settings, changes) if version else None
        return Prepared(version.source, loaded) if version and loaded else None

    async def _try_settings(
        self, version: Version, settings: ModelSettings, changes: Mapping[str, Any]
    ) -> Loaded | None:
        """A new worker, if the settings need one. Raises if they do not suit the model."""
        runner = version.runner
        needs_worker = not settings.same_worker(runner.worker_settings if runner else version.settings)
        if not needs_worker and (runner or changes.get("default_version") is None):
            if version.info:
                _check_against(version.signature, (), changes)
            return None
        async with self._slots:
            loaded = await version.launch(settings)
        try:
            _check_against(loaded.report.signature, loaded.report.problems, changes)
        except OpserveError:
            loaded.worker.discard()
            raise
        return loaded


@contextlib.contextmanager
def _discarded_unless_adopted(loaded: Loaded | None) -> Iterator[None]:
    try:
        yield
    finally:
        if loaded and not loaded.adopted:
            loaded.worker.discard()


def _unknown(name: str, remedy: str) -> NotFound:
    return NotFound(f"There is no model {name[:200]!r}; {remedy}.", code="unknown_model")


def refusal_report(error: InvalidModel) -> dict[str, Any]:
    problems = error.problems or [Problem("error", error.code, error.message)]
    batching = {"enabled": False, "reason": "The model is not valid."}
    return {
        "valid": False,
        "problems": [p.to_json() for p in problems],
        **Signature().to_json(),
        "batching": batching,
    }


def _check_against(signature: Signature, problems: tuple[Problem, ...], changes: Mapping[str, Any]) -> None:
    def check(setting: str, given: list[str], side: str, known: list[str]) -> None:
        if unknown := [name for name in given if name not in known]:
            message = f"Setting {setting!r} names {unknown[0][:200]!r}, but the model's {side} are {known}."
            raise BadRequest(message, code="invalid_settings")

    mask = changes.get("padding_mask")
    check(
        "padding_mask",
        [mask] if isinstance(mask, str) else [],
        "inputs",
        [port.name for port in signature.inputs],
    )
    check("labels", list(changes.get("labels") or ()), "outputs", [port.name for port in signature.outputs])
    for problem in problems:
        if problem.code == "example_failed" and changes.get("example") is not None:
            raise BadRequest(problem.message, code="invalid_settings")
