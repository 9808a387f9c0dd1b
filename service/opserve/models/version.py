"""One version of a model: its files, what is known about it, and its runner while it is loaded."""

import asyncio
import functools
import logging
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from time import monotonic
from typing import Any, Protocol

from opserve.codecs.interface import Interface
from opserve.codecs.signature import Signature
from opserve.codecs.values import Array, private_bytes
from opserve.errors import InvalidModel, NotFound, OpserveError, file_fault, invalid_model
from opserve.inference.cores import Cores
from opserve.inference.runner import Runner
from opserve.inference.statistics import Statistics
from opserve.ipc.messages import Plan
from opserve.models.wanted import FolderSource, Source
from opserve.settings import ModelSettings
from opserve.store.store import Store
from opserve.supervisor.supervisor import MODEL_FILE, Loaded, Supervisor

_RETRY_SECONDS = 1, 60  # the first and the longest pause before a failed load is tried again

log = logging.getLogger(__name__)


class Host(Protocol):
    """What a version needs of the registry."""

    store: Store
    supervisor: Supervisor
    cores: Cores
    load_slots: asyncio.Semaphore

    async def files_of(self, name: str, number: int | None, inlining: tuple["Version", ...]) -> Path: ...
    def started(self, version: "Version", runner: Runner) -> None: ...


