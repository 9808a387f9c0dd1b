"""Compares, in a worker, the answers that requests got alone with those that they get merged."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opserve.codecs.values import Values
from opserve.ipc.merging import Verdict, cut_outputs, merge, misshapen_output
from opserve.worker.comparison import differing_output
from opserve.worker.session import Session

KEPT_REQUEST_BYTES = 8 << 20  # the largest real request that is kept for a later comparison


class Solo(NamedTuple):
    inputs: Values
    outputs: Values  # those that are to be compared


def successes(session: Session, requests: Iterable[Values]) -> Iterator[Solo]:
    for request in requests:
        with contextlib.suppress(Exception):
            yield Solo(request, session.run(request))


def fault_when_merged(
    session: Session, verdict: Verdict, solos: Sequence[Solo], length: int = 0
) -> str | None:
    try:
        merged = session.run(merge(verdict, [solo.inputs for solo in solos], length))
    except Exception:
        return "requests that succeed alone failed when merged"
    return fault_in(merged, verdict, solos, length)


def fault_in(merged: Values, verdict: Verdict, solos: Sequence[Solo], length: int = 0) -> str | None:
    row_input = next(iter(verdict.batched_inputs))
    stops = list(itertools.accumulate(len(solo.inputs[row_input]) for solo in solos))
    if name := misshapen_output(verdict, merged, stops[-1], length):
        return f"output {name!r} did not have one row for each input row"
    for solo, start, stop in zip(solos, [0, *stops], stops, strict=False):
        own_length = solo.inputs[verdict.padding.mask].shape[1] if verdict.padding and length else 0
        if name := differing_output(solo.outputs, cut_outputs(verdict, merged, start, stop, own_length)):
            return f"output {name!r} of a request changed when it was merged with others"
    return None


def same_rows(verdict: Verdict, first: Values, second: Values) -> bool:
    return all(np.array_equal(first[name], second[name]) for name in verdict.batched_inputs)
