"""Probes in a worker whether requests of different lengths give their solo answers when padded together."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from opserve.codecs.signature import Signature
from opserve.codecs.values import Values
from opserve.ipc.merging import DEFAULT_MASK, Padding, Verdict
from opserve.ipc.messages import LoadModel
from opserve.worker.probes.solos import fault_when_merged, successes
from opserve.worker.session import Session
from opserve.worker.validation.samples import DEFAULT_LENGTH, Sampler

_LENGTHS = (DEFAULT_LENGTH - 3, DEFAULT_LENGTH + 3, 2 * DEFAULT_LENGTH)
_ROWS = 2


class PaddingProbe:
    def __init__(self, job: LoadModel, session: Session, signature: Signature) -> None:
        self._mask = "" if job.padding_mask is False else job.padding_mask or DEFAULT_MASK
        self._session = session
        shapes = {port.name: port.shape or () for port in signature.inputs}
        self._of_any_length = {n for n, s in shapes.items() if len(s) > 1 and type(s[1]) is not int}

    def run(self, verdict: Verdict, valid: Sequence[Values], sampler: Sampler | None = None) -> Verdict:
        """Adds padding to the verdict if it is harmless. `valid` are requests that the model answers."""
        mask = self._mask
        if not verdict.enabled or mask not in verdict.batched_inputs or np.ndim(valid[0].get(mask, 0)) != 2:
            return verdict
        for requests in self._attempts(verdict, valid, sampler):
            for request, sign in zip(requests, (-1, 1), strict=False):  # the two that are padded
                _give_first_row_one_sign(request, verdict, sign)
            for request in requests:
                request[mask] = np.ones_like(request[mask])
                request[mask][1, -2:] = 0
            if len(solos := list(successes(self._session, requests))) < len(requests):
                continue
            inputs = _following_length(solo.inputs for solo in solos) & verdict.batched_inputs
            outputs = _following_length(solo.outputs for solo in solos)
            padded = replace(verdict, padding=Padding(mask, inputs, outputs))
            harmless = mask in inputs and not fault_when_merged(self._session, padded, solos, max(_LENGTHS))
            return padded if harmless else verdict
        return verdict

    def _attempts(
        self, verdict: Verdict, valid: Sequence[Values], sampler: Sampler | None
    ) -> Iterator[list[Values]]:
        """One request of each length, until the model takes them. The most varied ids come first."""
        if sampler:
            yield [sampler.fresh_rows(valid[0], _ROWS, 100, length) for length in _LENGTHS]
            yield [sampler.fresh_rows(valid[0], _ROWS, 1, length) for length in _LENGTHS]
        if all(request[self._mask].size for request in valid):
            yield [self._resized(verdict, request, length) for request, length in zip(cycle(valid), _LENGTHS)]

    def _resized(self, verdict: Verdict, request: Values, length: int) -> Values:
        """Repeats or drops rows and positions, so that every value is one that the model has taken."""
        resized = {name: request[name].take(range(_ROWS), 0, mode="wrap") for name in verdict.batched_inputs}
        for name in verdict.batched_inputs & self._of_any_length:
            if request[name].shape[:2] == request[self._mask].shape:
                resized[name] = resized[name].take(range(length), 1, mode="wrap")
        return request | resized


def _give_first_row_one_sign(request: Values, verdict: Verdict, sign: int) -> None:
    """Among values of both signs, padded zeros would never be the largest or the smallest."""
    for name in verdict.batched_inputs:
        if (array := request[name]).dtype.kind in "fV":
            array[0] = sign * np.abs(array[0])


def _following_length(samples: Iterable[Values]) -> frozenset[str]:
    followers = (
        frozenset(name for name, value in sample.items() if getattr(value, "shape", ())[1:2] == (length,))
        for sample, length in zip(samples, _LENGTHS, strict=True)
    )
    return frozenset.intersection(*followers)
