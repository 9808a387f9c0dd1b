"""What the server and a worker say to each other. A worker does one job; after LoadModel it serves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from opserve.errors import Problem
from opserve.ipc.merging import Verdict
from opserve.signature import Signature


@dataclass(frozen=True)
class Plan:
    """How a model runs. `run_seconds` is what `run_bytes` of input took.

    In an elastic plan, `instances` and `pool_threads` are the most that it uses, and the load decides.
    """

    instances: int
    pool_threads: int
    verdict: Verdict
    run_seconds: float = 0
    run_bytes: int = 0
    elastic: bool = False

    @property
    def threads_each(self) -> int:
        """The threads of a run; in an elastic plan, of one that is alone."""
        return self.pool_threads if self.elastic else 1 + (self.pool_threads - 1) // self.instances


@dataclass(frozen=True)
class Report:
    """What validation found."""

    signature: Signature
    problems: tuple[Problem, ...]
    opsets: Mapping[str, int]
    op_counts: Mapping[str, int]
    size_bytes: int
    files: tuple[str, ...]
    plan: Plan
    timings_unavailable: str | None

    def to_json(self) -> dict[str, Any]:
        return {
            "problems": [problem.to_json() for problem in self.problems],
            **self.signature.to_json(),
            "opsets": dict(self.opsets),
            "op_counts": dict(self.op_counts),
            "size_bytes": self.size_bytes,
            "files": list(self.files),
            "batching": self.plan.verdict.to_json(),
        }


@dataclass(frozen=True)
class LoadModel:
    """Gives a Report."""

    path: Path
    cores: int
    allow_kernels: bool
    sample_timings: bool
    batching: str
    padding_mask: str | Literal[False] | None
    instances: int | None
    threads: int | None
    providers: tuple[str, ...]
    example: bytes | None
    session_options: Mapping[str, Any] = field(default_factory=dict)  # from a Triton configuration
    gentle: bool = False  # made-up input has ended a worker: try plain ones, and no probes
    plan: Plan | None = None  # from an earlier worker, which makes trials needless


@dataclass(frozen=True)
class CopyModel:
    """Copies a model and its external data into a folder."""

    source: Path
    folder: Path


@dataclass(frozen=True)
class BuildSpec:
    spec: Path
    output: Path
    portable: bool
    allow_kernels: bool


@dataclass(frozen=True)
class ExportSpec:
    model: Path
    output: Path


@dataclass(frozen=True)
class DrawModel:
    """Gives its nodes and edges, laid out, as JSON."""

    model: Path


@dataclass(frozen=True)
class ListOps:
    """Gives the catalogue, as JSON."""


Job = LoadModel | CopyModel | BuildSpec | ExportSpec | DrawModel | ListOps


@dataclass(frozen=True)
class Assignment:
    job: Job
    memory_bytes: int
    scratch: Path


@dataclass(frozen=True)
class Done:
    result: Any


@dataclass(frozen=True)
class FindModel:
    """A spec inlines a model. The server answers with its path, or an error."""

    name: str
    version: int | None


@dataclass(frozen=True)
class TrialsBegin:
    """The model has loaded; what ends the worker from now on may be made-up input."""


@dataclass(frozen=True)
class StopRun:
    lane: int
    number: int


@dataclass(frozen=True)
class AllowHelpers:
    """Another model needs some of the cores that this one was lent."""

    count: int


@dataclass(frozen=True)
class ShareSampling:
    models: int  # that are in use, and so divide the time that profiling may take


@dataclass(frozen=True)
class RestartSampling:
    """The timings were reset."""
