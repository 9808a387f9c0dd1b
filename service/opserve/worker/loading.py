"""The one path from a file to a session, for validation, uploads and restarts alike."""

import ctypes
import time
from dataclasses import dataclass
from pathlib import Path

from opserve.ipc.channel import Channel
from opserve.ipc.messages import LoadModel, Plan, Report, TrialsBegin
from opserve.machine import cpu_allowance
from opserve.signature import Signature
from opserve.worker.examination import Examination, examine, explain_refusal
from opserve.worker.lingering import may_linger
from opserve.worker.ports import complete_signature
from opserve.worker.profiler import Profiler
from opserve.worker.session import Session, check_providers
from opserve.worker.threads import is_elastic, plan_threads
from opserve.worker.trial import Trial, read_graph, try_out

_QUICK_LOAD_SECONDS = 0.5


@dataclass(frozen=True)
class LoadedModel:
    session: Session
    profiler: Profiler
    report: Report
    rechecks: bool
    has_arena: bool
    lingers: bool


def load(job: LoadModel, scratch: Path, channel: Channel) -> LoadedModel:
    check_providers(job.providers)
    examination = examine(job.path, allow_kernels=job.allow_kernels)
    instances, pool_threads = plan_threads(job)
    started = time.process_time()
    session, profiler = _open(job, examination, job.plan.pool_threads if job.plan else pool_threads, scratch)
    quick = time.process_time() - started < _QUICK_LOAD_SECONDS
    signature = complete_signature(examination.signature, session.runtime)
    plan, problems = job.plan, examination.problems
    if plan is None:
        verdict = read_graph(job, examination.model, signature)
        channel.send(TrialsBegin())
        trial = try_out(job, session, signature, verdict)
        if quick and job.threads is None and _is_typical(trial, signature):
            instances, measured_pool = plan_threads(job, trial.run_seconds)
            if measured_pool != pool_threads:
                pool_threads = measured_pool
                del session, profiler
                session, profiler = _open(job, examination, pool_threads, scratch)
        plan = Plan(
            instances, pool_threads, trial.verdict, trial.run_seconds, trial.run_bytes, is_elastic(job)
        )
        problems = problems + trial.warnings
    profiler.session_ready()
    report = Report(
        signature,
        tuple(problems),
        examination.opsets,
        examination.op_counts,
        examination.size_bytes,
        tuple(examination.files),
        plan,
        profiler.unavailable,
    )
    del examination
    _return_freed_memory()
    has_arena = job.session_options.get("memory_arena", True)
    lingers = may_linger(min(job.cores, cpu_allowance()))
    return LoadedModel(session, profiler, report, job.batching == "auto", has_arena, lingers)


def _open(
    job: LoadModel, examination: Examination, pool_threads: int, scratch: Path
) -> tuple[Session, Profiler]:
    profiler = Profiler(
        examination.model, job.path, scratch, renamed=examination.renamed, enabled=job.sample_timings
    )
    try:
        return Session(job, examination.model, pool_threads, profiler.session_source), profiler
    except Exception as error:  # the runtime's errors have no common base
        raise explain_refusal(examination, error) from None


def _is_typical(trial: Trial, signature: Signature) -> bool:
    """A trial says little about a model whose rows may be any size."""
    shapes = [port.shape for port in signature.inputs]
    fixed = all(shape is not None and all(type(size) is int for size in shape[1:]) for shape in shapes)
    return fixed and trial.run_seconds > 0


def _return_freed_memory() -> None:
    """glibc would keep what the parsed copies of the model took."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
