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
    value: float
    bound: Literal["at least", "at most", "under"]
    target: float
    unit: str = "x"
    detail: str = ""

    @property
    def met(self) -> bool:
        return bool(COMPARISONS[self.bound](self.value, self.target))

    def cells(self) -> list[str]:
        value = f"{self.value:,}" if isinstance(self.value, int) else f"{self.value:,.2f}"
        target = f"{self.bound} {self.target:g}"
        return [self.label, f"{value} {self.unit}".strip(), target, "met" if self.met else "MISSED"]

    def __str__(self) -> str:
        line = "{:<64}{:>13}   {:<15}{:<8}".format(*self.cells())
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
        status |= not figure.met
    return status


def make_parser(description: str | None, *, rounds: int, seconds: int) -> argparse.ArgumentParser:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise ValueError(text)
        return int(text)

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=positive, default=rounds, help="default: %(default)s")
    parser.add_argument("--seconds", type=positive, default=seconds, help="a sample (default: %(default)s)")
    return parser


def run_parts(
    parser: argparse.ArgumentParser, parts: Sequence[Callable[[argparse.Namespace], Iterable[Figure]]]
) -> int:
    by_name = {part.__name__: part for part in parts}
    parser.add_argument("--parts", nargs="+", choices=by_name, default=list(by_name), help="default: all")
    options = parser.parse_args()
    return show(figure for name in options.parts for figure in by_name[name](options))
