"""Runs a worker: takes one job, does it within a memory limit, and reports the result."""

import contextlib
import logging
import mmap
import os
import re
import resource
import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import orjson

from opserve.errors import InvalidModel, OpserveError, Problem, file_fault, invalid_model
from opserve.graph.catalogue import describe_ops
from opserve.graph.constants import write_constant
from opserve.graph.model_files import load_whole, read_model, snapshot
from opserve.graph.names import name_nodes
from opserve.graph.spec.convert import build_spec, export_spec
from opserve.graph.spec.schema import spec_schema
from opserve.ipc.channel import Channel
from opserve.ipc.mailbox import Mailbox
from opserve.ipc.messages import (
    CPU,
    Assignment,
    BuildSpec,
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
    Ports,
    Progress,
    ReadPorts,
    RunChecks,
    SplitExamples,
    Started,
)
from opserve.system.limits import MAX_SPEC_BYTES
from opserve.worker.instances import serve
from opserve.worker.loading import load
from opserve.worker.providers import start_providers
from opserve.worker.token_counting import COUNTING_THREADS
from opserve.worker.validation.checks import check_kernels, check_model
from opserve.worker.validation.kernel_support import with_runnable_types
from opserve.worker.validation.provenance import read_labels

MAX_INLINED_BYTES = 1 << 30
_MOST_DEFAULT_BYTES = 64 << 10  # some exporters list every weight as an input
_UNLIMITED_BYTES = 1 << 60

log = logging.getLogger(__name__)


def warm_up() -> None:
    """Done once before forking, so that no worker pays for it in time or private memory."""
    onnx.defs.has("Add")


def work(descriptors: list[int]) -> None:
    control, *shared = descriptors
    channel = Channel(socket.socket(fileno=control))
    assignment = channel.receive()
    assert isinstance(assignment, Assignment)
    channel.send(Started(os.getpid()))
    try:
        job, limit = _prepare(assignment)
        _limit_memory(limit)
        assignment.scratch.mkdir()
        if not isinstance(job, LoadModel):
            channel.send(Done(_do(job, assignment.scratch, channel)))
            return
        model = load(job, assignment.scratch, channel)
    except Exception as error:
        channel.send(_explain(error, assignment))
        return
    arena = mmap.mmap(shared[0], 0)
    mailboxes = [
        Mailbox(socket.socket(fileno=connection), memory, arena)
        for connection, memory in zip(shared[1::2], shared[2::2], strict=True)
    ]
    others = 1 + (COUNTING_THREADS if model.token_counter else 0)  # one reads the profiles
    _limit_memory(limit + _stack_bytes(model.report.plan.instances + others))
    channel.send(Done(model.report))
    serve(model, mailboxes[: model.report.plan.instances], channel)


def _prepare(assignment: Assignment) -> tuple[Job, int]:
    """The job with its providers started, and its limit on memory.

    An accelerator has none: its driver maps far more than it uses. The server's total still holds.
    """
    job = assignment.job
    providers: tuple[str, ...] = (CPU,)
    if isinstance(job, LoadModel):
        job = start_providers(job)
        providers = job.providers
    elif isinstance(job, RunChecks):
        job = replace(job, model=start_providers(job.model))
        providers = job.model.providers
    return job, _data_bytes() + assignment.memory_bytes if providers == (CPU,) else _UNLIMITED_BYTES


def _do(job: Job, scratch: Path, channel: Channel) -> Any:
    match job:
        case RunChecks():
            from opserve.worker.answers.report import run_checks  # few workers need it

            return run_checks(job, scratch)
        case SplitExamples():
            from opserve.worker.optimizing.request import split_examples

            return split_examples(job)
        case Optimize():
            from opserve.worker.optimizing.search import optimize  # it brings the runtime's tools

            return optimize(job, scratch, lambda doing: channel.send(Progress(doing)))
        case Inspect():
            from opserve.worker.inspection.report import inspect

            inspect(job)
        case CopyModel(source, folder):
            snapshot(source, folder)
        case ReadPorts(model):
            return _read_ports(model)
        case BuildSpec():
            _build(job, channel)
        case ExportSpec(model, output):
            output.write_bytes(export_spec(load_whole(model, MAX_SPEC_BYTES)))
        case DrawModel(model):
            from opserve.graph.drawing import draw  # few workers draw, so the fork server omits it

            return orjson.dumps(draw(read_model(model)))
        case ListOps(with_trees=True):
            from opserve.graph.doc_trees import with_trees

            return orjson.dumps([with_trees(with_runnable_types(op)) for op in describe_ops()])
        case ListOps():
            return orjson.dumps(list(map(with_runnable_types, describe_ops())))
        case DescribeSpecs():
            return orjson.dumps(spec_schema())
    return None


def _read_ports(path: Path) -> Ports:
    checked = check_model(path, allow_kernels=True)  # nothing runs
    optional = {port.name for port in checked.signature.inputs if port.optional}
    defaults = {
        tensor.name: write_constant(tensor)
        for tensor in checked.model.graph.initializer
        if tensor.name in optional and not tensor.external_data and tensor.ByteSize() <= _MOST_DEFAULT_BYTES
    }
    return Ports(checked.signature, checked.opsets.get("ai.onnx", 0), read_labels(checked.model), defaults)


def _build(job: BuildSpec, channel: Channel) -> None:
    def resolve(name: str, version: int | None) -> onnx.ModelProto:
        channel.send(FindModel(name, version))
        if isinstance(found := channel.receive(), OpserveError):
            raise found
        assert isinstance(found, FoundModel)
        inlined = load_whole(found.path, MAX_INLINED_BYTES)
        name_nodes(inlined)  # or timings could not say which model a node came from
        return inlined

    model = build_spec(job.spec.read_bytes(), resolve, portable=job.portable, checks_sizes=job.checks_sizes)
    check_kernels(model, job.allow_kernels)
    job.output.write_bytes(model.SerializeToString())


def _stack_bytes(threads: int) -> int:
    """A thread's whole stack counts against the limit, though little of it is ever used."""
    size = resource.getrlimit(resource.RLIMIT_STACK)[0]
    return threads * (8 << 20 if size == resource.RLIM_INFINITY else size)


def _data_bytes() -> int:
    found = re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def _limit_memory(limit: int) -> None:
    """The runtime's own limit misses weights, constant folding and strings."""
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(
        resource.RLIMIT_DATA, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard)
    )
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(
        OSError
    ):  # if the machine runs out all the same, a worker goes and not the server
        Path("/proc/self/oom_score_adj").write_text("1000")


def _explain(error: Exception, assignment: Assignment) -> OpserveError:
    if isinstance(error, OpserveError):
        return error
    if isinstance(error, MemoryError):
        message = (
            f"The model needs more than the {assignment.memory_bytes >> 20} MiB that its worker may use; "
            "raise the memory_mb setting."
        )
        return invalid_model([Problem("error", "out_of_memory", message)])
    if isinstance(error, OSError) and error.strerror:
        return file_fault(error)
    log.error("A worker could not do its job.", exc_info=error)
    message = (
        f"The model could not be read ({type(error).__name__}); export it again, or see the server's log."
    )
    return InvalidModel(message, problems=[Problem("error", "unreadable_model", message)])
