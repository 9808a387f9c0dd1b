"""The measures by which two versions are compared, against figures worked out by hand."""

import numpy as np
import pytest

from opserve.agreement import Agreement
from opserve.codecs.signature import Port, Signature

NAN = np.nan


def compare(old, new, *, labelled=False, shape=None, **inputs):
    tally = Agreement(Signature(outputs=(Port("y", "FP32", shape),)), ["y"] * labelled, "mask")
    tally.add(inputs or {"x": np.zeros(len(old))}, {"y": old}, {"y": new})
    [output] = tally.to_json()
    return output["mean_error"], output["max_error"], output["agreement"]


@pytest.mark.parametrize(
    ("old", "new", "labelled", "expected"),
    [
        ([[3.0, 4], [1, 0]], [[3.0, 5], [1, 0]], False, (0.1, 0.2, None)),
        ([[3.0, 4], [1, 0]], [[4.0, 3], [1, 0]], True, (2**0.5 / 10, 2**0.5 / 5, 0.5)),
        ([[0.5]], [[0.25]], True, (0.5, 0.5, None)),
        ([[1, 2], [3, 4]], [[1, 2], [3, 5]], False, (None, None, 0.5)),
        ([[0.0], [0.0]], [[0.0], [1e-9]], False, (0.5, 1, None)),
        ([[NAN, np.inf, 2]], [[NAN, np.inf, 3]], False, (0.5, 0.5, None)),
        ([[1.0], [1.0]], [[1.0], [NAN]], False, (5e5, 1e6, None)),
        ([[1.0, 2]], [[1.0, 2, 3]], True, (1, 1, 0)),
    ],
)
def test_errors_and_labels(old, new, labelled, expected):
    assert compare(np.array(old), np.array(new), labelled=labelled) == pytest.approx(expected)


def test_a_zip_map_has_labels():
    old, new = [{"a": 0.6, "b": 0.8}, {"a": 1.0, "b": 0.0}], [{"b": 0.6, "a": 0.8}, {"a": 1.0, "b": 0.0}]
    assert compare(old, new) == pytest.approx((0.08**0.5 / 2, 0.08**0.5, 0.5))


def test_masked_positions_do_not_count():
    mask, old, new = np.array([[1, 0]]), np.array([[[2.0], [7]]]), np.array([[[3.0], [NAN]]])
    assert compare(old, new, mask=mask) == (0.5, 0.5, None)
    vectors = np.array([[3.0, 4]]), np.array([[3.0, 5]])  # as wide as the mask is long, by chance
    assert compare(*vectors, shape=("N", 2), mask=mask) == (0.2, 0.2, None)
