"""Measures how far one version's answers are from another's. Workers and the server use it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve.codecs.signature import Signature
from opserve.codecs.values import Array, Values

_ALL_WRONG = 1.0  # the error of a row that has changed its shape, or that was all zeros and is no longer
_NOT_FINITE = 1e6  # of a row that has gained or lost a NaN or an infinity: enough to spoil any mean


@dataclass
class _Tally:
    rows: int = 0
    errors: float | None = None  # their sum
    worst: float | None = None
    agreeing: int | None = None


class Agreement:
    """`labelled` are the outputs that have labels, and `mask` is the input that marks padding."""

    def __init__(self, signature: Signature, labelled: Collection[str], mask: str) -> None:
        self._labelled, self._mask = labelled, mask
        self._tallies = {port.name: _Tally() for port in signature.outputs}
        # A vector of a fixed width may be as long as the mask by chance.
        self._of_fixed_width = {
            p.name for p in signature.outputs if p.shape and len(p.shape) == 2 and isinstance(p.shape[1], int)
        }

    def add(self, inputs: Values, old: Values, new: Values) -> None:
        """One request, and both answers to it."""
        old, new = self.unmasked(inputs, old), self.unmasked(inputs, new)
        rows = next((len(value) for value in inputs.values() if getattr(value, "ndim", 0)), 1)
        for name in old.keys() & self._tallies.keys():
            is_labelled = name in self._labelled or _is_scores(old[name])
            other = new.get(name) if _keys(old[name]) == _keys(new.get(name)) else None
            _count(self._tallies[name], *_in_rows(old[name], other, rows), is_labelled)

    def unmasked(self, inputs: Values, outputs: Values) -> Values:
        """With zeros at the positions that the mask leaves out."""
        mask = inputs.get(self._mask)
        if not isinstance(mask, np.ndarray) or mask.ndim != 2 or mask.all():
            return outputs
        cleared = dict(outputs)
        for name, value in outputs.items():
            if getattr(value, "shape", ())[:2] == mask.shape and name not in self._of_fixed_width:
                cleared[name] = value.copy()
                cleared[name][mask == 0] = 0
        return cleared

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "mean_error": None if tally.errors is None else tally.errors / tally.rows,
                "max_error": tally.worst,
                "agreement": None if tally.agreeing is None else tally.agreeing / tally.rows,
            }
            for name, tally in self._tallies.items()
        ]


def _is_scores(value: Any) -> bool:
    """A ZipMap's, whose keys are its labels."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _keys(value: Any) -> set[Any]:
    """Scores for other classes cannot be compared."""
    return set(value[0]) if _is_scores(value) else set(value) if isinstance(value, dict) else set()


def _as_array(value: Any) -> Array:
    if _is_scores(value):
        return np.array([[row[key] for key in sorted(row)] for row in value])
    if isinstance(value, dict):
        return _as_array([value])
    if isinstance(value, list) and value:
        return np.concatenate([np.ravel(member) for member in value])[None]
    return np.asarray([] if value is None else value)


def _in_rows(old: Any, new: Any, rows: int) -> tuple[Array, Array]:
    """An output that does not have the request's rows is one row."""
    old, new = _as_array(old), _as_array(new)
    return (old, new) if old.shape[:1] == (rows,) == new.shape[:1] and rows else (old[None], new[None])


def _count(tally: _Tally, old: Array, new: Array, is_labelled: bool) -> None:
    rows, is_float = len(old), old.dtype.kind in "fV"
    is_comparable = old.shape == new.shape and is_float == (new.dtype.kind in "fV")
    tally.rows += rows
    if is_float:
        errors = _errors(old, new) if is_comparable else np.full(rows, _ALL_WRONG)
        tally.errors = (tally.errors or 0) + float(errors.sum())
        tally.worst = max(tally.worst or 0.0, float(errors.max()))
    if is_float and (not is_labelled or old.ndim < 2 or old.shape[-1] < 2 or not old.size):
        return
    if is_float and is_comparable:
        old, new = old.argmax(axis=-1), new.argmax(axis=-1)
    same = (old == new).reshape(rows, -1).all(axis=1).sum() if is_comparable else 0
    tally.agreeing = (tally.agreeing or 0) + int(same)


def _errors(old: Array, new: Array) -> Array:
    """|new - old| / |old| for each row, in the L2 norm."""
    old, new = (array.astype(np.float64).reshape(len(array), -1) for array in (old, new))
    with np.errstate(all="ignore"):
        same = (old == new) | (np.isnan(old) & np.isnan(new))
        distances = np.linalg.norm(np.where(same, 0, new - old), axis=1)
        sizes = np.linalg.norm(np.where(np.isfinite(old), old, 0), axis=1)
        errors = np.where(sizes > 0, distances / sizes, (distances > 0) * _ALL_WRONG)
    return np.where(
        np.isfinite(distances) & np.isfinite(errors), np.minimum(errors, _NOT_FINITE), _NOT_FINITE
    )
