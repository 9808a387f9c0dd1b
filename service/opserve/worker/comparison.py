"""Checks in a worker that a request's outputs from a merged run match its solo ones, up to rounding."""

from functools import partial
from typing import Any

import numpy as np

from opserve.codecs.values import Array, Values

# Of the row's largest value. In proportion to their precision, the 16-bit types would be allowed to differ
# by nearly all of it, so they are held to a few of their own steps.
_TOLERANCES = {"float64": 2e-13, "float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2}
# A row whose values are all near zero is usually the difference of larger ones, and has their rounding.
_SMALLEST_SCALE = 1e-3
# For a model that magnifies its rounding, as by taking a variance from two sums that nearly cancel.
_MAGNIFIED = _TOLERANCES | {"float32": 5e-2}


def differing_output(solo: Values, merged: Values, *, magnified: bool = False) -> str | None:
    tolerances = _MAGNIFIED if magnified else _TOLERANCES
    return next((name for name, value in solo.items() if not _agree(tolerances, value, merged[name])), None)


def _agree(tolerances: dict[str, float], solo: Any, merged: Any) -> bool:
    if type(solo) is not type(merged):
        return False
    if isinstance(solo, list):
        return len(solo) == len(merged) and all(map(partial(_agree, tolerances), solo, merged))
    if isinstance(solo, dict):
        scores = (np.array([list(row.values())], np.float32) for row in (solo, merged))
        return solo == merged or (list(solo) == list(merged) and _close(tolerances, *scores))
    if solo is None:
        return True
    if solo.shape != merged.shape:
        return False
    return bool(np.array_equal(solo, merged)) or (
        solo.dtype.name in _TOLERANCES and _close(tolerances, solo, merged)
    )


def _close(tolerances: dict[str, float], solo: Array, merged: Array) -> bool:
    tolerance = tolerances[solo.dtype.name]
    rows = len(solo) if solo.ndim else 1
    solo, merged = (array.astype(np.float64).reshape(rows, -1) for array in (solo, merged))
    scales = np.abs(np.where(np.isfinite(solo), solo, 0)).max(axis=1, keepdims=True, initial=_SMALLEST_SCALE)
    with np.errstate(invalid="ignore"):
        near = np.abs(solo - merged) <= tolerance * scales
    return bool((near | (solo == merged) | (np.isnan(solo) & np.isnan(merged))).all())
