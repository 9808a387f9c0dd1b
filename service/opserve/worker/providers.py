"""Starts the execution providers that a model asks for, in its worker, and says why one does not start.

The runtime goes on with the CPU when a provider fails, and gives the cause only in its log.
"""

import contextlib
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib import metadata
from typing import IO

import onnx
import onnxruntime

from opserve.errors import Problem, invalid_model
from opserve.ipc.messages import CPU, LoadModel

CUDA = "CUDAExecutionProvider"
_NEED_CUDA = (CUDA, "TensorrtExecutionProvider")
_WARNINGS = 2  # the runtime's log level
_TRIAL_MODEL = '<ir_version: 8, opset_import: ["": 13]> trial (float[1] x) => (float[1] y) { y = Neg(x) }'
# Colours, the start of a log line, and the place in the runtime's source with its function.
_NOISE = re.compile(
    r"\x1b\[[\d;]*m|[\d-]+ [\d:.]+ \[\w:onnxruntime.*?\]|/\S+\.(?:cc|h):\d+ .*?\)(?: const)? "
)


def start_providers(job: LoadModel) -> LoadModel:
    """The job with only the providers that start, and with warnings about the others."""
    for name in job.provider_options.keys() - onnxruntime.get_all_providers():
        message = f"provider_options names {name[:80]!r}, which no build of the runtime has; correct it."
        raise invalid_model([Problem("error", "unknown_provider", message)])
    job = _on_configured_gpu(job)
    started, warnings = [], list(job.warnings)
    for at, name in enumerate(job.providers):
        if name == CPU or not (fault := _fault_of(name, job.provider_options.get(name, {}))):
            started.append(name)
            continue
        code, message = fault
        if CPU not in job.providers[at:] or name not in onnxruntime.get_all_providers():
            raise invalid_model([Problem("error", code, message)])
        warnings.append(Problem("warning", "provider_fell_back", f"{message} The model serves without it."))
    return replace(job, providers=tuple(dict.fromkeys(started)), warnings=tuple(warnings))


def count_nodes(session: onnxruntime.InferenceSession) -> dict[str, int]:
    """By provider, in the order of preference."""
    counts = Counter(dict.fromkeys(session.get_providers(), 0))
    for part in session.get_provider_graph_assignment_info():
        counts[part.ep_name] += len(part.get_nodes())
    return dict(counts)


def _on_configured_gpu(job: LoadModel) -> LoadModel:
    """For a Triton configuration that asks for GPUs."""
    if not job.gpus:
        return job
    if CUDA not in onnxruntime.get_available_providers():
        message = (
            "config.pbtxt asks for a GPU, but this build of ONNX Runtime has no CUDA, so the model serves "
            f"on the CPU; {_remedy_for_the_build()}."
        )
        return replace(job, warnings=(Problem("warning", "gpu_ignored", message),))
    message = (
        f"config.pbtxt asks for several GPUs, and the model uses only GPU {job.gpus[0]}; run "
        f"a server for each."
    )
    warnings = (Problem("warning", "gpu_ignored", message),) if len(job.gpus) > 1 else ()
    options = {CUDA: {"device_id": str(job.gpus[0]), **job.provider_options.get(CUDA, {})}}
    return replace(job, providers=(CUDA,), provider_options=options, warnings=warnings)


def _fault_of(name: str, options: Mapping[str, str]) -> tuple[str, str] | None:
    if name not in (available := onnxruntime.get_available_providers()):
        remedy = f"set providers from {available}, or {_remedy_for_the_build()}"
        return "unknown_provider", f"This runtime has no provider {name[:80]!r}; {remedy}."
    if (cause := _try(name, options)) is None:
        return None
    remedy = "check its libraries, its device and the provider_options setting"
    return "provider_failed", f"{name} did not start ({cause}); {remedy}."


def _remedy_for_the_build() -> str:
    """All builds put their files in the same folder."""
    builds = sorted(set(metadata.packages_distributions().get("onnxruntime", ())))
    if len(builds) > 1:
        return f"uninstall {' and '.join(builds)}, which overwrite each other, and install only one"
    return "install another build, as docs/accelerators.md shows"


def _try(name: str, options: Mapping[str, str]) -> str | None:
    """Why it cannot run a model of one node."""
    model = onnx.parser.parse_model(_TRIAL_MODEL).SerializeToString()
    with tempfile.TemporaryFile() as log:
        try:
            with _errors_to(log):
                onnxruntime.set_default_logger_severity(_WARNINGS)
                if name in _NEED_CUDA:
                    onnxruntime.preload_dlls()  # finds the libraries that pip installed
                session = onnxruntime.InferenceSession(
                    model, providers=[(name, dict(options))], enable_fallback=0
                )
            if name in session.get_providers():
                return None
            log.seek(0)
            said = log.read().decode(errors="replace")
        except Exception as error:  # the runtime's errors have no common base
            said = str(error)
    return " ".join(_NOISE.sub(" ", said).split())[:600] or "the runtime gave no reason"


@contextlib.contextmanager
def _errors_to(file: IO[bytes]) -> Iterator[None]:
    """The runtime's C++ writes to the descriptor itself."""
    usual = os.dup(sys.stderr.fileno())
    os.dup2(file.fileno(), sys.stderr.fileno())
    try:
        with contextlib.redirect_stdout(None):
            yield
    finally:
        os.dup2(usual, sys.stderr.fileno())
        os.close(usual)
