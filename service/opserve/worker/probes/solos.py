"""Compares, in a worker, the answers that requests got alone with those that they get merged."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opserve.codecs.values import Values
from opserve.ipc.merging import Place, Verdict, cut_outputs, merge, misshapen_output
from opserve.worker.comparison import differing_output
from opserve.worker.session import Session

KEPT_REQUEST_BYTES = 8 << 20  # the largest real request that is kept for a later comparison

Run = Callable[[Values, tuple[str, ...]], Values]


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
    inputs = merge(verdict, [solo.inputs for solo in solos], length)
    try:
        batch = Solo(inputs, session.run(inputs))
    except Exception:
        return "requests that succeed alone failed when merged"
    return fault_in(session.run, batch, verdict, solos, length)


def fault_in(run: Run, batch: Solo, verdict: Verdict, solos: Sequence[Solo], length: int = 0) -> str | None:
    row_input = next(iter(verdict.batched_inputs))
    stops = list(itertools.accumulate(len(solo.inputs[row_input]) for solo in solos))
    if name := misshapen_output(verdict, batch.outputs, stops[-1], length):
        return f"output {name!r} did not have one row for each input row"
    for solo, start, stop in zip(solos, [0, *stops], stops, strict=False):
        own_length = solo.inputs[verdict.padding.mask].shape[1] if verdict.padding and length else 0
        if name := changed_output(run, batch, verdict, (start, stop, own_length), solo.outputs):
            return f"output {name!r} of a request changed when it was merged with others"
    return None


def changed_output(run: Run, batch: Solo, verdict: Verdict, place: Place, alone: Values) -> str | None:
    """An output of the request at `place` that the batch has changed by more than rounding.

    The runtime adds in another order for one row than for several. If a request gets the same answer among
    copies of itself as among others, no other caller's data is the cause. The graph check has ruled out any
    use of the number of rows, which leaves that order.
    """
    merged = cut_outputs(verdict, batch.outputs, *place)
    name = differing_output(alone, merged)
    start, stop, length = place
    if name is None or length or not verdict.is_plain or differing_output(alone, merged, magnified=True):
        return name
    rows = len(batch.inputs[next(iter(verdict.batched_inputs))])
    own_rows = start + (np.arange(rows) - start) % (stop - start)
    copies = batch.inputs | {key: batch.inputs[key][own_rows] for key in verdict.batched_inputs}
    return differing_output(cut_outputs(verdict, run(copies, tuple(alone)), *place), merged)


def same_rows(verdict: Verdict, first: Values, second: Values) -> bool:
    return all(np.array_equal(first[name], second[name]) for name in verdict.batched_inputs)
