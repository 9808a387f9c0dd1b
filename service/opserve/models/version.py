"""Holds one version of a model in the server: its state, its files, and its runner while it is loaded.

Anybody may read a version. Only the reconciler calls the methods that change its state.
"""

import asyncio
import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

import orjson

from opserve.codecs.interface import Interface
from opserve.codecs.signature import Signature
from opserve.codecs.tasks import ORIGIN
from opserve.codecs.values import Array, private_bytes
from opserve.errors import InvalidModel, OpserveError, Problem, file_fault, invalid_model
from opserve.inference.cores import Cores
from opserve.inference.runner import Runner
from opserve.inference.statistics import IdleWindows, Statistics
from opserve.ipc.messages import Plan
from opserve.models.files import FileContext, VersionFiles
from opserve.models.op_code import changed_ops, recorded_ops
from opserve.models.states import NEXT_STATES, Failure, State, VersionStatus
from opserve.models.wanted import FolderSource, Source
from opserve.repository.tensors import ShownTensors, complete_tensors
from opserve.settings import ModelSettings
from opserve.supervisor.ledger import loading_version
from opserve.supervisor.supervisor import Loaded, Supervisor

_LONGEST_PAUSE_SECONDS = 60  # before a failed load is tried again; it starts at 1 and doubles
_LOGGED_WARNINGS = ("gpu_ignored", "provider_fell_back")
_ids = itertools.count(1)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Context:
    """What all versions share."""

    files: FileContext
    cores: Cores
    load_slots: asyncio.Semaphore
    idle_windows: IdleWindows


