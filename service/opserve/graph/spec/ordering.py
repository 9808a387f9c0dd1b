"""Sorts a spec's nodes so that each follows those it depends on. Runs in a worker or the user's process.

It tolerates malformed nodes and carries on after a cycle, so that one reply can list every problem.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from opserve.graph.spec.format import members, subgraphs_of


def _names(container: Any) -> Iterator[str]:
    return (name for _, name in members(container) if isinstance(name, str))


def _port_names(ports: Any) -> Iterator[str]:
    return _names([port.get("name") if isinstance(port, Mapping) else port for _, port in members(ports)])


def names_read(node: Any) -> Iterator[str]:
    """The node's inputs, and what its subgraphs take from outside."""
    if not isinstance(node, Mapping):
        return
    yield from _names(node.get("inputs"))
    for _, graph in subgraphs_of(node):
        nodes = [inner for _, inner in members(graph["nodes"])] if "nodes" in graph else []
        local = {*_port_names(graph.get("inputs")), *dict(members(graph.get("constants")))}
        local.update(name for inner in nodes for name in names_written(inner))
        used = [*_port_names(graph.get("outputs")), *(name for inner in nodes for name in names_read(inner))]
        yield from (name for name in used if name not in local)


def names_written(node: Any) -> Iterator[str]:
    return _names(node.get("outputs") if isinstance(node, Mapping) else None)


def run_order(
    nodes: Sequence[Any], roots: Iterable[int], on_cycle: Callable[[int, list[str]], None]
) -> Iterator[int]:
    """The positions of `roots` and of all that they need, each after its needs. Sorted nodes stay put.

    `on_cycle` gets the position of a node that closes a cycle, and the first few names around it.
    """
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for written in filter(None, names_written(node)):
            producers.setdefault(written, position)
    depths: dict[int, int | None] = {}  # on the stack, or None when done
    for root in roots:
        if root in depths:
            continue
        depths[root], stack = 0, [(root, "", names_read(nodes[root]))]
        while stack:
            position, _, needs = stack[-1]
            name = next(needs, None)
            if name is None:
                depths[stack.pop()[0]] = None
                yield position
            elif (producer := producers.get(name)) is None:
                continue
            elif producer not in depths:
                depths[producer] = len(stack)
                stack.append((producer, name, names_read(nodes[producer])))
            elif (depth := depths[producer]) is not None:
                on_cycle(position, [name, *(through for _, through, _ in stack[depth + 1 : depth + 11])])
