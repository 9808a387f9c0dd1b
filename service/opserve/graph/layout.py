"""Places a graph's boxes on a grid and routes the lines between them, for the console. Runs in a worker.

Each box gets a row below its producers. Boxes that follow one another form a chain, and each chain takes
the free column nearest to its neighbours. A line that skips rows runs down a track beside its source's
column, so it never passes through a box.
"""

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

BOX_WIDTH, BOX_HEIGHT = 156, 34
_COLUMN_GAP, _TRACK_GAP = 14, 10
_ROW_GAP, _WIDEST_ROW_GAP = 20, 80
_LEFT, _RIGHT = -1, 1

Point = tuple[int, int]
Edge = tuple[int, int]  # the numbers of its source and its target


class Layout(NamedTuple):
    size: Point
    centers: list[Point]  # one for each box
    lines: list[list[Point]]  # one for each edge


class Grid:
    """The row and the column of each box. Boxes are numbered from 0."""

    def __init__(self, count: int, edges: Sequence[Edge]) -> None:
        self.edges = edges
        self._above: list[list[int]] = [[] for _ in range(count)]
        self._below: list[list[int]] = [[] for _ in range(count)]
        for source, target in _without_cycles(edges):
            self._above[target].append(source)
            self._below[source].append(target)
        order = list(graphlib.TopologicalSorter(dict(enumerate(self._above))).static_order())
        self._depths = [0] * count
        for box in order:
            self._depths[box] = max((self._depths[source] + 1 for source in self._above[box]), default=0)
        # A side branch, such as the arithmetic on a shape, moves down to just above its first use.
        self.rows = list(self._depths)
        for box in reversed(order):
            self.rows[box] = min((self.rows[t] - 1 for t in self._below[box]), default=self.rows[box])
        self.columns = self._choose_columns()

    def _choose_columns(self) -> dict[int, int]:
        columns: dict[int, int] = {}
        taken: dict[int, int] = defaultdict(int)  # for each column, a bit for each row
        # Chains grow upwards. The first is the longest path, and each is followed by its side branches.
        ends = [box for box, targets in enumerate(self._below) if not targets]
        waiting = sorted(ends, key=self.rows.__getitem__)
        while waiting:
            if (last := waiting.pop()) in columns:
                continue
            chain = [last]
            while free := [box for box in self._just_above(chain[-1]) if box not in columns]:
                chain.append(max(free, key=self._depths.__getitem__))
            near = [columns[box] for box in self._below[last] + self._above[chain[-1]] if box in columns]
            wanted = round(sum(near) / len(near)) if near else 0
            rows = _bits(self.rows[chain[-1]], self.rows[last] + 1)
            outwards = (wanted + side * step for step in itertools.count() for side in (_RIGHT, _LEFT))
            column = next(column for column in outwards if not taken[column] & rows)
            taken[column] |= rows
            columns.update(dict.fromkeys(chain, column))
            waiting += [source for box in chain for source in self._above[box]]
        return columns

    def _just_above(self, box: int) -> list[int]:
        return [source for source in self._above[box] if self.rows[source] == self.rows[box] - 1]

    def rows_skipped(self, source: int, target: int) -> int:
        return max(self.rows[target] - self.rows[source] - 1, 0)

    def lay_out(self) -> Layout:
        """Turns the grid into pixels from the top left."""
        tracks = self._choose_tracks()
        reach: dict[tuple[int, int], int] = defaultdict(int)  # of the tracks on each side of each column
        for source, (side, distance) in tracks.items():
            reach[self.columns[source], side] = max(reach[self.columns[source], side], distance)
        middles, width = {}, 0
        for column in sorted(set(self.columns.values())):
            middles[column] = width + reach[column, _LEFT] + BOX_WIDTH // 2
            width = middles[column] + BOX_WIDTH // 2 + reach[column, _RIGHT] + _COLUMN_GAP
        xs = [middles[self.columns[box]] for box in range(len(self.rows))]
        track_xs = {box: xs[box] + side * (BOX_WIDTH // 2 + away) for box, (side, away) in tracks.items()}

        # Lines that cross far to the side would merge in a narrow gap, so the gap above their row grows.
        gaps = [_ROW_GAP] * (max(self.rows, default=0) + 1)
        for source, target in self.edges:
            steepening = min(abs(xs[target] - xs[source]) // 10, _WIDEST_ROW_GAP)
            gaps[self.rows[target]] = max(gaps[self.rows[target]], steepening)
        tops = list(itertools.accumulate((BOX_HEIGHT + gap for gap in gaps[1:]), initial=0))

        def line(source: int, target: int) -> list[Point]:
            first, last = self.rows[source], self.rows[target]
            bends = []
            if self.rows_skipped(source, target):
                bends = [(track_xs[source], y) for y in (tops[first + 1], tops[last - 1] + BOX_HEIGHT)]
            return [(xs[source], tops[first] + BOX_HEIGHT), *bends, (xs[target], tops[last])]

        return Layout(
            (max(width - _COLUMN_GAP, 0), tops[-1] + BOX_HEIGHT),
            [(x, tops[row] + BOX_HEIGHT // 2) for x, row in zip(xs, self.rows, strict=True)],
            [line(*edge) for edge in self.edges],
        )

    def _choose_tracks(self) -> dict[int, tuple[int, int]]:
        """For each box whose lines skip rows, the side of their shared track and its distance in pixels."""
        skipped: dict[int, int] = defaultdict(int)
        pull: dict[int, int] = defaultdict(int)
        for source, target in self.edges:
            if count := self.rows_skipped(source, target):
                skipped[source] = max(skipped[source], count)
                pull[source] += self.columns[target] - self.columns[source]
        tracks = {}
        taken: dict[tuple[int, int, int], int] = defaultdict(int)
        for source in sorted(skipped, key=skipped.__getitem__):  # short tracks nest inside long ones
            column, side = self.columns[source], _LEFT if pull[source] < 0 else _RIGHT
            rows = _bits(self.rows[source] + 1, self.rows[source] + 1 + skipped[source])
            distances = itertools.count(_TRACK_GAP, _TRACK_GAP)
            distance = next(distance for distance in distances if not taken[column, side, distance] & rows)
            taken[column, side, distance] |= rows
            tracks[source] = side, distance
        return tracks


def _without_cycles(edges: Sequence[Edge]) -> Iterable[Edge]:
    """A broken model may have a cycle. Its boxes are then put in the order of their numbers."""
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for source, target in edges:
        sorter.add(target, source)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return [(source, target) for source, target in edges if source < target]
    return edges


def _bits(start: int, stop: int) -> int:
    return (1 << stop) - (1 << start)