class Version:
    def __init__(
        self, context: Context, name: str, number: int, source: Source, notify: Callable[[], None]
    ) -> None:
        """`notify` tells the reconciler that a load or a runner has ended."""
        self.id, self.name, self.number, self.source = next(_ids), name, number, source
        self.state = State.IDLE
        self.failure: Failure | None = None
        self.files = VersionFiles(context.files, name, number, source)
        self.triton = source.triton if isinstance(source, FolderSource) else None
        self.settings = ModelSettings()
        self.folder_settings: Mapping[str, Any] = {}
        self.tried_settings: ModelSettings | None = None
        self.statistics = Statistics()
        self.runner: Runner | None = None  # while it takes requests
        self.interface: Interface  # while it has a runner
        self.takes_text = False  # while it has a runner: whether that counts tokens
        self.waiting_requests = 0  # for it to load
        self.stopped_at = -math.inf  # when it last lost its runner
        self.timings_unavailable: str | None = None
        # The validation report of its last load, as JSON; for a stored version, at first that of its upload.
        self.info: dict[str, Any] = {} if isinstance(source, FolderSource) else source.info
        self._context = context
        self._supervisor = context.files.supervisor
        self._tried_generation = self._supervisor.generation  # of the ops, at its last load
        self._notify = notify
        self._labels = {"model": name, "version": number}
        self._load: asyncio.Task[Loaded | OpserveError] | None = None
        self._draining: list[Runner] = []

    @property
    def signature(self) -> Signature:
        return Signature.from_json(self.info) if "inputs" in self.info else Signature()

    @property
    def origin(self) -> dict[str, Any] | None:
        return origin_in(self.info)

    @property
    def labels(self) -> dict[str, list[str]]:
        return {**self.info.get("labels", {}), **(self.settings.labels or {})}

    @property
    def tensors(self) -> ShownTensors:
        """As the Open Inference Protocol shows them."""
        merges = self.info.get("batching", {}).get("enabled", False)
        return complete_tensors(self.signature, self.triton, merges)

    @property
    def is_returning(self) -> bool:
        """It was idle and known to be sound, and is no less ready now that it is loading."""
        was_idle = self.waiting_requests > 0 or self.stopped_at > -math.inf
        return self.state is State.LOADING and was_idle and bool(self.info) and self.failure is None

    @property
    def has_old_ops(self) -> bool:
        is_behind = self._tried_generation != self._supervisor.generation
        return is_behind and self.runner is not None and bool(self.runner.report.custom_ops)

    @property
    def op_changes(self) -> list[Problem]:
        return changed_ops(recorded_ops(self.source), self._supervisor.ops)

    def gpus_with(self, settings: ModelSettings) -> tuple[int, ...]:
        """Those that its Triton configuration asks for, unless the settings choose."""
        if self.triton is None or settings.names_providers:
            return ()
        return self.triton.gpus or self.files.members_gpus

    def allocate(self, size: int) -> Array:
        """Memory that its worker can read, if it has one. Any thread may ask."""
        runner = self.runner
        return runner.allocate(size) if runner else private_bytes(size)

    def status(self, *, is_stale: bool = False) -> VersionStatus:
        runner = self.runner
        return VersionStatus(
            self.id,
            self.number,
            self.source,
            self.settings,
            self.folder_settings,
            self.state,
            self.failure,
            self.tried_settings,
            worker_settings=runner.worker_settings if runner else None,
            has_loaded=bool(self.info),
            is_stale=is_stale,
            has_old_ops=self.has_old_ops,
            is_requested=self.waiting_requests > 0,
            has_callers=runner is not None and runner.scheduler.has_callers,
            last_used=runner.dispatcher.last_used if runner else -math.inf,
        )

    async def launch(
        self, settings: ModelSettings, plan: Plan | None = None, *, supervisor: Supervisor | None = None
    ) -> Loaded:
        """A new worker for it, which is not yet serving. Whoever waits for it hears of any failure."""
        starter, options = supervisor or self._supervisor, self.triton.session if self.triton else {}
        try:
            loaded = await self.files.load(
                lambda path: starter.load(path, settings, options, plan, self.gpus_with(settings))
            )
        except OpserveError:
            raise
        except OSError as error:
            raise file_fault(error) from None
        except Exception:
            log.exception("Loading failed unexpectedly.", extra=self._labels)
            raise OpserveError("The server failed while loading the model; its log has the cause.") from None
        problems = list(self.triton.check(loaded.report.signature)) if self.triton else []
        if (self.settings if plan else settings).strict:  # a restart brings its first worker's settings
            changes = changed_ops(recorded_ops(self.source), loaded.report.custom_ops)
            problems += [replace(change, severity="error") for change in changes]
        if problems:
            loaded.worker.discard()
            raise invalid_model(problems)
        return loaded

    # The transitions.

    def configure(self, settings: ModelSettings, folder_settings: Mapping[str, Any]) -> None:
        self.settings, self.folder_settings = settings, folder_settings
        self._use_settings()

    def start_loading(self) -> None:
        self._become(State.RELOADING if self.runner else State.LOADING)
        self.tried_settings, self._tried_generation = self.settings, self._supervisor.generation
        self._load = asyncio.create_task(self._try_launch(self.settings))
        self._load.add_done_callback(lambda _: self._notify())

    def serve(self, loaded: Loaded) -> None:
        """Serves from this worker from now on. The one before finishes what it has."""
        self._let_go()
        self._become(State.SERVING)
        self.failure, self.tried_settings, self._tried_generation = None, loaded.settings, loaded.generation
        self.info, self.timings_unavailable = loaded.report.to_json(), loaded.report.timings_unavailable
        self.runner = Runner(loaded, self.launch, self._context.cores, self.statistics, self._labels)
        self.runner.life.add_done_callback(lambda _: self._notify())
        self._use_settings()
        self._context.idle_windows.started(self.statistics)
        batching = "on" if loaded.report.plan.verdict.enabled else "off"
        log.info("Loaded, with batching %s.", batching, extra=self._labels)
        of_providers = (each for each in loaded.report.problems if each.code in _LOGGED_WARNINGS)
        for warning in (*self.op_changes, *of_providers):
            log.warning("%s", warning.message, extra=self._labels)

    def stop(self) -> None:
        if self._load:  # it was cut short, which says nothing of these settings
            self.tried_settings = None
        self._let_go()
        self._become(State.DRAINING)

    def remove(self) -> None:
        self._become(State.REMOVED)
        self.files.remove()

    def observe(self) -> None:
        """Takes in the loads and the runners that have ended since the last call."""
        if self._load and self._load.done():
            outcome, self._load = self._load.result(), None
            if isinstance(outcome, Loaded):
                self.serve(outcome)
            elif self.runner:
                log.error("The new worker failed, so the old one stays: %s", outcome, extra=self._labels)
                self._become(State.SERVING)
            else:
                self._fail(outcome)
        if self.runner and self.runner.life.done():
            self._fail(self.runner.life.result())
        for runner in [runner for runner in self._draining if runner.life.done()]:
            self._draining.remove(runner)
            runner.close()
        if self.state is State.DRAINING and not self._draining:
            self._become(State.FAILED if self.failure else State.IDLE)

    def _become(self, state: State) -> None:
        assert state in NEXT_STATES[self.state], f"{self.state} cannot become {state}"
        self.state = state

    def _fail(self, error: OpserveError) -> None:
        log.error("Could not be loaded: %s", error.message, extra=self._labels)
        self._let_go()
        self._become(State.FAILED)
        before = self.failure.count if self.failure else 0
        self.failure = Failure(error, monotonic() + min(2**before, _LONGEST_PAUSE_SECONDS), before + 1)

    def _let_go(self) -> None:
        """Abandons a load that is under way, and retires the runner."""
        if load := self._load:
            self._load = None
            load.cancel()
            load.add_done_callback(_discard_worker)
        if runner := self.runner:
            self.runner, self.stopped_at = None, monotonic()
            self.info = self.info | {"batching": runner.scheduler.verdict.to_json()}
            self._draining.append(runner)
            runner.worker.is_retired = True
            runner.retire()

    async def _try_launch(self, settings: ModelSettings) -> Loaded | OpserveError:
        loading_version.set(self.id)
        try:
            async with self._context.load_slots:
                return await self.launch(settings)
        except OpserveError as error:
            return self._with_advice(error).with_traceback(None)

    def _with_advice(self, error: OpserveError) -> OpserveError:
        if self.triton and isinstance(self.source, FolderSource) and isinstance(error, InvalidModel):
            advice = self.triton.advice_on_failure(self.number, self.source.version.older)
            return InvalidModel(f"{error.message} {advice}".strip(), code=error.code, problems=error.problems)
        return error

    def _use_settings(self) -> None:
        if self.runner is None:
            return
        self.runner.scheduler.settings = self.settings
        self.takes_text = self.runner.token_counter is not None
        shared = self.runner.report.plan.verdict.shared_outputs
        settings = self.settings.model_copy(update={"labels": self.labels})
        self.interface = self.tensors.interface(self.name, self.number, settings, shared)


def origin_in(info: Mapping[str, Any]) -> dict[str, Any] | None:
    """Where a model was pulled from. Any file may have this key in its metadata, with any text."""
    with contextlib.suppress(ValueError, KeyError):
        if isinstance(origin := orjson.loads(info["metadata"][ORIGIN]), dict):
            return {key: value for key, value in origin.items() if isinstance(value, str | None)}
    return None


def _discard_worker(load: asyncio.Task[Loaded | OpserveError]) -> None:
    if not load.cancelled() and isinstance(loaded := load.result(), Loaded):
        loaded.worker.discard()
