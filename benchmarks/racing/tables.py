"""A race's results as Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version

from harness.samples import worst
from harness.targets import ratio
from racing.contestants import NATIVE, TITLES
from racing.heats import Heat
from racing.targets import all_figures
from racing.workloads import CORES

NATIVE_ABSENT = "Triton's native ONNX back end was NOT RACED, so the targets against it are not measured."


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def with_worst(heat: Heat, name: str, figure: str) -> str:
    usual, poorest = (getattr(sample, figure) for sample in (heat.median(name), worst(heat.samples[name])))
    return f"{number(usual)} ({number(poorest)})"


def lead(heat: Heat, name: str) -> str:
    if name == "opserve" or "opserve" not in heat.samples:
        return ""
    return f"{ratio(heat.median('opserve').rate, heat.median(name).rate):.2f} x"


def rows(heat: Heat) -> Iterator[list[str]]:
    for position, name in enumerate(heat.samples):
        yield [
            "" if position else f"{heat}{heat.remark}",
            TITLES[name],
            *([] if heat.arrival_rate else [with_worst(heat, name, "rate"), lead(heat, name)]),
            with_worst(heat, name, "p50_ms"),
            with_worst(heat, name, "p99_ms"),
            number(heat.median(name).errors),
            "defaults" if name == "opserve" else str(heat.configurations[name]),
        ]


def markdown(heats: Sequence[Heat], rounds: int, seconds: int) -> str:
    parts = [
        f"Medians of {rounds} x {seconds} s with the worst sample in brackets, and errors in all, "
        f"on {CORES} cores with ONNX Runtime {version('onnxruntime')}."
    ]
    if not any(NATIVE in heat.samples for heat in heats):
        parts.append(f"**{NATIVE_ABSENT}**")
    if figures := all_figures(heats):
        parts.append(
            table(["opserve", "Figure", "Target", "", ""], ([*f.cells(), f.detail] for f in figures))
        )
    first, last = ["Workload", "Contestant"], ["p50 ms", "p99 ms", "Errors", "Workers x threads"]
    top = (row for heat in heats if not heat.arrival_rate for row in rows(heat))
    parts.append(table([*first, "Requests a second", "opserve against it", *last], top))
    if fixed := [row for heat in heats if heat.arrival_rate for row in rows(heat)]:
        parts += ["At half of the slowest server's top rate:", table([*first, *last], fixed)]
    return "\n\n".join(parts) + "\n"
