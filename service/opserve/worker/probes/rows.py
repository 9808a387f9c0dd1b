"""Probes in a worker whether a request's answer changes with the rows that share its batch."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from opserve.codecs.values import Values
from opserve.ipc.merging import Verdict, cut_inputs, merge, merge_key
from opserve.worker.probes.solos import Solo, fault_in, fault_when_merged, same_rows, successes
from opserve.worker.session import Session
from opserve.worker.validation.samples import Sampler

# Rows and scale of each made-up request. A row merged with its like hides a scale that is shared.
_PROBES = ((1, 1), (2, 0.01), (1, 100), (3, 3), (1, 1))
# The rows before and after a request, as multiples of their type's largest value. A weight of zero hides
# any finite neighbour, and a comparison hides NaN.
_NEIGHBOURS = {"NaN": (math.nan, math.nan), "infinite": (math.inf, -math.inf), "extreme": (-0.25, 1.0)}


def await_requests(verdict: Verdict) -> Verdict:
    reason = "The graph keeps rows apart, but made-up input could not confirm it; the first requests will."
    return replace(verdict, enabled=False, pending=True, reason=reason)


def probe(session: Session, candidate: Verdict, sampler: Sampler, first: Solo, is_example: bool) -> Verdict:
    """`candidate` is what the graph says, and `first` the trial run."""
    requests: Iterable[Values]
    if not merge_key(candidate, first.inputs)[1]:
        return await_requests(candidate)
    if is_example:
        requests = (sampler.vary(first.inputs, scale) for scale in (1, 0.01, 100))
    else:
        requests = (sampler.fresh_rows(first.inputs, rows, scale) for rows, scale in _PROBES)
    solos = [first, *successes(session, requests)]
    if is_example and not _differ(candidate, solos):
        made_up = successes(session, (sampler.fresh_rows(first.inputs, *probe) for probe in _PROBES))
        key = merge_key(candidate, first.inputs)[0]
        solos += [solo for solo in made_up if merge_key(candidate, solo.inputs)[0] == key]
    return decide(session, candidate, solos) if _differ(candidate, solos) else await_requests(candidate)


def decide(session: Session, candidate: Verdict, solos: Sequence[Solo]) -> Verdict:
    fault = "the requests to compare failed" if not solos else fault_when_merged(session, candidate, solos)
    if fault := fault or _fault_among_neighbours(session, candidate, solos[0]):
        return replace(candidate, enabled=False, pending=False, reason=f"In a probe, {fault}.")
    reason = "The graph keeps rows apart, and a probe gave the same answers alone and merged."
    return replace(candidate, enabled=True, pending=False, reason=reason)


def _fault_among_neighbours(session: Session, verdict: Verdict, solo: Solo) -> str | None:
    """Integers are left alone, because they may be ids that a custom op uses as they come."""
    floats = [name for name in verdict.batched_inputs if solo.inputs[name].dtype.kind in "fV"]
    row = cut_inputs(verdict, solo.inputs, 0, 1, 0)
    for kind, multiples in _NEIGHBOURS.items() if floats else ():
        before, after = (Solo(_filled(row, floats, multiple), {}) for multiple in multiples)
        inputs = merge(verdict, [before.inputs, solo.inputs, after.inputs], 0)
        try:
            batch = Solo(inputs, session.run(inputs))
        except Exception:  # a live batch that fails is halved until such a row is alone
            continue
        if fault := fault_in(session.run, batch, verdict, [before, solo, after]):
            return f"{fault}, beside rows of {kind} values"
    return None


def _filled(row: Values, names: list[str], multiple: float) -> Values:
    filled = dict(row)
    for name in names:
        largest = float(ml_dtypes.finfo(row[name].dtype).max)  # type: ignore[no-untyped-call]
        filled[name] = np.full_like(row[name], multiple * largest)
    return filled


def _differ(verdict: Verdict, solos: Sequence[Solo]) -> bool:
    return any(not same_rows(verdict, solos[0].inputs, solo.inputs) for solo in solos[1:])
