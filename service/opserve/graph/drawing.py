"""A model's nodes and edges, laid out from top to bottom. It holds no weights and no attributes."""

from collections import ChainMap
from typing import Any

import graphlay
import onnx

from opserve.errors import TooLarge
from opserve.graph.names import name_nodes
from opserve.graph.traversal import subgraphs

MAX_NODES = 5_000
MAX_EDGES = 10_000
_MAX_ROWS_CROSSED = 100_000  # by all edges together; the layout's time grows with this
_BOX = {"width": 156, "height": 34}
_LAYOUT = {
    "direction": "topbottom",
    "spacing": {"layer_gap": 20, "node_gap": 14, "dummy_gap": 10, "stub": 6},
    "limits": {"max_nodes": MAX_NODES, "max_edges": MAX_EDGES, "max_dummies": _MAX_ROWS_CROSSED},
    "coords": {"branch_bands": False, "branch_style": "free"},
    # With the defaults for these, a node with 200 consumers takes many seconds.
    "effort": "fast",
    "routing": {"merge_edges": "both"},
    "tuning": {"routing": {"port_relax_rounds": 0, "overlap_repair_rounds": 0}},
}

Producers = ChainMap[str, int]  # by tensor name, the innermost graph's first


def draw(model: onnx.ModelProto) -> dict[str, Any]:
    """Names the model's nodes in place, as for timings. Raises TooLarge."""
    name_nodes(model)
    diagram = _Diagram(model.graph)
    edges = sorted(diagram.edges)
    request = {
        "nodes": [{"size": _BOX}] * len(diagram.nodes),
        "edges": [{"source": source, "target": target} for source, target in edges],
    }
    try:
        layout = graphlay.layout(request, options=_LAYOUT)
    except graphlay.GraphlayError:
        raise TooLarge(
            f"The graph, with {len(diagram.nodes):,} nodes and {len(edges):,} edges, is too large or too "
            "tangled to draw; download the model and open it in a desktop viewer.",
            code="graph_too_large",
        ) from None

    def place(point: dict[str, float]) -> tuple[int, int]:
        return round(point["x"] - layout.bounds["min"]["x"]), round(point["y"] - layout.bounds["min"]["y"])

    return {
        "size": place(layout.bounds["max"]),
        "node_size": (_BOX["width"], _BOX["height"]),
        "nodes": [
            node | {"center": place(placed["center"])}
            for node, placed in zip(diagram.nodes, layout.nodes, strict=True)
        ],
        "edges": [
            {"from": source, "to": target, "points": [place(point) for point in routed["points"]]}
            for (source, target), routed in zip(edges, layout.edges, strict=True)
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
