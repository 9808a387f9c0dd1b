"""Removes the nodes that reach no output, which the runtime would run all the same. Runs in a worker."""

from opserve.graph.traversal import used_nodes
from opserve.optimize.editor import Editor


def rewrite(editor: Editor) -> bool:
    """`Editor.finish` does the removing."""
    return len(used_nodes(editor.model.graph)) < len(editor.model.graph.node)
