"""Gives each job on a user's model from the server to a new worker, under limits of time and memory."""

import asyncio
import contextlib
import copy
import fcntl
import logging
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from opserve.errors import InvalidModel, OpserveError, Problem, Unavailable, invalid_model
from opserve.ipc.messages import (
    Assignment,
    BuildSpec,
    Checks,
    CopyModel,
    DescribeSpecs,
    Done,
    DrawModel,
    ExportSpec,
    FindModel,
    FoundModel,
    Inspect,
    Job,
    ListOps,
    LoadModel,
    Optimize,
    Plan,
    Ports,
    Progress,
    ReadPorts,
    RunChecks,
    Setup,
    SplitExamples,
    Started,
    ToWorker,
    TrialsBegin,
    ValidationReport,
)
from opserve.ipc.user_ops import UserOp
from opserve.settings import ModelSettings, ServerSettings
from opserve.supervisor.fork_client import ForkClient
from opserve.supervisor.fork_servers import ForkServers
from opserve.supervisor.handle import Worker, describe_exit
from opserve.supervisor.ledger import Claim, Ledger, NoRoom
from opserve.supervisor.needs import BARE_WORKER, Need, Needs

MODEL_FILE = "model.onnx"
_TRIAL_SHARE = 1 / 8  # of the time to load
_SLOWEST_BYTES_A_SECOND = 10e6  # a large model gets time in proportion
_GROWTH_WHEN_DECODED = 4  # "0," becomes 8 bytes
_STACK_BYTES = 8 << 20  # of a thread, which all count against a worker's limit though few are used
_NO_WORKER = "No worker could be started; see the server's log."

Resolver = Callable[[str, int | None], Awaitable[Path]]
Listener = Callable[[FindModel | Progress], Awaitable[ToWorker | None]]  # gives the answer, if one is due

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    """A worker that holds a model. Whoever has one must serve from it, hand it on or discard it."""

    worker: Worker
    report: ValidationReport
    settings: ModelSettings
    generation: int  # of the fork server that it came from, and so of its ops


class _TrialEnded(InvalidModel):
    """The model loaded, and then its first runs crashed, hung or ran out of memory."""


class _Outgrown(Exception):
    """The job took more memory than was free, and can start again with more."""

    def __init__(self, used: int, in_trials: bool) -> None:
        self.need = Need(used, 2 * used, in_trials)


