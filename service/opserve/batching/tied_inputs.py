"""Finds the inputs that a graph sets side by side, which must have equally many rows. Runs in a worker."""

import onnx

from opserve.graph.traversal import used_nodes

_NO_ROWS = ("Shape", "Size")


def tied_inputs(graph: onnx.GraphProto, batched: frozenset[str]) -> tuple[str, ...]:
    """The largest such group. The graph must be known to keep the rows of `batched` apart."""
    groups = {name: frozenset([name]) for name in batched}
    sources = {name: name for name in batched}  # for a tensor, an input with as many rows
    for node in used_nodes(graph) if len(batched) > 1 else ():
        found = [sources[name] for name in node.input if name in sources]
        if not found or node.op_type in _NO_ROWS:
            continue
        if node.op_type in ("Concat", "FeatureVectorizer"):
            joined = frozenset().union(*(groups[name] for name in found))
            groups |= dict.fromkeys(joined, joined)
        if len({groups[name] for name in found}) == 1:  # otherwise one may be broadcast over another
            sources |= dict.fromkeys(filter(None, node.output), found[0])
    largest = max(groups.values(), key=len, default=frozenset())
    return tuple(port.name for port in graph.input if port.name in largest and len(largest) > 1)
