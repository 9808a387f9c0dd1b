"""Turns a model file into a session in a worker, for validation, uploads and restarts alike."""

import ctypes
import time
from dataclasses import dataclass, replace
from pathlib import Path

from opserve.codecs.signature import Signature
from opserve.ipc.channel import Channel
from opserve.ipc.messages import LoadModel, Plan, TrialsBegin, ValidationReport
from opserve.system.busy_polling import may_busy_poll
from opserve.system.machine import cpu_allowance
from opserve.worker.mapped_weights import detach_weights
from opserve.worker.probes.first_requests import FirstRequests
from opserve.worker.probes.live_checks import LiveChecks
from opserve.worker.probes.padding import PaddingProbe
from opserve.worker.profiling.profiler import Profiler
from opserve.worker.providers import count_nodes
from opserve.worker.session import Session
from opserve.worker.threads import plan_threads
from opserve.worker.token_counting import TokenCounter, find_counter
from opserve.worker.validation.categories import read_categories
from opserve.worker.validation.checks import CheckedModel, check_model, explain_refusal
from opserve.worker.validation.graph_faults import size_warnings, unused_node_warnings
from opserve.worker.validation.ports import complete_signature
from opserve.worker.validation.provenance import read_labels, read_metadata, read_producer, used_ops
from opserve.worker.validation.samples import Categories
from opserve.worker.validation.trial import Trial, read_graph, try_out

_QUICK_LOAD_SECONDS = 0.5


@dataclass(frozen=True)
class LoadedModel:
    session: Session
    profiler: Profiler
    report: ValidationReport
    first_requests: FirstRequests
    live_checks: LiveChecks
    has_arena: bool
    busy_polls: bool
    token_counter: TokenCounter | None
    required_categories: Categories


def load(job: LoadModel, scratch: Path, channel: Channel) -> LoadedModel:
    checked = check_model(job.path, allow_kernels=job.allow_kernels)
    instances, pool_threads = plan_threads(job)
    started = time.process_time()
    session, profiler = _open(job, checked, job.plan.pool_threads if job.plan else pool_threads, scratch)
    quick = time.process_time() - started < _QUICK_LOAD_SECONDS
    signature = complete_signature(checked.signature, session.runtime)
    plan, problems = job.plan, [*job.warnings, *checked.problems]
    if plan is None:
        verdict = read_graph(job, checked.model, signature)
        channel.send(TrialsBegin())
        trial = try_out(job, session, signature, verdict, read_categories(checked.model.graph, signature))
        if quick and job.threads is None and _is_typical(trial, signature):
            instances, measured_pool = plan_threads(job, trial.run_seconds)
            if measured_pool != pool_threads:
                pool_threads = measured_pool
                del session, profiler
                session, profiler = _open(job, checked, pool_threads, scratch)
        plan = Plan(
            instances, pool_threads, trial.verdict, trial.run_seconds, trial.run_bytes, job.is_elastic
        )
        problems = [
            *problems,
            *size_warnings(checked.model, trial.warnings),
            *unused_node_warnings(checked.model.graph),
            *trial.warnings,
        ]
    profiler.session_ready()
    counter = find_counter(job, checked.model)
    report = ValidationReport(
        signature,
        tuple(problems),
        checked.opsets,
        checked.op_counts,
        checked.size_bytes,
        tuple(checked.files),
        plan,
        profiler.unavailable,
        used_ops(checked.model),
        read_metadata(checked.model),
        read_producer(checked.model),
        counter.inputs if counter else (),
        read_labels(checked.model),
        count_nodes(session.runtime),
    )
    required = read_categories(checked.model.graph, signature, only_required=True)
    del checked
    _return_freed_memory()
    has_arena = job.session_options.get("memory_arena", True)
    busy_polls = may_busy_poll(min(job.cores, cpu_allowance()))
    first_requests = FirstRequests(session, plan.verdict, PaddingProbe(job, session, signature))
    live_checks = LiveChecks(job.batching == "auto")
    return LoadedModel(
        session, profiler, report, first_requests, live_checks, has_arena, busy_polls, counter, required
    )


def open_session(job: LoadModel, scratch: Path) -> tuple[Session, Signature]:
    """For runs that answer no caller."""
    checked = check_model(job.path, allow_kernels=job.allow_kernels)
    session, _ = _open(replace(job, sample_timings=False), checked, job.cores, scratch)
    return session, complete_signature(checked.signature, session.runtime)


def _open(
    job: LoadModel, checked: CheckedModel, pool_threads: int, scratch: Path
) -> tuple[Session, Profiler]:
    profiler = Profiler(checked.model, job.path, scratch, renamed=checked.renamed, enabled=job.sample_timings)
    try:
        session = Session(job, checked.model, pool_threads, profiler.session_source)
    except Exception as error:  # the runtime's errors have no common base
        raise explain_refusal(checked, error) from None
    detach_weights(job.path.parent / file for file in checked.files)
    return session, profiler


def _is_typical(trial: Trial, signature: Signature) -> bool:
    """A trial says little about a model whose rows may be any size."""
    shapes = [port.shape for port in signature.inputs]
    fixed = all(shape is not None and all(type(size) is int for size in shape[1:]) for shape in shapes)
    return fixed and trial.run_seconds > 0


def _return_freed_memory() -> None:
    """glibc would keep what the parsed copies of the model took."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
