"""Tests in a worker whether batching changes answers, by running requests both alone and merged."""

import contextlib
import itertools
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opserve.codecs._compiled import size_in_bytes
from opserve.codecs.values import Values
from opserve.ipc.merging import Padding, Verdict, cut_outputs, merge, merge_key, misshapen_output
from opserve.worker.comparison import differing_output
from opserve.worker.session import Session
from opserve.worker.validation.samples import DEFAULT_LENGTH, Sampler

# Rows and scale of each made-up request. A row merged with its like hides a scale that is shared.
_PROBES = ((1, 1), (2, 0.01), (1, 100), (3, 3), (1, 1))
_LENGTHS = (DEFAULT_LENGTH - 3, DEFAULT_LENGTH + 3, 2 * DEFAULT_LENGTH)
_REQUESTS_TO_DECIDE = 3
_KEPT_GROUPS = 16
_KEPT_REQUEST_BYTES = 8 << 20


class Solo(NamedTuple):
    inputs: Values
    outputs: Values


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
    solos = [first, *_successes(session, requests)]
    if is_example and len(_distinct(candidate, solos)) < 2:
        made_up = _successes(session, (sampler.fresh_rows(first.inputs, *probe) for probe in _PROBES))
        key = merge_key(candidate, first.inputs)[0]
        solos += [solo for solo in made_up if merge_key(candidate, solo.inputs)[0] == key]
    return (
        _decide(session, candidate, solos)
        if len(_distinct(candidate, solos)) > 1
        else await_requests(candidate)
    )


def probe_padding(session: Session, verdict: Verdict, sampler: Sampler, base: Values, mask: str) -> Verdict:
    """Allows padding if requests of different lengths give their solo answers when padded together."""
    if mask not in verdict.batched_inputs or np.ndim(base.get(mask, 0)) != 2:
        return verdict
    for scale in (100, 1):  # varied ids if the model takes them
        requests = [sampler.fresh_rows(base, 2, scale, length) for length in _LENGTHS]
        for request, sign in zip(requests, (-1, 1), strict=False):  # the two that are padded
            _give_first_row_one_sign(request, verdict, sign)
        for request in requests:
            request[mask] = np.ones_like(request[mask])
            request[mask][1, -2:] = 0
        if len(solos := list(_successes(session, requests))) == len(requests):
            inputs = _following_length([solo.inputs for solo in solos]) & verdict.batched_inputs
            padding = Padding(mask, inputs, _following_length([solo.outputs for solo in solos]))
            padded = replace(verdict, padding=padding)
            return padded if mask in inputs and not _fault(session, padded, solos, max(_LENGTHS)) else verdict
    return verdict


class FirstRequests:
    """Decides a pending verdict from real requests, which were served singly. Instances share one."""

    def __init__(self, session: Session, verdict: Verdict) -> None:
        self._session = session
        self._verdict = verdict
        self._groups: dict[Hashable, list[Values]] = {}
        self._lock = threading.Lock()

    def keep(self, inputs: Values) -> list[Values] | None:
        """Gives the requests to decide from, once there are enough that could be merged."""
        key, rows, _ = merge_key(self._verdict, inputs)
        with self._lock:
            if not rows or not self._verdict.pending or size_in_bytes(inputs) > _KEPT_REQUEST_BYTES:
                return None
            group = self._groups[key] = self._groups.pop(key, [])
            if not any(_same_rows(self._verdict, inputs, kept) for kept in group):
                group.append({name: array.copy() for name, array in inputs.items()})
            if len(self._groups) > _KEPT_GROUPS:
                del self._groups[next(iter(self._groups))]
            if len(group) < _REQUESTS_TO_DECIDE:
                return None
            self._verdict = replace(self._verdict, pending=False)
            self._groups.clear()
            return group

    def decide(self, requests: list[Values]) -> Verdict:
        return _decide(self._session, self._verdict, list(_successes(self._session, requests)))


def _decide(session: Session, candidate: Verdict, solos: Sequence[Solo]) -> Verdict:
    if fault := _fault(session, candidate, solos) if solos else "the requests to compare failed":
        return replace(candidate, enabled=False, pending=False, reason=f"In a probe, {fault}.")
    reason = "The graph keeps rows apart, and a probe gave the same answers alone and merged."
    return replace(candidate, enabled=True, pending=False, reason=reason)


def _fault(session: Session, verdict: Verdict, solos: Sequence[Solo], length: int = 0) -> str | None:
    row_input = next(iter(verdict.batched_inputs))
    stops = list(itertools.accumulate(len(solo.inputs[row_input]) for solo in solos))
    try:
        merged = session.run(merge(verdict, [solo.inputs for solo in solos], length))
    except Exception:
        return "requests that succeed alone failed when merged"
    if name := misshapen_output(verdict, merged, stops[-1], length):
        return f"output {name!r} did not have one row for each input row"
    for solo, start, stop in zip(solos, [0, *stops], stops, strict=False):
        own_length = solo.inputs[verdict.padding.mask].shape[1] if verdict.padding and length else 0
        if name := differing_output(solo.outputs, cut_outputs(verdict, merged, start, stop, own_length)):
            return f"output {name!r} of a request changed when it was merged with others"
    return None


def _give_first_row_one_sign(request: Values, verdict: Verdict, sign: int) -> None:
    """Among values of both signs, padded zeros would never be the largest or the smallest."""
    for name in verdict.batched_inputs:
        if (array := request[name]).dtype.kind in "fV":
            array[0] = sign * np.abs(array[0])


def _successes(session: Session, requests: Iterable[Values]) -> Iterator[Solo]:
    for request in requests:
        with contextlib.suppress(Exception):
            yield Solo(request, session.run(request))


def _same_rows(verdict: Verdict, first: Values, second: Values) -> bool:
    return all(np.array_equal(first[name], second[name]) for name in verdict.batched_inputs)


def _distinct(verdict: Verdict, solos: Sequence[Solo]) -> list[Solo]:
    first, *others = solos
    return [first, *(solo for solo in others if not _same_rows(verdict, first.inputs, solo.inputs))]


def _following_length(samples: list[Values]) -> frozenset[str]:
    def follows(name: str) -> bool:
        return [getattr(sample[name], "shape", ())[1:2] for sample in samples] == [(n,) for n in _LENGTHS]

    return frozenset(filter(follows, samples[0]))
