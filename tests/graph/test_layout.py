"""The geometry of the console's drawing, on random graphs."""

import itertools
import random

import numpy as np
import pytest

from opserve.errors import TooLarge
from opserve.graph.drawing import MAX_NODES, draw
from opserve.graph.layout import BOX_HEIGHT, BOX_WIDTH, Grid
from support.models import parse

HALF_BOX = np.array([BOX_WIDTH, BOX_HEIGHT]) / 2


def random_graph(seed):
    """It has no cycle, its boxes are numbered in no order, and it may be in several pieces."""
    rng = random.Random(seed)
    boxes = rng.sample(range(40), 40)
    pairs = rng.sample(list(itertools.combinations(boxes, 2)), rng.randrange(1, 90))
    return len(boxes), sorted(pairs)


def assert_boxes_are_apart_and_inside(layout):
    centers = np.array(layout.centers)
    assert ((centers >= HALF_BOX) & (centers + HALF_BOX <= layout.size)).all()
    overlapping = (abs(centers[:, None] - centers) <= 2 * HALF_BOX).all(axis=-1)
    assert overlapping.sum() == len(centers)  # each with itself


@pytest.mark.parametrize("seed", range(40))
def test_lines_run_down_from_box_to_box_and_through_none(seed):
    count, edges = random_graph(seed)
    layout = Grid(count, edges).lay_out()
    assert_boxes_are_apart_and_inside(layout)
    centers = np.array(layout.centers)
    for (source, target), line in zip(edges, map(np.array, layout.lines), strict=True):
        assert (line[0] - centers[source]).tolist() == [0, BOX_HEIGHT / 2]
        assert (line[-1] - centers[target]).tolist() == [0, -BOX_HEIGHT / 2]
        assert (np.diff(line[:, 1]) > 0).all()
        assert ((line >= 0) & (line <= layout.size)).all()
        along = np.linspace(line[:-1], line[1:], 50).reshape(-1, 1, 2)
        assert not (abs(along - centers) < HALF_BOX).all(axis=-1).any()


@pytest.mark.parametrize("seed", range(40))
def test_lines_from_different_boxes_never_share_a_track(seed):
    count, edges = random_graph(seed)
    lines = Grid(count, edges).lay_out().lines
    tracks = [(source, *line[1:3]) for (source, _), line in zip(edges, lines, strict=True) if len(line) > 2]
    shared = [
        (a, b)
        for (a, a_top, a_end), (b, b_top, b_end) in itertools.combinations(tracks, 2)
        if a != b and a_top[0] == b_top[0] and a_top[1] <= b_end[1] and b_top[1] <= a_end[1]
    ]
    assert shared == []


def test_the_longest_path_is_straight_and_a_side_branch_sits_just_above_its_use():
    grid = Grid(6, [(1, 2), (2, 3), (3, 4), (4, 5), (0, 4)])
    assert grid.rows == [2, 0, 1, 2, 3, 4]
    assert [grid.columns[box] for box in range(6)] == [1, 0, 0, 0, 0, 0]


def test_a_cycle_is_still_drawn():
    layout = Grid(4, [(0, 1), (1, 1), (1, 2), (2, 1), (2, 3)]).lay_out()
    assert_boxes_are_apart_and_inside(layout)
    assert len(layout.lines) == 5


def test_an_empty_graph_has_an_empty_layout():
    layout = Grid(0, []).lay_out()
    assert (layout.centers, layout.lines) == ([], [])


def test_the_limit_on_nodes_counts_inputs_and_outputs():
    def chain(length):
        nodes = " ".join(f"t{at + 1} = Neg(t{at})" for at in range(length))
        return parse(f"(float[1] t0) => (float[1] t{length}) {{ {nodes} }}")

    assert len(draw(chain(MAX_NODES - 2))["nodes"]) == MAX_NODES
    with pytest.raises(TooLarge, match="5,001 nodes and 5,000 edges"):
        draw(chain(MAX_NODES - 1))
