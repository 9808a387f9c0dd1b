"""Stacks requests into a batch and cuts its outputs apart, for the server and for a worker's probes."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve.codecs._compiled import cut_rows, row_key
from opserve.codecs.values import Array, Values
from opserve.errors import BadRequest

DEFAULT_MASK = "attention_mask"

# Where a request lies in a batch: its first row, the row after its last, and its length if padded, else 0.
Place = tuple[int, int, int]
Join = Callable[[list[Array]], Any]


@dataclass(frozen=True)
class Padding:
    """The inputs and outputs whose second axis has the mask's length."""

    mask: str
    inputs: frozenset[str]
    outputs: frozenset[str]


@dataclass(frozen=True)
class Verdict:
    """Whether a model's requests may be merged into batches, and if not, why."""

    enabled: bool
    reason: str
    node: str | None = None
    batched_inputs: frozenset[str] = frozenset()
    shared_outputs: frozenset[str] = frozenset()
    padding: Padding | None = None
    pending: bool = False  # real requests will decide
    is_plain: bool = False  # it has only standard ops, and none that may be run quantised
    tied_inputs: tuple[str, ...] = ()  # a run fails unless they have equally many rows

    def to_json(self) -> dict[str, Any]:
        mask = self.padding and self.padding.mask
        return {"enabled": self.enabled, "reason": self.reason, "node": self.node, "padding_mask": mask}


def merge_key(verdict: Verdict, inputs: Values) -> tuple[Hashable, int, int]:
    """What requests must share to be merged, and this one's rows and paddable length. None: it runs alone."""
    padding = verdict.padding
    if padding and (length := _paddable_length(padding, inputs)):
        key, rows = row_key(inputs, verdict.batched_inputs, padding.inputs, length_class(length))
        return key, rows, length if key else 0
    key, rows = row_key(inputs, verdict.batched_inputs, (), 0)
    return key, rows, 0


def check_tied(verdict: Verdict, inputs: Values) -> None:
    rows = {name: len(inputs[name]) for name in verdict.tied_inputs if np.ndim(inputs.get(name, 0))}
    if len(counts := Counter(rows.values())) > 1:
        [(usual, _)] = counts.most_common(1)
        odd = ", ".join(f"{name!r} has {count}" for name, count in rows.items() if count != usual)
        other = next(name for name, count in rows.items() if count == usual)
        message = f"The inputs differ in their rows: {odd}, but {other!r} has {usual}; send equally many."
        raise BadRequest(message, code="invalid_shape")


def merge(verdict: Verdict, members: Sequence[Values], length: int, join: Join = np.concatenate) -> Values:
    merged = dict(members[0])
    padded = verdict.padding.inputs if length and verdict.padding else ()
    for name in verdict.batched_inputs:
        arrays = [member[name] for member in members]
        merged[name] = _stack_padded(arrays, length) if name in padded else join(arrays)
    return merged


def cut_inputs(verdict: Verdict, inputs: Values, start: int, stop: int, length: int) -> Values:
    own = {name: inputs[name][start:stop] for name in verdict.batched_inputs}
    if length and verdict.padding:
        own |= {name: own[name][:, :length] for name in verdict.padding.inputs}
    return inputs | own


def cut_outputs(verdict: Verdict, outputs: Values, start: int, stop: int, length: int) -> Values:
    own = cut_rows(outputs, verdict.shared_outputs, start, stop)
    if length and verdict.padding:
        own |= {name: own[name][:, :length] for name in verdict.padding.outputs if name in own}
    return own


def misshapen_output(verdict: Verdict, outputs: Values, rows: int, length: int) -> str | None:
    """An output that cannot be cut apart, because it does not have the batch's rows or length."""
    padded = verdict.padding.outputs if length and verdict.padding else ()
    for name, value in outputs.items():
        shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
        expected = (rows, length) if name in padded else (rows,)
        if shape[: len(expected)] != expected and name not in verdict.shared_outputs:
            return name
    return None


def _paddable_length(padding: Padding, inputs: Values) -> int:
    mask = inputs.get(padding.mask)
    if mask is None or mask.ndim != 2 or not mask.size:
        return 0
    if any(name not in inputs or inputs[name].shape[:2] != mask.shape for name in padding.inputs):
        return 0
    # A row with nothing to attend to attends to everything, padding included; and the probes tried
    # only masks of ones followed by zeros.
    if not (mask == 1).all() and not _ones_then_zeros(mask):
        return 0
    return int(mask.shape[1])


def _ones_then_zeros(mask: Array) -> bool:
    counts = (mask == 1).sum(axis=1, keepdims=True)
    return bool(counts.all() and (mask == (np.arange(mask.shape[1]) < counts)).all())


def length_class(length: int) -> int:
    """Rounded up so that padding adds at most an eighth, or 3 positions."""
    step = max(4, 1 << max(0, length.bit_length() - 4))
    return -(-length // step) * step


def _stack_padded(arrays: list[Array], length: int) -> Array:
    stacked = np.zeros((sum(map(len, arrays)), length, *arrays[0].shape[2:]), arrays[0].dtype)
    start = 0
    for array in arrays:
        stacked[start : start + len(array), : array.shape[1]] = array
        start += len(array)
    return stacked
