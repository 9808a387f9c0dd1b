"""Samples of a load, and rounds in which the sides of a comparison take turns."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Sample:
    rate: float  # successful requests a second
    errors: int
    p50_ms: float
    p99_ms: float

    def __str__(self) -> str:
        return f"{self.rate:,.0f}/s, p50 {self.p50_ms:.2f} ms, p99 {self.p99_ms:.2f} ms, {self.errors} errors"


def median(samples: Sequence[Sample]) -> Sample:
    """Each figure's median, and the errors in all."""
    return Sample(
        rate=statistics.median(sample.rate for sample in samples),
        errors=sum(sample.errors for sample in samples),
        p50_ms=statistics.median(sample.p50_ms for sample in samples),
        p99_ms=statistics.median(sample.p99_ms for sample in samples),
    )


def worst(samples: Sequence[Sample]) -> Sample:
    """Each figure at its worst, which need not be in the same sample."""
    return Sample(
        rate=min(sample.rate for sample in samples),
        errors=max(sample.errors for sample in samples),
        p50_ms=max(sample.p50_ms for sample in samples),
        p99_ms=max(sample.p99_ms for sample in samples),
    )


def take_turns(sides: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Samples every side once a round. Each round starts with the next side, so that drift favours none."""
    names = list(sides)
    samples: dict[str, list[T]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(sides[name]())
    return samples


def medians(sides: Mapping[str, Callable[[], Sample]], rounds: int) -> dict[str, Sample]:
    return {name: median(samples) for name, samples in take_turns(sides, rounds).items()}
