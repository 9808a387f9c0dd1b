"""Measures a candidate in a worker: its speed against another, its answers, and whether it batches."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from time import process_time
from typing import Any, NamedTuple

from opserve.agreement import Agreement
from opserve.codecs._compiled import size_in_bytes
from opserve.codecs.values import Values
from opserve.ipc.merging import Verdict, merge, merge_key
from opserve.worker.comparison import differing_output
from opserve.worker.optimizing.candidates import Candidate
from opserve.worker.optimizing.examples import Examples
from opserve.worker.probes.padding import PaddingProbe
from opserve.worker.probes.rows import decide
from opserve.worker.probes.solos import Solo, fault_when_merged

_SMALL_BATCH, _LARGE_BATCH = 8, 32  # rows: the second for a model whose row takes under a millisecond
_PROBED_ROWS = 4
_LEAST_ROUNDS, _MOST_ROUNDS, _TIMING_SECONDS = 5, 101, 0.25
_SHORTEST_SAMPLE_SECONDS = 1e-3
_CACHED_RUN_SECONDS = 0.03  # a longer run gains nothing from what the last one left in the caches


class Speedup(NamedTuple):
    one_row: float
    batch: float

    @property
    def mean(self) -> float:
        return math.sqrt(self.one_row * self.batch)


class Measures:
    def __init__(self, original: Candidate, examples: Examples, labelled: Sequence[str], mask: str) -> None:
        self._workspace, self._signature = original.workspace, original.signature
        self._labelled, self._mask = labelled, mask
        self._rows = [solo.inputs for solo in examples.choosing]
        self._typical = sorted(self._rows, key=size_in_bytes)[len(self._rows) // 2]
        is_quick = _seconds(original, [self._typical], 1) < _SHORTEST_SAMPLE_SECONDS
        alike = [row for row in self._rows if _shapes(row) == _shapes(self._typical)]
        self._batch = list(
            itertools.islice(itertools.cycle(alike), _LARGE_BATCH if is_quick else _SMALL_BATCH)
        )
        self._verdicts: dict[Hashable, Verdict] = {}

    def answers(self, candidate: Candidate, solos: Sequence[Solo]) -> list[Solo]:
        session = candidate.session
        return self._workspace.map(lambda solo: Solo(solo.inputs, session.run(solo.inputs)), solos)

    def agreement(self, old: Sequence[Solo], new: Sequence[Solo]) -> list[dict[str, Any]]:
        tally = self._tally()
        for before, after in zip(old, new, strict=True):
            tally.add(before.inputs, before.outputs, after.outputs)
        return tally.to_json()

    def changed_output(self, old: Sequence[Solo], new: Sequence[Solo]) -> str | None:
        """One that differs by more than the rounding that batching allows."""
        unmasked = self._tally().unmasked
        names = (
            differing_output(unmasked(*before), unmasked(*after))
            for before, after in zip(old, new, strict=True)
        )
        return next(filter(None, names), None)

    def verdict(self, candidate: Candidate) -> Verdict:
        """As the server would reach it, had the examples been the first requests."""
        if candidate.path not in self._verdicts:
            verdict = candidate.graph_verdict
            if not self._workspace.may_batch:
                verdict = Verdict(False, "Batching is turned off in the model's settings.")
            if verdict.enabled and merge_key(verdict, self._typical)[0] is None:
                verdict = replace(verdict, enabled=False, reason="The examples cannot be merged.")
            if verdict.enabled:
                solos = self.answers(candidate, [Solo(row, {}) for row in self._probed(verdict)])
                probe = PaddingProbe(self._workspace.job, candidate.session, candidate.signature)
                verdict = probe.run(decide(candidate.session, verdict, solos), [self._typical])
            self._verdicts[candidate.path] = verdict
        return self._verdicts[candidate.path]

    def fault_in_batches(self, candidate: Candidate, solos: Sequence[Solo]) -> str | None:
        """Rounding that a probe would miss can tip a quantised value over, so many real rows are tried."""
        verdict, session = self.verdict(candidate), candidate.session

        def fault_in(members: Sequence[Solo]) -> str | None:
            length = max(merge_key(verdict, solo.inputs)[2] for solo in members)
            return fault_when_merged(session, verdict, members, length)

        faults = self._workspace.map(fault_in, _batches(verdict, solos)) if verdict.enabled else []
        return next(filter(None, faults), None)

    def speedup(self, old: Candidate, new: Candidate) -> Speedup:
        """A model that cannot batch runs the batch's rows one by one, as the server would."""
        runs = [
            [merge(verdict, self._batch, 0)] if (verdict := self.verdict(each)).enabled else self._batch
            for each in (old, new)
        ]
        return Speedup(
            self._ratio(old, [self._typical], new, [self._typical]), self._ratio(old, runs[0], new, runs[1])
        )

    def _tally(self) -> Agreement:
        return Agreement(self._signature, self._labelled, self._mask)

    def _probed(self, verdict: Verdict) -> list[Values]:
        key = merge_key(verdict, self._typical)[0]
        others = (row for row in self._rows if row is not self._typical and merge_key(verdict, row)[0] == key)
        return [self._typical, *itertools.islice(others, _PROBED_ROWS - 1), self._typical]

    def _ratio(self, old: Candidate, old_runs: list[Values], new: Candidate, new_runs: list[Values]) -> float:
        """They take turns, so that whatever else the machine does weighs on both alike."""
        once = min(_seconds(old, old_runs, 1), _seconds(new, new_runs, 1))
        repeats = math.ceil(_SHORTEST_SAMPLE_SECONDS / once)
        samples = 2 if once < _CACHED_RUN_SECONDS else 1
        ratios: list[float] = []
        end = process_time() + _TIMING_SECONDS
        while len(ratios) < _LEAST_ROUNDS or (process_time() < end and len(ratios) < _MOST_ROUNDS):
            before, after = (
                min(_seconds(candidate, runs, repeats) for _ in range(samples))
                for candidate, runs in ((old, old_runs), (new, new_runs))
            )
            ratios.append(before / after)
            self._workspace.keep_alive()
        return statistics.median(ratios)


def _seconds(candidate: Candidate, runs: list[Values], repeats: int) -> float:
    """Of the processor's time, which leaves out the waits that live traffic causes."""
    session, started = candidate.session, process_time()
    for inputs in runs * repeats:
        session.run(inputs)
    return max(process_time() - started, 1e-6)


def _shapes(inputs: Values) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in inputs.items()}


def _batches(verdict: Verdict, solos: Sequence[Solo]) -> Iterator[Sequence[Solo]]:
    groups = defaultdict(list)
    for solo in solos:
        groups[merge_key(verdict, solo.inputs)[0]].append(solo)
    groups.pop(None, None)
    for group in groups.values():
        yield from (group[first : first + _SMALL_BATCH] for first in range(0, len(group), _SMALL_BATCH))
