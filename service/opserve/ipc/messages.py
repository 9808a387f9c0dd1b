"""Defines every message between the server, the fork server and a worker.

The server greets the fork server with a `Setup`. A new worker gets one `Assignment`, and answers it with
`Done` or an error. After a `LoadModel` it stays, and each of its instances answers a `RunBatch` with a
`RunResult`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from opserve.codecs.interface import Interface
from opserve.codecs.signature import Signature
from opserve.errors import OpserveError, Problem
from opserve.ipc.merging import Place, Verdict
from opserve.ipc.run_profile import RunProfile
from opserve.ipc.user_ops import UserOp

NOT_FOUND = "The graph has nothing for it."  # the reason of an optimisation's step that did not apply
CPU = "CPUExecutionProvider"
MOST_FIXED_INSTANCES = 8
_MOST_ELASTIC_INSTANCES = 32


@dataclass(frozen=True)
class Setup:
    """The fork server answers with an error, or with the user's ops that it has loaded."""

    ops: tuple[str, ...]
    log_format: str
    log_level: str
    scratch: Path  # which it removes when the server ends, however that happens


@dataclass(frozen=True)
class Plan:
    """How a worker runs a model. `run_seconds` is what `run_bytes` of input took.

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
class ValidationReport:
    """What validation found."""

    signature: Signature
    problems: tuple[Problem, ...]
    opsets: Mapping[str, int]
    op_counts: Mapping[str, int]
    size_bytes: int
    files: tuple[str, ...]
    plan: Plan
    timings_unavailable: str | None
    custom_ops: tuple[UserOp, ...]
    metadata: Mapping[str, str]
    producer: str
    text_inputs: tuple[str, ...] = ()  # what the worker needs to count a request's tokens, if it can
    labels: Mapping[str, list[str]] = field(default_factory=dict)  # from its metadata
    providers: Mapping[str, int] = field(default_factory=dict)  # with the nodes that each took

    def to_json(self) -> dict[str, Any]:
        return {
            "problems": [problem.to_json() for problem in self.problems],
            **self.signature.to_json(),
            "opsets": dict(self.opsets),
            "op_counts": dict(self.op_counts),
            "size_bytes": self.size_bytes,
            "files": list(self.files),
            "batching": self.plan.verdict.to_json(),
            "custom_ops": [op.to_json() for op in self.custom_ops],
            "metadata": dict(self.metadata),
            "producer": self.producer,
            "providers": [{"name": name, "nodes": nodes} for name, nodes in self.providers.items()],
            **({"labels": dict(self.labels)} if self.labels else {}),
        }


@dataclass(frozen=True)
class LoadModel:
    """Gives a ValidationReport."""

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
    labels: Mapping[str, list[str]] | None = None
    columns: Mapping[str, list[str]] | None = None
    fill: Mapping[str, Any] | None = None
    provider_options: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    gpus: tuple[int, ...] = ()  # that a Triton configuration asks for, in place of `providers`
    warnings: tuple[Problem, ...] = ()  # about the providers, once the worker has started them

    def interface(self, signature: Signature) -> Interface:
        """For the bodies that a worker reads, such as the example."""
        return Interface("", 0, signature, self.labels or {}, columns=self.columns, fill=self.fill)

    @property
    def is_elastic(self) -> bool:
        """Runs at once on an accelerator would multiply its memory, whatever the cores are doing."""
        return self.instances is None and self.threads is None and self.providers == (CPU,)

    @property
    def most_instances(self) -> int:
        chosen = _MOST_ELASTIC_INSTANCES if self.is_elastic else MOST_FIXED_INSTANCES
        return self.instances or min(self.cores, chosen)


@dataclass(frozen=True)
class Checks:
    """Files of inputs with their expected outputs, and how closely a model must match them."""

    folder: Path
    rtol: float
    atol: float
    min_agreement: float


@dataclass(frozen=True)
class RunChecks:
    """Gives a report, in JSON's types."""

    model: LoadModel
    checks: Checks