class Supervisor:
    def __init__(self, settings: ServerSettings, fork_client: ForkClient) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="opserve-"))
        self._claim = os.open(self.scratch, os.O_RDONLY)
        with contextlib.suppress(OSError):  # systemd-tmpfiles clears old files, except in a locked folder
            fcntl.flock(self._claim, fcntl.LOCK_SH)
        self._settings = settings
        setup = Setup(tuple(settings.ops), settings.log_format, settings.log_level, self.scratch)
        self.forks = ForkServers(fork_client, setup)
        self.ledger = Ledger(settings.max_memory_mb << 20, settings.load_timeout_s, self.forks)
        self.fault: str | None = None  # why no worker can be started
        self._is_in_doubt = True  # whether one can
        self._needs = Needs()
        self._descriptions: dict[Job, tuple[int, bytes]] = {}  # each with the generation that gave it

    @property
    def ops(self) -> tuple[UserOp, ...]:
        """The user's, as a new worker gets them."""
        return self.forks.current.ops

    @property
    def generation(self) -> int:
        return self.forks.current.generation

    async def open(self) -> None:
        await self.forks.open()

    def using(self, fork_client: ForkClient) -> "Supervisor":
        """One that starts its workers from another fork server, within the same memory."""
        other = copy.copy(self)
        other.forks = copy.copy(self.forks)
        other.forks.current = fork_client
        return other

    async def check_workers(self) -> None:
        """Starts a worker to see if that can be done: at first, and after any that did not start."""
        if not self._is_in_doubt:
            return
        before = self.fault
        try:
            async with self.ledger.room(BARE_WORKER, is_load=False), self._worker(1) as worker:
                worker.send(Assignment(ListOps(), self.ledger.limit, worker.scratch))
                await worker.receive()
                worker.discard()
                await asyncio.shield(worker.ended)
            self.fault, self._is_in_doubt = None, False
        except NoRoom:
            self.fault = (
                f"No worker can be started: the server itself takes {self.ledger.base >> 20} MiB, "
                f"and --max-memory-mb is {self._settings.max_memory_mb}; raise it."
            )
        except EOFError:
            self.fault = _NO_WORKER
        except OpserveError as error:
            self.fault = error.message
        if self.fault and not before:
            log.error("%s", self.fault)
        elif before and not self.fault:
            log.info("Workers can be started again.")

    def close(self) -> None:
        self.forks.close()
        os.close(self._claim)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def temporary_folder(self) -> tempfile.TemporaryDirectory[str]:
        """Making it and cleaning it up both block, so the server does them on another thread."""
        return tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True)

    async def load(
        self,
        path: Path,
        settings: ModelSettings,
        session_options: Mapping[str, Any] = {},
        plan: Plan | None = None,
        gpus: tuple[int, ...] = (),
    ) -> Loaded:
        """`path` lies in a folder of its own. Raises InvalidModel with all the model's problems."""
        job = replace(self.load_job(path, settings), session_options=session_options, plan=plan, gpus=gpus)
        try:
            return await self._load(job, settings)
        except _TrialEnded as first:
            loaded = await self._load(replace(job, gentle=True), settings)
            suited = "input that is all ones" if job.example is None else "the example, so nothing was probed"
            message = f"{first.problems[0].message} It does run on {suited}."
            problems = (*loaded.report.problems, Problem("warning", "trial_failed", message))
            return replace(loaded, report=replace(loaded.report, problems=problems))

    async def run_checks(self, path: Path, settings: ModelSettings, checks: Checks) -> dict[str, Any]:
        size, more = [
            await asyncio.to_thread(_size_of, each, deep=True) for each in (path.parent, checks.folder)
        ]
        job = RunChecks(self.load_job(path, settings), checks)
        return dict(await self._do(job, size + more, memory=self._memory_for(job.model, settings, size)))

    async def split_examples(self, body: Path, examples: Path) -> dict[str, Any]:
        return dict(await self._do(SplitExamples(body, examples)))

    async def optimize(
        self, job: Optimize, settings: ModelSettings, report: Callable[[str], None]
    ) -> dict[str, Any]:
        async def listen(message: FindModel | Progress) -> None:
            assert isinstance(message, Progress)
            report(message.doing)

        size = await asyncio.to_thread(_size_of, job.model.path.parent, deep=True)
        memory = max(self._memory_for(job.model, settings, size), self.ledger.limit)
        return dict(await self._do(job, size, listen, memory=memory))

    async def inspect(self, job: Inspect, settings: ModelSettings, most_bytes: int) -> None:
        size = await asyncio.to_thread(_size_of, job.model.path.parent, deep=True)
        memory = min(self._memory_for(job.model, settings, size), most_bytes)
        worker, _ = await self._run_in_room(job, memory, size)
        worker.discard()

    async def copy(self, source: Path, folder: Path) -> Path:
        await self._do(
            CopyModel(source, folder), await asyncio.to_thread(_size_of, source.parent, deep=False)
        )
        return folder / MODEL_FILE

    async def read_ports(self, model: Path) -> Ports:
        ports: Ports = await self._do(ReadPorts(model))
        return ports

    async def build(
        self,
        spec: Path,
        folder: Path,
        resolver: Resolver,
        *,
        portable: bool = False,
        checks_sizes: bool = True,
    ) -> Path:
        job = BuildSpec(spec, folder / MODEL_FILE, portable, self._settings.allow_kernels, checks_sizes)
        await self._do(job, listener=partial(_find_model, resolver))
        return job.output

    async def export(self, model: Path, output: Path) -> None:
        await self._do(ExportSpec(model, output))

    async def draw(self, model: Path) -> bytes:
        drawing: bytes = await self._do(DrawModel(model))
        return drawing

    async def catalogue(self, *, with_trees: bool = False) -> bytes:
        return await self._describe(ListOps(with_trees))

    async def spec_schema(self) -> bytes:
        return await self._describe(DescribeSpecs())

    async def _describe(self, job: ListOps | DescribeSpecs) -> bytes:
        if job not in self._descriptions or self._descriptions[job][0] != self.generation:
            self._descriptions[job] = self.generation, await self._do(job)
        return self._descriptions[job][1]

    def load_job(self, path: Path, settings: ModelSettings) -> LoadModel:
        return LoadModel(
            path,
            self._settings.threads,
            self._settings.allow_kernels,
            self._settings.sample_timings,
            settings.batching,
            settings.padding_mask,
            settings.instances,
            settings.threads,
            tuple(settings.providers),
            None if settings.example is None else orjson.dumps(settings.example),
            labels=settings.labels,
            columns=settings.columns,
            fill=settings.fill,
            provider_options=settings.provider_options or {},
        )

    def _memory_for(self, job: LoadModel, settings: ModelSettings, size: int) -> int:
        total = self.ledger.limit + _STACK_BYTES * job.cores
        usual = min(max(self.ledger.limit // 2, 3 * size + (512 << 20)), total)
        return settings.memory_mb << 20 if settings.memory_mb else usual

    async def _load(self, job: LoadModel, settings: ModelSettings) -> Loaded:
        size = await asyncio.to_thread(_size_of, job.path.parent, deep=True)
        memory, generation = self._memory_for(job, settings, size), self.generation
        try:
            worker, report = await self._run_in_room(job, memory, size)
        except InvalidModel as error:
            # A higher memory_mb, which that error asks for, would not help.
            if _is_out_of_memory(error) and memory >= self.ledger.limit - self.ledger.base:
                raise self._refusal(Need(memory, memory, isinstance(error, _TrialEnded))) from None
            raise
        worker.keep_instances(report.plan.instances)
        return Loaded(worker, report, settings, generation)

    async def _do(
        self, job: Job, size: int = 0, listener: Listener | None = None, *, memory: int = 512 << 20
    ) -> Any:
        """Its worker may use `memory`, or half of the server's if that is more."""
        worker, result = await self._run_in_room(job, max(self.ledger.limit // 2, memory), size, listener)
        worker.discard()
        return result

    async def _run_in_room(
        self, job: Job, memory: int, size: int, listener: Listener | None = None
    ) -> tuple[Worker, Any]:
        """A job that outgrows its room starts again with twice as much, until that is more than there is."""
        need, instances = await asyncio.to_thread(self._needs.of, job, size), 0
        if isinstance(job, LoadModel):
            instances = job.most_instances
        while True:
            try:
                async with (
                    self.ledger.room(need, is_load=instances > 0) as claim,
                    self._worker(instances) as worker,
                ):
                    with self.ledger.watching(claim, worker):
                        assignment = Assignment(job, memory, worker.scratch)
                        result = await self._run_job(worker, claim, assignment, size, listener)
                    if instances:
                        await self.ledger.settle(claim, worker)
                        self._needs.note(job, Need(0, max(claim.peak, BARE_WORKER.least)))
                    return worker, result
            except _Outgrown as outgrown:
                self._needs.note(job, need := outgrown.need)
            except NoRoom:
                raise self._refusal(need) from None

    def _refusal(self, need: Need) -> InvalidModel:
        refusal = self.ledger.refusal(need.least)
        return _TrialEnded(refusal.message, problems=refusal.problems) if need.in_trials else refusal

    @contextlib.asynccontextmanager
    async def _worker(self, instances: int) -> AsyncIterator[Worker]:
        instance_bytes = (_GROWTH_WHEN_DECODED * max(self._settings.max_body_mb, 128) + 1) << 20
        try:
            worker = await Worker.start(self.forks.current, self.scratch, instances, instance_bytes)
        except Exception as error:
            self._is_in_doubt = True
            if isinstance(error, OpserveError):
                raise
            cause = error.strerror if isinstance(error, OSError) else repr(error)
            remedy = "check the server's limits on files, processes and memory, or lower --max-loaded"
            raise Unavailable(f"No worker could be started ({cause}); {remedy}.") from None
        try:
            yield worker
        except BaseException:
            worker.discard()
            await asyncio.shield(worker.ended)  # or it could write to a folder that the caller removes
            raise

    async def _run_job(
        self, worker: Worker, claim: Claim, assignment: Assignment, size: int, listener: Listener | None
    ) -> Any:
        seconds, in_trials = self._settings.load_timeout_s + size / _SLOWEST_BYTES_A_SECOND, False
        worker.send(assignment)
        try:
            async with asyncio.timeout(seconds) as limit:
                while not isinstance(message := await worker.receive(), Done | OpserveError):
                    if isinstance(message, Started):
                        worker.pid = message.pid
                    elif isinstance(message, TrialsBegin):
                        seconds, in_trials = seconds * _TRIAL_SHARE, True
                        limit.reschedule(asyncio.get_running_loop().time() + seconds)
                    elif isinstance(message, FindModel | Progress) and listener:
                        if answer := await listener(message):
                            worker.send(answer)
                        else:
                            limit.reschedule(asyncio.get_running_loop().time() + seconds)
        except TimeoutError:
            remedy = "look for an endless Loop, or raise --load-timeout-s"
            raise _ended(in_trials, "timeout", f"did not finish in {seconds:.3g} s; {remedy}") from None
        except EOFError:
            if claim.is_outgrown:
                raise _Outgrown(claim.used, in_trials) from None
            if not worker.pid:
                self._is_in_doubt = True
                raise Unavailable(_NO_WORKER) from None
            how = describe_exit(await asyncio.shield(worker.ended))
            remedy = "check the model for faults such as integer overflow, or raise memory_mb"
            raise _ended(in_trials, "crashed", f"ended its worker with {how}; {remedy}") from None
        if claim.is_outgrown:  # just as it finished
            raise _Outgrown(claim.used, in_trials)
        if isinstance(message, Done):
            return message.result
        if in_trials and _is_out_of_memory(message):
            raise _TrialEnded(message.message, problems=message.problems)
        raise message


def _is_out_of_memory(error: OpserveError) -> bool:
    return bool(error.problems) and error.problems[0].code == "out_of_memory"


def _ended(in_trials: bool, how: str, what: str) -> InvalidModel:
    if not in_trials:
        return invalid_model([Problem("error", f"load_{how}", f"Loading the model {what}.")])
    message = f"A trial run {what}. If made-up input is the cause, give real input in the example setting."
    return _TrialEnded(message, problems=[Problem("error", f"trial_{how}", message)])


async def _find_model(resolver: Resolver, message: FindModel | Progress) -> FoundModel | OpserveError:
    assert isinstance(message, FindModel)
    try:
        return FoundModel(await resolver(message.name, message.version))
    except OpserveError as error:
        return error


def _size_of(folder: Path, *, deep: bool) -> int:
    with contextlib.suppress(OSError):  # a model folder may change at any moment; this only sizes a limit
        return sum(file.stat().st_size for file in folder.glob("**/*" if deep else "*") if file.is_file())
    return 0
