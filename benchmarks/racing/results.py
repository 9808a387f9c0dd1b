"""A race's results, held against the targets and written as Markdown."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version

from harness.load import Sample
from harness.targets import Figure, no_errors, ratio
from racing.contestants import CONTESTANTS, PEERS
from racing.workloads import CORES, Configuration

# opserve's rate must be this many times that of the fastest of these rivals.
TARGETS = {
    ("mlp", 1): (1.1, PEERS),
    ("mlp", 64): (1.3, PEERS),
    ("minilm", 1): (0.85, ["bare"]),
    ("minilm", 64): (0.85, ["bare"]),
    ("image", 1): (1.3, PEERS),
    ("image", 64): (1.5, PEERS),
    ("image-binary", 1): (1.1, ["triton"]),
    ("image-binary", 64): (1.25, ["triton"]),
}
MLSERVER_TARGETS = {("mlp", 64): 3, ("minilm", 64): 0.9}
LOWER_P99 = {("mlp", 64)}


@dataclass(frozen=True)
class Heat:
    """One workload at one number of connections."""

    workload: str
    connections: int
    samples: Mapping[str, Sample]
    configurations: Mapping[str, Configuration]

    @property
    def key(self) -> tuple[str, int]:
        return self.workload, self.connections

    def __str__(self) -> str:
        return f"{self.workload}, {self.connections} connection{'s' * (self.connections > 1)}"


def figures(heat: Heat) -> Iterator[Figure]:
    """Those for which both sides ran."""
    if not (ours := heat.samples.get("opserve")):
        return

    def rate_against(name: str, target: float) -> Figure:
        label = f"{heat}: rate against {CONTESTANTS[name].title}"
        return Figure(label, ratio(ours.rate, heat.samples[name].rate), "at least", target)

    target, rivals = TARGETS[heat.key]
    if present := [name for name in rivals if name in heat.samples]:
        fastest = max(present, key=lambda name: heat.samples[name].rate)
        yield rate_against(fastest, target)
        if heat.key in LOWER_P99:
            label = f"{heat}: p99 against {CONTESTANTS[fastest].title}"
            yield Figure(label, ratio(ours.p99_ms, heat.samples[fastest].p99_ms), "under", 1)
    if heat.key in MLSERVER_TARGETS and "mlserver" in heat.samples:
        yield rate_against("mlserver", MLSERVER_TARGETS[heat.key])


def all_figures(heats: Sequence[Heat]) -> list[Figure]:
    found = [figure for heat in heats for figure in figures(heat)]
    if ours := [heat.samples["opserve"] for heat in heats if "opserve" in heat.samples]:
        found.append(no_errors("opserve", sum(sample.errors for sample in ours)))
    return found


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def sample_rows(heat: Heat) -> Iterator[list[str]]:
    for position, (name, sample) in enumerate(heat.samples.items()):
        yield [
            "" if position else str(heat),
            CONTESTANTS[name].title,
            *map(number, (sample.rate, sample.p50_ms, sample.p99_ms, sample.errors)),
            "defaults" if name == "opserve" else str(heat.configurations[name]),
        ]


def markdown(heats: Sequence[Heat], rounds: int, seconds: int) -> str:
    method = (
        f"Medians of {rounds} x {seconds} s, and errors in all, on {CORES} cores "
        f"with ONNX Runtime {version('onnxruntime')}."
    )
    targets = table(["opserve", "Figure", "Target", ""], (figure.cells() for figure in all_figures(heats)))
    head = ["Workload", "Contestant", "Requests a second", "p50 ms", "p99 ms", "Errors", "Workers x threads"]
    samples = table(head, (row for heat in heats for row in sample_rows(heat)))
    return f"{method}\n\n{targets}\n\n{samples}\n"
