"""Gives every node a unique name, so that a problem or a timing can refer to it. Runs in a worker."""

import onnx

from opserve.graph.traversal import all_nodes


def name_nodes(model: onnx.ModelProto) -> int:
    """Gives unnamed and doubly named nodes unique names, in place, and returns how many it named.

    A new name is the old one, or else the op type, and the node's position in the file: `Relu_2`.
    The first node with a given name keeps it, so the same file always gets the same names.
    A name also changes if it holds a NUL, at which the runtime's messages would end.
    """
    nodes = list(all_nodes(model))
    taken = {node.name for node in nodes}
    kept = set()
    named = 0
    for position, node in enumerate(nodes):
        given = node.name if isinstance(node.name, str) else ""  # bytes, when it is not UTF-8
        if given and given not in kept and "\0" not in given:
            kept.add(given)
            continue
        name = f"{given or node.op_type}_{position}".replace("\0", "_")
        while name in taken:
            name += "_"
        node.name = name
        taken.add(name)
        named += 1
    return named
