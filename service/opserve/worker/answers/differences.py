"""Compares one output with its expected value in a worker, row by row."""

from typing import Any, NamedTuple

import numpy as np

from opserve.codecs.values import Array
from opserve.ipc.messages import Checks


class Incomparable(Exception):
    """Its argument says how the value differs as a whole."""


class Compared(NamedTuple):
    """Each has one line for each row."""

    expected: Array
    actual: Array
    differs: Array
    errors: Array | None  # absolute; None for labels, which are either equal or not


def compare(expected: Any, actual: Any, rows: int, checks: Checks) -> Compared:
    expected, actual = _as_arrays(expected, actual)
    # scikit-learn gives [N] where its export gives [N, 1].
    if expected.squeeze().shape != actual.squeeze().shape or actual.size % rows:
        raise Incomparable(f"has the shape {list(actual.shape)}, and {list(expected.shape)} was expected")
    expected, actual = (array.reshape(rows, array.size // rows) for array in (expected, actual))
    if actual.dtype.kind not in "fV":
        return Compared(expected, actual, expected != actual, None)
    try:
        expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        raise Incomparable("holds floats, and something else was expected") from None
    with np.errstate(invalid="ignore", over="ignore"):
        same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        errors = np.where(same, 0, np.abs(expected - actual))
        errors[np.isnan(errors)] = np.inf
        return Compared(
            expected,
            actual,
            np.isinf(errors) | (errors > checks.atol + checks.rtol * np.abs(expected)),
            errors,
        )


def _as_arrays(expected: Any, actual: Any) -> tuple[Array, Array]:
    if isinstance(actual, dict):
        expected, actual = [expected], [actual]
    if isinstance(actual, list) and actual and isinstance(actual[0], dict):
        return _by_keys(expected, actual)
    if isinstance(actual, list):  # a sequence, whose members may differ in size
        if not isinstance(expected, list) or len(expected) != len(actual):
            raise Incomparable(f"is a sequence of length {len(actual)}, and something else was expected")
        if len({member.shape for member in actual}) > 1:
            expected, actual = (
                np.concatenate([_array(m).ravel() for m in side]) for side in (expected, actual)
            )
    return _array(expected), np.asarray(actual)


def _by_keys(expected: Any, actual: list[dict[Any, Any]]) -> tuple[Array, Array]:
    """Scores by class. They may be expected as a matrix too, which is what `predict_proba` gives."""
    keys = [str(key) for key in actual[0]]
    if isinstance(expected, list) and all(isinstance(row, dict) for row in expected):
        rows = [{str(key): value for key, value in row.items()} for row in expected]
        if any(row.keys() != set(keys) for row in rows):
            raise Incomparable(f"has the keys {keys[:20]}, and others were expected")
        expected = [[row[key] for key in keys] for row in rows]
    return _array(expected), np.array([list(row.values()) for row in actual])


def _array(value: Any) -> Array:
    """As objects, so that no integer is rounded and no label turned into text."""
    array: Array = value if isinstance(value, np.ndarray) else np.array(value, dtype=object)
    if array.dtype.hasobject and any(isinstance(item, list | dict) for item in array.flat):
        raise Incomparable("is a tensor, but the expected rows differ in length or are objects")
    return array
