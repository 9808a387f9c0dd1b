"""Works out in the server how many runs each of a window's samples stands for.

Samples are no fair draw: they are a model's first runs, runs after a pause, runs of a new size, and runs
whose callers asked. But every run is timed as a whole. So each one that was not profiled is given to the
samples that are most like it, which say only how its time divides among the nodes.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from opserve.inference.timings import Window
from opserve.ipc.run_profile import SizeClass, size_class

_ALIKE = np.log(1.5)  # a sample whose time is this much further off than the nearest one's still shares a run

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Weights:
    """An entry for each sample."""

    runs: Floats  # that it stands for
    scales: Floats  # what its times are multiplied by, to give those of all these runs together


def runs_by_size(window: Window) -> dict[SizeClass, Floats]:
    """The runs that were not profiled, as rows of: how many, and their seconds, rows and bytes in all."""
    sums: defaultdict[SizeClass, dict[int, Floats]] = defaultdict(dict)
    for tally in (*(sample.earlier for sample in window.samples), window.later):
        for (size, time), row in tally.items():
            sums[size][time] = sums[size].get(time, np.zeros(4)) + row
    return {size: np.array(list(rows.values())) for size, rows in sums.items()}


def weigh(window: Window, unprofiled: dict[SizeClass, Floats], only: set[SizeClass]) -> Weights:
    """For the runs of `only` these sizes. The window has at least one sample."""
    sampled = [sample.run for sample in window.samples]
    sizes = [size_class(run.rows, run.size) for run in sampled]
    in_nodes = np.array([max(sample.totals[:, 2].sum(), 1) / 1e6 for sample in window.samples])
    outside = np.maximum([run.seconds for run in sampled] - in_nodes, 0)
    runs = np.array(
        [size in only and not run.is_repeat for run, size in zip(sampled, sizes, strict=True)], float
    )
    seconds = runs * in_nodes
    for size in only & unprofiled.keys():
        distances = np.abs(np.array(sizes) - size).sum(axis=1)
        near = np.flatnonzero(distances == distances.min())
        counts, totals = unprofiled[size].T[:2, :, np.newaxis]
        means = np.maximum(totals / counts, 1e-6)
        off = np.abs(np.log(means / in_nodes[near]))
        alike = off <= off.min(axis=1, keepdims=True) + _ALIKE
        shares = counts * alike / alike.sum(axis=1, keepdims=True)
        # A run's nodes take no longer than the run, and it spends no more outside them than the sample did.
        estimates = np.minimum(means, np.maximum(in_nodes[near], means - outside[near]))
        runs[near] += shares.sum(axis=0)
        seconds[near] += (shares * estimates).sum(axis=0)
    return Weights(runs, seconds / in_nodes)