@dataclass(frozen=True)
class SplitExamples:
    """Writes the `examples` of a JSON body to a file, one a line, if it has any. Gives the other fields."""

    body: Path
    examples: Path


@dataclass(frozen=True)
class Optimize:
    """Writes a faster model into `folder` if it finds one, and gives a report in JSON's types."""

    model: LoadModel
    folder: Path
    examples: Path | None
    precision: Literal["exact", "int8"]
    max_error: float
    min_agreement: float
    labelled: tuple[str, ...]  # the outputs that have labels


@dataclass(frozen=True)
class Inspect:
    """Writes the JSON of the `reply` to a request's `body`."""

    model: LoadModel
    name: str
    version: int
    body: Path
    reply: Path
    seconds: float  # the deadline of a run


@dataclass(frozen=True)
class CopyModel:
    """Copies a model and its external data into a folder."""

    source: Path
    folder: Path


@dataclass(frozen=True)
class ReadPorts:
    """Gives Ports."""

    model: Path


@dataclass(frozen=True)
class Ports:
    """What an ensemble has to know of a member's file."""

    signature: Signature
    opset: int
    labels: Mapping[str, list[str]]
    defaults: Mapping[str, Any]  # of its small optional inputs, as a spec writes them


@dataclass(frozen=True)
class BuildSpec:
    spec: Path
    output: Path
    portable: bool
    allow_kernels: bool
    checks_sizes: bool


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

    with_trees: bool = False  # of its docs


@dataclass(frozen=True)
class DescribeSpecs:
    """Gives the JSON Schema of a spec."""


Job = (
    LoadModel
    | RunChecks
    | SplitExamples
    | Optimize
    | Inspect
    | CopyModel
    | ReadPorts
    | BuildSpec
    | ExportSpec
    | DrawModel
    | ListOps
    | DescribeSpecs
)


@dataclass(frozen=True)
class Assignment:
    job: Job
    memory_bytes: int
    scratch: Path


@dataclass(frozen=True)
class Started:
    pid: int


@dataclass(frozen=True)
class Done:
    result: Any


@dataclass(frozen=True)
class FindModel:
    """A spec inlines a model. The server answers with `FoundModel`, or an error."""

    name: str
    version: int | None


@dataclass(frozen=True)
class FoundModel:
    path: Path


@dataclass(frozen=True)
class TrialsBegin:
    """The model has loaded; what ends the worker from now on may be made-up input."""


@dataclass(frozen=True)
class Progress:
    """A long job says what it is doing, and gets its time anew."""

    doing: str


class Tokens(NamedTuple):
    counts: list[int]  # that reach the model, for each text
    cut: list[int]  # the positions of the texts that have more than `limit`
    limit: int


class CountTokens(NamedTuple):
    number: int
    inputs: dict[str, Any]


class TokenCounts(NamedTuple):
    number: int
    tokens: Tokens | None


@dataclass(frozen=True)
class StopRun:
    instance: int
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


# On a worker's control socket. A Verdict goes both ways, when real requests change it.
ToWorker = (
    Assignment
    | FoundModel
    | OpserveError
    | CountTokens
    | StopRun
    | AllowHelpers
    | ShareSampling
    | RestartSampling
    | Verdict
)
ToServer = (
    Started | FindModel | TrialsBegin | Progress | TokenCounts | Done | OpserveError | RunProfile | Verdict
)


class RunBatch(NamedTuple):
    """Goes through an instance's mailbox, with the inputs."""

    number: int
    outputs: tuple[str, ...]
    wants_profile: bool
    rechecked: list[Place]  # the requests to run alone as well, if a check is due
    helpers: int | None  # the threads of the pool that the worker may use from now on; None for no change
    rows: int
    size: int  # of the inputs, in bytes
    profiling_seconds: float  # the most that profiling may add to this run


class RunResult(NamedTuple):
    """Comes back through the mailbox, with the outputs."""

    seconds: float
    failure: OpserveError | Verdict | Literal["stopped"] | None = None  # a Verdict withdraws merging
    profile: RunProfile | None = None  # if it was asked for
    is_sampled: bool = False  # it was profiled, so it counts in the timings when its profile arrives
