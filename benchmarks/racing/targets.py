"""The race's targets, and its results held against them."""

from collections.abc import Iterator, Mapping, Sequence

from harness.samples import worst
from harness.targets import Figure, no_errors, ratio
from racing.contestants import NATIVE, PEERS, TITLES
from racing.heats import Heat

FASTEST = "the fastest peer"

# opserve's rate must be at least this many times each rival's.
TARGETS: dict[tuple[str, int], dict[str, float]] = {
    ("mlp", 1): {FASTEST: 1},
    ("mlp", 64): {NATIVE: 1.5, "mosec": 1.25},
    ("minilm", 1): {FASTEST: 1},
    ("minilm", 64): {FASTEST: 1, "bare": 0.85},
    ("minilm-mixed", 1): {FASTEST: 1},
    ("minilm-mixed", 64): {FASTEST: 1.25},
    ("image", 1): {FASTEST: 2},
    ("image", 64): {FASTEST: 2},
    ("image-binary", 1): {NATIVE: 1},
    ("image-binary", 64): {NATIVE: 1.25},
}
LOWER_P99 = {("mlp", 64)}


def rivals(heat: Heat) -> Mapping[str, float]:
    """Native Triton might be the fastest peer, so where it did not run, that target stays open against it."""
    targets = {} if heat.arrival_rate else dict(TARGETS.get((heat.workload, heat.connections), {}))
    if (target := targets.pop(FASTEST, None)) is None:
        return targets
    present = [name for name in PEERS if name in heat.samples]
    fastest = max(present, key=lambda name: heat.median(name).rate, default=NATIVE)
    return dict.fromkeys([fastest] if NATIVE in present else [NATIVE, fastest], target) | targets


def figures(heat: Heat) -> Iterator[Figure]:
    ours = heat.median("opserve")
    for name, target in rivals(heat).items():
        rate, p99, detail = None, None, ""
        if name in heat.samples:
            theirs = heat.median(name)
            rate, p99 = ratio(ours.rate, theirs.rate), ratio(ours.p99_ms, theirs.p99_ms)
            detail = f"{ratio(worst(heat.samples['opserve']).rate, theirs.rate):.2f} in the worst sample"
        yield Figure(f"{heat}: rate against {TITLES[name]}", rate, "at least", target, detail=detail)
        if (heat.workload, heat.connections) in LOWER_P99:
            yield Figure(f"{heat}: p99 against {TITLES[name]}", p99, "under", 1)


def all_figures(heats: Sequence[Heat]) -> list[Figure]:
    if not (ours := [heat for heat in heats if "opserve" in heat.samples]):
        return []
    errors = no_errors("opserve", sum(heat.median("opserve").errors for heat in ours))
    return [*(figure for heat in ours for figure in figures(heat)), errors]