class Version:
    def __init__(self, host: Host, name: str, number: int, source: Source, settings: ModelSettings) -> None:
        self.name = name
        self.number = number
        self.source = source
        self.triton = source.triton if isinstance(source, FolderSource) else None
        self.settings = settings
        self.configured: Mapping[str, Any] = {}  # what its folder said of them, when it last had these files
        self.statistics = Statistics()
        self.runner: Runner | None = None
        self.stopped_at = -math.inf  # when it last lost its runner, on the monotonic clock
        self.interface: Interface  # while it has a runner
        self.fault: OpserveError | None = None
        self.timings_unavailable: str | None = None
        # ValidationReport.to_json() of its last load; for a stored version, at first that of its upload.
        self.info: dict[str, Any] = {} if isinstance(source, FolderSource) else source.info
        self._host = host
        self._labels = {"model": name, "version": number}
        self._copy: Path | None = None
        self._starting: asyncio.Task[None] | None = None
        self._retry_at, self._pause = 0.0, _RETRY_SECONDS[0]
        self._closed = False

    @property
    def state(self) -> str:
        if self.runner:
            return "failed" if self.runner.fault else "ready"
        return "failed" if self.fault else "loading" if self._starting else "idle"

    @property
    def signature(self) -> Signature:
        return Signature.from_json(self.info) if "inputs" in self.info else Signature()

    def allocate(self, size: int) -> Array:
        """Memory that its worker can read, if it has one. Any thread may ask."""
        runner = self.runner
        return runner.allocate(size) if runner else private_bytes(size)

    async def start(self) -> None:
        """Loads it, unless it is loaded. All who ask meanwhile share the one attempt."""
        if self.runner:
            return
        if self._starting is None and not (self.fault and monotonic() < self._retry_at):
            self._starting = asyncio.create_task(self._start())
        if self._starting:
            await asyncio.shield(self._starting)
        if self.fault:
            raise self.fault.with_traceback(None)

    async def launch(self, settings: ModelSettings, plan: Plan | None = None) -> Loaded:
        """A new worker for it, which is not yet serving. Whoever waits for it hears of any failure."""
        session_options = self.triton.session if self.triton else {}
        try:
            loaded = await self._host.supervisor.load(await self.files(), settings, session_options, plan)
        except OpserveError:
            raise
        except OSError as error:
            raise file_fault(error) from None
        except Exception:
            log.exception("Loading failed unexpectedly.", extra=self._labels)
            raise OpserveError("The server failed while loading the model; its log has the cause.") from None
        if self.triton and (problems := self.triton.check(loaded.report.signature)):
            loaded.worker.discard()
            raise invalid_model(problems)
        return loaded

    def adopt(self, loaded: Loaded) -> None:
        """Serves from this worker from now on. The one before finishes what it has."""
        if self._closed:
            return loaded.worker.discard()
        self.stop()
        loaded.adopted = True
        self.fault, self._pause = None, _RETRY_SECONDS[0]
        self.info, self.timings_unavailable = loaded.report.to_json(), loaded.report.timings_unavailable
        self.runner = Runner(loaded, self.launch, self._host.cores, self.statistics, self._labels)
        self._use_settings()
        batching = "on" if loaded.report.plan.verdict.enabled else "off"
        log.info("Loaded, with batching %s.", batching, extra=self._labels)
        return self._host.started(self, self.runner)

    async def configure(self, settings: ModelSettings) -> None:
        self.settings, self._retry_at = settings, self._retry_at if settings == self.settings else 0
        if self._starting:
            await asyncio.shield(self._starting)
        self._use_settings()
        if self.runner and not settings.same_worker(self.runner.worker_settings):
            try:
                self.adopt(await self.launch(settings))
            except OpserveError as error:
                log.error("The new settings failed, so the old worker stays: %s", error, extra=self._labels)

    def stop(self) -> None:
        runner, self.runner = self.runner, None
        if runner:
            self.stopped_at = monotonic()
            self.info = self.info | {"batching": runner.scheduler.verdict.to_json()}
            runner.retire()

    def close(self) -> None:
        """It is no longer wanted."""
        self._closed, runner = True, self.runner
        self.stop()
        if runner:
            runner.life.add_done_callback(lambda _: self._remove_copy())
        else:
            self._remove_copy()

    async def files(self, inlining: tuple["Version", ...] = ()) -> Path:
        """Its model file, beside any external data. Nothing changes these while the version lives."""
        if not isinstance(self.source, FolderSource):
            return await asyncio.to_thread(self._host.store.fetch, self.name, self.source) / MODEL_FILE
        if self in inlining:
            raise InvalidModel(f"Model {self.name!r} inlines itself; inline another model.", code="cycle")
        if self._copy is None:
            await self._make_copy(self.source, (*inlining, self))
        if self._copy is None:
            raise NotFound(f"Version {self.number} of model {self.name!r} has been removed; try again.")
        return self._copy / MODEL_FILE

    async def _make_copy(self, source: FolderSource, inlining: tuple["Version", ...]) -> None:
        """A session reads external weights from their file for as long as it lives."""
        supervisor, path = self._host.supervisor, source.version.path
        folder = supervisor.new_folder()
        try:
            if source.version.is_spec:
                await supervisor.build(
                    path, folder, functools.partial(self._host.files_of, inlining=inlining)
                )
            else:
                await supervisor.copy(path, folder)
            if self._copy is None and not self._closed:
                self._copy = folder
        finally:
            if self._copy != folder:
                shutil.rmtree(folder, ignore_errors=True)

    def _remove_copy(self) -> None:
        if self._copy:
            shutil.rmtree(self._copy, ignore_errors=True)
            self._copy = None

    async def _start(self) -> None:
        try:
            async with self._host.load_slots:
                self.adopt(await self.launch(self.settings))
        except OpserveError as error:
            log.error("Could not be loaded: %s", error.message, extra=self._labels)
            self.fault, self._retry_at = error, monotonic() + self._pause
            self._pause = min(2 * self._pause, _RETRY_SECONDS[1])
        finally:
            self._starting = None

    def _use_settings(self) -> None:
        if self.runner is None:
            return
        self.runner.scheduler.settings = self.settings
        inputs, outputs = (self.triton.inputs, self.triton.outputs) if self.triton else ((), ())
        self.interface = Interface(
            self.name,
            self.number,
            self.runner.report.signature,
            self.settings.labels or {},
            {tensor.name: tensor.for_model for tensor in inputs if tensor.reshape is not None},
            {tensor.name: tensor.for_client for tensor in outputs if tensor.reshape is not None},
            tuple(tensor.name for tensor in outputs),
        )
