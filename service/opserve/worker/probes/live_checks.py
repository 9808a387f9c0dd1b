"""Checks a sample of a worker's live runs against other runs of the same rows, before anybody is answered."""

import copy
import time
from collections.abc import Sequence
from dataclasses import replace

from opserve.codecs._compiled import size_in_bytes
from opserve.ipc.merging import Place, Verdict, cut_inputs, merge, merge_key, misshapen_output
from opserve.worker.probes.solos import KEPT_REQUEST_BYTES, Run, Solo, changed_output, fault_in

_SHARE = 0.005  # of the worker's time
# Unused time is saved up for this long, so that a small model has every part of a split request checked.
_SAVED_SECONDS = 2


class LiveChecks:
    """Instances share one."""

    def __init__(self, enabled: bool) -> None:
        self.due_at = 0.0 if enabled else float("inf")
        self._last_row: Solo | None = None

    def check(self, run: Run, verdict: Verdict, live: Solo, places: Sequence[Place]) -> Verdict | None:
        """Gives the verdict that must replace this one, if any. `places` are the rows to run alone."""
        is_padded = places[0][2] > 0
        if not verdict.enabled or (is_padded and not verdict.padding):
            return None
        rows = len(live.inputs[next(iter(verdict.batched_inputs))])
        length = live.inputs[verdict.padding.mask].shape[1] if is_padded and verdict.padding else 0
        if misshapen_output(verdict, live.outputs, rows, length):
            return None  # the server finds that in every batch
        started = time.monotonic()
        if rows == 1:
            changed = self._check_with_last_row(run, verdict, live)
        else:
            changed = _check_alone(run, verdict, live, places, length)
        self.due_at = max(self.due_at, started - _SAVED_SECONDS) + (time.monotonic() - started) / _SHARE
        return changed

    def _check_with_last_row(self, run: Run, verdict: Verdict, live: Solo) -> Verdict | None:
        """A part of one row cannot be cut further, so it is merged with an earlier one."""
        is_small = size_in_bytes(live.inputs) + size_in_bytes(live.outputs) <= KEPT_REQUEST_BYTES
        last, self._last_row = self._last_row, copy.deepcopy(live) if is_small else None
        if not last or last.outputs.keys() != live.outputs.keys():
            return None
        if merge_key(verdict, last.inputs) != merge_key(verdict, live.inputs):
            return None
        inputs = merge(verdict, [last.inputs, live.inputs], 0)
        try:
            batch = Solo(inputs, run(inputs, tuple(live.outputs)))
        except Exception:  # two rows may be more than the model can hold, which is no fault of this part
            return None
        fault = fault_in(run, batch, verdict, [last, live])
        return replace(verdict, enabled=False, reason=f"In a live request, {fault}.") if fault else None


def _check_alone(
    run: Run, verdict: Verdict, live: Solo, places: Sequence[Place], length: int
) -> Verdict | None:
    for place in places:
        solo = run(cut_inputs(verdict, live.inputs, *place), tuple(live.outputs))
        if (name := changed_output(run, live, verdict, place, solo)) is None:
            continue
        if place[2] < length:
            return replace(verdict, padding=None)
        reason = f"Output {name!r} of a live request differed between a merged run and a solo one."
        return replace(verdict, enabled=False, reason=reason)
    return None
