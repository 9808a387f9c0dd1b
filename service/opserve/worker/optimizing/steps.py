"""Tries one rewrite after another in a worker, and keeps a record of which paid."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from opserve.errors import OpserveError
from opserve.ipc.messages import NOT_FOUND
from opserve.optimize.editor import Editor
from opserve.worker.optimizing.candidates import Candidate
from opserve.worker.optimizing.examples import Examples
from opserve.worker.optimizing.measures import Measures, Speedup
from opserve.worker.runtime_errors import known_cause

Rewrite = Callable[[Editor], bool]

_LEAST_GAIN = 1.03  # below this, a difference is taken for noise
_COMPARED_ROWS = 32  # for each step that should change nothing
_OBSERVED_ROWS = 128

log = logging.getLogger(__name__)


@dataclass
class Step:
    name: str
    kept: bool = False
    speedup: float | None = None
    reason: str | None = None  # why it was dropped

    def to_json(self) -> dict[str, Any]:
        speedup = self.speedup and round(self.speedup, 3)
        return {"name": self.name, "kept": self.kept, "speedup": speedup, "reason": self.reason}


class Steps:
    """`best` is the model with every step that has been kept."""

    def __init__(self, start: Candidate, examples: Examples, measures: Measures) -> None:
        self.best, self.examples, self.measures = start, examples, measures
        self.workspace = start.workspace
        self.record: list[Step] = []

    def editor(self, base: Candidate | None = None) -> Editor:
        return (base or self.best).editor([solo.inputs for solo in self.examples.choosing[:_OBSERVED_ROWS]])

    def rewritten(self, rewrite: Rewrite, base: Candidate | None = None) -> Candidate | None:
        editor = self.editor(base)
        return self.workspace.save(editor.finish()) if rewrite(editor) else None

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[Step]:
        """A rewrite that fails on an odd graph costs only its own gain."""
        self.workspace.begin(f"Trying {name}")
        self.record.append(step := Step(name, reason=NOT_FOUND))
        try:
            yield step
        except (MemoryError, OSError):
            raise
        except Exception as error:  # the runtime and its tools raise errors with no common base
            if (known_cause(error) or ("",))[0] == "out_of_memory":
                raise MemoryError from None
            log.debug("The step %r failed.", name, exc_info=True)
            cause = f": {error.message}" if isinstance(error, OpserveError) else f" ({type(error).__name__})."
            step.kept, step.reason = False, f"It does not work on this graph{cause}"

    def try_rewrite(self, name: str, rewrite: Rewrite, *, is_exact: bool = True) -> bool:
        with self.step(name) as step:
            if candidate := self.rewritten(rewrite):
                self.weigh(step, candidate, is_exact)
        return step.kept

    def weigh(self, step: Step, candidate: Candidate, is_exact: bool) -> None:
        step.reason = (self._change_in(candidate) if is_exact else None) or self.batching_lost(
            self.best, candidate
        )
        if step.reason is None:
            speedup = self.measures.speedup(self.best, candidate)
            step.speedup, step.kept = speedup.mean, self.is_gain(self.best, candidate, speedup)
            step.reason = None if step.kept else "It is no faster."
        if step.kept:
            self.move_to(candidate)
        else:
            candidate.discard()

    def move_to(self, candidate: Candidate) -> None:
        self.best.close()
        self.best = candidate

    def is_gain(self, old: Candidate, new: Candidate, speedup: Speedup) -> bool:
        """A model that batches at last has gained, whatever one run costs."""
        now_batches = self.measures.verdict(new).enabled and not self.measures.verdict(old).enabled
        return now_batches or (speedup.mean >= _LEAST_GAIN and min(speedup) * _LEAST_GAIN >= 1)

    def batching_lost(self, old: Candidate, new: Candidate) -> str | None:
        before, after = self.measures.verdict(old), self.measures.verdict(new)
        if (before.enabled or new.signature.inputs != old.signature.inputs) and not after.enabled:
            return f"It would not batch. {after.reason}"
        return (
            "It would no longer batch inputs of different lengths."
            if before.padding and not after.padding
            else None
        )

    def _change_in(self, candidate: Candidate) -> str | None:
        rows = self.examples.choosing[:_COMPARED_ROWS]
        name = self.measures.changed_output(
            *(self.measures.answers(each, rows) for each in (self.best, candidate))
        )
        return name and f"It changes output {name!r} by more than rounding."
