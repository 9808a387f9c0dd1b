"""Holds one profiled run as plain data, which a worker sends to the server.

The server unpickles it on its event loop, so a node is a few strings and rows of arrays, not an object.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.int64]
SizeClass = tuple[int, int]

_LARGE_NODES = 500


def size_class(rows: int, size: int) -> SizeClass:
    """One class for each doubling of a run's rows, and two for each doubling of its bytes."""
    return rows.bit_length(), (size * size).bit_length()


class SampledRun(NamedTuple):
    started: float  # seconds since the epoch
    clock: float  # the same moment, on the monotonic clock
    seconds: float  # with all that the profiler added
    rows: int
    size: int  # of its inputs, in bytes
    is_repeat: bool  # of a run that has been answered, and so counted, already


class ProfiledNodes(NamedTuple):
    """The nodes as the runtime ran them. A node's own time leaves out that of the nodes in its subgraphs."""

    duration_us: int
    names: tuple[str, ...]
    descriptions: tuple[bytes, ...]  # JSON objects, with the fields of a summary's node that are not times
    ops: tuple[str, ...]
    totals: Table  # a row for each node: its executions, and their own time
    spans: Table  # rows of (node, start, duration, own time); of a node in a long loop, only the first ones


@dataclass(frozen=True)
class RunProfile:
    run: SampledRun
    nodes: ProfiledNodes

    @property
    def is_large(self) -> bool:
        """Whether describing it takes too long for the event loop."""
        return len(self.nodes.names) > _LARGE_NODES
