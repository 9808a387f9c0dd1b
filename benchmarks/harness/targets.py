"""Figures beside their targets, and the command line of a benchmark that has named parts."""

import argparse
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Figure:
    label: str
    value: float | None  # None if it could not be measured, which is not a miss
    bound: Literal["at least", "at most", "under"]
    target: float
    unit: str = "x"
    detail: str = ""

    @property
    def missed(self) -> bool:
        return self.value is not None and not COMPARISONS[self.bound](self.value, self.target)

    def cells(self) -> list[str]:
        target = f"{self.bound} {self.target:g}"
        if self.value is None:
            return [self.label, "", target, "not measured"]
        value = f"{self.value:,}" if isinstance(self.value, int) else f"{self.value:,.2f}"
        return [self.label, f"{value} {self.unit}".strip(), target, "MISSED" if self.missed else "met"]

    def __str__(self) -> str:
        line = "{:<72}{:>11}   {:<15}{:<6}  ".format(*self.cells())
        return (line + self.detail).rstrip()


def ratio(value: float, baseline: float) -> float:
    """Not a number, which meets no target, if the baseline measured nothing."""
    return value / baseline if baseline else float("nan")


def no_errors(label: str, count: int) -> Figure:
    return Figure(f"{label}: failed requests", count, "at most", 0, unit="")


def show(figures: Iterable[Figure]) -> int:
    """Prints each figure as it comes. Returns the exit status: 1 if a target is missed."""
    status = 0
    for figure in figures:
        print(figure, flush=True)
        status |= figure.missed
    return status


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser(
    description: str | None, *, rounds: int | None = None, seconds: int | None = None
) -> argparse.ArgumentParser:
    """It has each option that is given a default."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if rounds:
        parser.add_argument("--rounds", type=positive, default=rounds, help="default: %(default)s")
    if seconds:
        parser.add_argument(
            "--seconds", type=positive, default=seconds, help="a sample (default: %(default)s)"
        )
    return parser


def run_parts(
    parser: argparse.ArgumentParser, parts: Sequence[Callable[[argparse.Namespace], Iterable[Figure]]]
) -> int:
    by_name = {part.__name__: part for part in parts}
    parser.add_argument("--parts", nargs="+", choices=by_name, default=list(by_name), help="default: all")
    options = parser.parse_args()
    return show(figure for name in options.parts for figure in by_name[name](options))
