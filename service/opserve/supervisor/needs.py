"""Says how much memory a worker's job takes at its peak, so that the server can make room beforehand.

A job is first judged by the size of its files. That can be far too low, as for a model that computes its
weights, so what the job really took is kept for the next time.
"""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from opserve.ipc.messages import (
    BuildSpec,
    CopyModel,
    DrawModel,
    ExportSpec,
    Inspect,
    Job,
    LoadModel,
    Optimize,
    ReadPorts,
    RunChecks,
    SplitExamples,
)

_KEPT = 4096  # of the needs that were measured


@dataclass(frozen=True)
class Need:
    least: int  # it cannot succeed with less
    expected: int
    in_trials: bool = False  # it was the model's first runs that took `least`

    def plus(self, least: int, expected: int) -> "Need":
        return Need(self.least + least, self.expected + expected)


BARE_WORKER = Need(8 << 20, 48 << 20)


class Needs:
    def __init__(self) -> None:
        self._measured: dict[int, Need] = {}

    def of(self, job: Job, size: int) -> Need:
        """`size` is that of a model with its external data. It reads the disk."""
        return self._measured.get(_key(job)) or _estimate(job, size)

    def note(self, job: Job, need: Need) -> None:
        if not (isinstance(job, LoadModel) and job.plan):  # a restart makes no trial runs, and may take less
            self._measured[_key(job)] = need
        if len(self._measured) > _KEPT:
            del self._measured[next(iter(self._measured))]


def _key(job: Job) -> int:
    """A job names its files by their paths, and a version's files never change."""
    return hash(repr(replace(job, plan=None) if isinstance(job, LoadModel) else job))


def _estimate(job: Job, size: int) -> Need:
    """Parsing a file holds it twice. The runtime then parses it too, and repacks the weights."""
    match job:
        case LoadModel(path):
            inside = _size_of(path)
            outside = max(0, size - inside)
            return BARE_WORKER.plus(2 * inside + outside, 3 * inside + 2 * outside)
        case RunChecks(model) | Inspect(model):
            return _estimate(model, size)
        case Optimize(model):  # it holds two sessions, and the weights that it is rewriting
            return _estimate(model, size).plus(size, 3 * size + (128 << 20))
        case CopyModel(path) | DrawModel(path) | ReadPorts(path):
            return BARE_WORKER.plus(2 * _size_of(path), 2 * _size_of(path))
        case BuildSpec(path) | ExportSpec(path) | SplitExamples(path):
            return BARE_WORKER.plus(_size_of(path), 8 * _size_of(path))
    return BARE_WORKER


def _size_of(file: Path) -> int:
    with contextlib.suppress(OSError):  # the worker reports a missing file
        return file.stat().st_size
    return 0
