"""Makes the reply of the graph route: a model's nodes and edges, with their positions. Runs in a worker.

The reply holds no weights and no attributes. `layout` chooses the positions.
"""

from collections import ChainMap
from typing import Any

import onnx

from opserve.errors import TooLarge
from opserve.graph.layout import BOX_HEIGHT, BOX_WIDTH, Grid
from opserve.graph.names import name_nodes
from opserve.graph.traversal import subgraphs

MAX_NODES = 5_000
MAX_EDGES = 10_000
_MAX_ROWS_SKIPPED = 100_000  # by all edges together; beyond this, no reader could follow the lines

Producers = ChainMap[str, int]  # by tensor name, the innermost graph's first


def draw(model: onnx.ModelProto) -> dict[str, Any]:
    """Names the model's nodes in place, as for timings. Raises TooLarge."""
    name_nodes(model)
    diagram = _Diagram(model.graph)
    nodes, edges = diagram.nodes, sorted(diagram.edges)
    grid = Grid(len(nodes), edges) if len(nodes) <= MAX_NODES and len(edges) <= MAX_EDGES else None
    if grid is None or sum(grid.rows_skipped(*edge) for edge in edges) > _MAX_ROWS_SKIPPED:
        raise TooLarge(
            f"The graph, with {len(nodes):,} nodes and {len(edges):,} edges, is too large or too "
            "tangled to draw; download the model and open it in a desktop viewer.",
            code="graph_too_large",
        )
    layout = grid.lay_out()
    return {
        "size": layout.size,
        "node_size": (BOX_WIDTH, BOX_HEIGHT),
        "nodes": [node | {"center": center} for node, center in zip(nodes, layout.centers, strict=True)],
        "edges": [
            {"from": source, "to": target, "points": points}
            for (source, target), points in zip(edges, layout.lines, strict=True)
        ],
    }


class _Diagram:
    """A subgraph's nodes lead into the node that holds them, such as an If."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes: list[dict[str, Any]] = []
        self.edges: set[tuple[int, int]] = set()
        weights = {tensor.name for tensor in graph.initializer}
        inputs = {v.name: self._add("input", v.name) for v in graph.input if v.name not in weights}
        producers = self._add_nodes(graph, ChainMap(inputs), parent=None)
        for output in graph.output:
            self._connect(producers, output.name, self._add("output", output.name))

    def _add_nodes(self, graph: onnx.GraphProto, outer: Producers, parent: str | None) -> Producers:
        # All the outputs are noted first, because the runtime takes a graph that is not sorted.
        nodes = {self._add("op", n.name, n.op_type, parent): n for n in graph.node if n.op_type != "Constant"}
        producers = outer.new_child({name: at for at, node in nodes.items() for name in node.output if name})
        for at, node in nodes.items():
            for name in node.input:
                self._connect(producers, name, at)
            for body in subgraphs(node):
                passed = zip(body.input, node.input, strict=False)
                arguments = {formal.name: producers[name] for formal, name in passed if name in producers}
                inner = self._add_nodes(body, producers.new_child(arguments), node.name)
                for output in body.output:
                    self._connect(inner, output.name, at)
        return producers

    def _add(self, kind: str, name: str, op: str | None = None, parent: str | None = None) -> int:
        self.nodes.append({"kind": kind, "name": name, "op": op, "parent": parent})
        return len(self.nodes) - 1

    def _connect(self, producers: Producers, tensor: str, consumer: int) -> None:
        if tensor in producers:
            self.edges.add((producers[tensor], consumer))
