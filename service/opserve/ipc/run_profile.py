"""Holds one profiled run as plain data, which a worker sends to the server."""

from dataclasses import dataclass
from typing import NamedTuple

Shapes = tuple[tuple[int, ...], ...]


class ProfiledNode(NamedTuple):
    """A node as the runtime ran it. Its times leave out those of the nodes in its subgraphs."""

    name: str
    op: str
    sources: tuple[str, ...]  # the uploaded nodes that it stands for
    parent: str | None  # the If, Loop or Scan that it ran in
    provider: str
    input_shapes: Shapes
    output_shapes: Shapes
    output_bytes: int
    executions: int  # more than 1 inside a loop
    total_us: int


class Span(NamedTuple):
    """One execution of `nodes[node]`. `duration_us` includes its subgraphs, and `own_us` does not."""

    node: int
    start_us: int
    duration_us: int
    own_us: int


@dataclass(frozen=True)
class RunProfile:
    started: float  # seconds since the epoch
    duration_us: int
    nodes: tuple[ProfiledNode, ...]
    spans: tuple[Span, ...]  # of a node in a long loop, only the first ones
