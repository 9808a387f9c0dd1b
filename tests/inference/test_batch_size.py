"""The search for a batch size, on models whose cost is known."""

import random
from collections import Counter

import pytest

from opserve.inference.batch_size import BatchSize
from opserve.inference.cost import Cost

ROW_BYTES = 256


def search(seconds_for, waiting=10_000, batches=300, size=None):
    """The rows of most of the later batches."""
    size, noise, seen = size or BatchSize(Cost(seconds_for(1), ROW_BYTES)), random.Random(0), []
    for _ in range(batches):
        limit = size.limit()
        seen.append(rows := min(waiting, max(1, int(limit / ROW_BYTES))))
        if rows < waiting:
            size.record(limit, rows * ROW_BYTES, rows, seconds_for(rows) * noise.uniform(0.99, 1.01))
        else:
            size.record_unfilled()
    return Counter(seen[batches // 2 :]).most_common(1)[0][0]


@pytest.mark.parametrize(
    ("seconds_for", "least", "most"),
    [
        (lambda rows: 0.01 * rows, 4, 5),
        (lambda rows: 0.02 + 0.002 * rows, 64, 256),
        (lambda rows: 0.001 * rows * (1 if rows <= 8 else 1 + rows / 16), 4, 8),
        (lambda rows: 0.2 * rows, 1, 1),
    ],
    ids=["no gain from size", "a fixed cost", "slower past the caches", "slow rows"],
)
def test_it_settles_where_rows_a_second_are_highest(seconds_for, least, most):
    assert least <= search(seconds_for) <= most


def test_it_follows_a_cost_that_changes():
    size = BatchSize(Cost(0.022, ROW_BYTES))
    assert search(lambda rows: 0.02 + 0.002 * rows, size=size) >= 64
    assert search(lambda rows: 0.02 * rows, size=size) <= 5


def test_a_size_that_the_traffic_cannot_fill_is_given_up():
    assert search(lambda rows: 0.02 + 0.002 * rows, waiting=24) < 24
