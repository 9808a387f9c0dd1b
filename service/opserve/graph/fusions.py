"""Traces the nodes of an optimised graph back to the uploaded nodes that they replaced.

The runtime names a fused node as it likes, but keeps the names of the tensors around it. So a node's
sources are the uploaded nodes that lie between its inputs and its outputs.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx

# The runtime removes these, and no time is spent on them in the node that follows.
_FREE_OPS = ("Identity", "Dropout")
_BLOCKED_LAYOUT_NAME = re.compile(r"(.*?)(?:_bn|_mul)?_nchwc(?:_token_\d+)?", re.DOTALL)


@dataclass(frozen=True)
class TracedNode:
    runtime_name: str  # empty for the parts of an op that the runtime has expanded
    op: str
    sources: tuple[str, ...]
    namesake: str | None  # the source that has the same op, if there is one
    children: tuple["TracedNode", ...]  # the nodes of its subgraphs


def trace_nodes(uploaded: onnx.GraphProto, optimised: onnx.GraphProto) -> Iterator[TracedNode]:
    """The nodes of `optimised`, which is sorted, in order. `uploaded` has unique node names."""
    tracer = _Tracer(uploaded, optimised)
    for node in optimised.node:
        sources = tracer.sources(node)
        names = tuple(source.name for source in sources)
        alike = [source for source in sources if source.op_type == node.op_type]
        namesake = next((source for source in alike if source.name == node.name), alike[0] if alike else None)
        children = tuple(_trace_subgraphs(node, namesake, names))
        yield TracedNode(node.name, node.op_type, names, namesake.name if namesake else None, children)


def _trace_subgraphs(
    node: onnx.NodeProto, namesake: onnx.NodeProto | None, sources: tuple[str, ...]
) -> Iterator[TracedNode]:
    bodies = {attribute.name: attribute.g for attribute in namesake.attribute} if namesake else {}
    for attribute in node.attribute:
        if attribute.name in bodies and attribute.HasField("g"):
            yield from trace_nodes(bodies[attribute.name], attribute.g)
        else:  # the subgraph came out of a function, so all of it stands for the call
            for inner in attribute.g.node:
                children = tuple(_trace_subgraphs(inner, None, sources))
                yield TracedNode(inner.name, inner.op_type, sources, None, children)


class _Tracer:
    """One graph before and after optimisation, without its subgraphs."""

    def __init__(self, uploaded: onnx.GraphProto, optimised: onnx.GraphProto) -> None:
        self._nodes = list(uploaded.node)
        self._named = {node.name: node for node in self._nodes}
        self._producer = {name: at for at, node in enumerate(self._nodes) for name in node.output if name}
        self._consumers = defaultdict(list)
        for at, node in enumerate(self._nodes):
            for name in filter(None, node.input):
                self._consumers[name].append(at)

        known = {*self._producer, *self._consumers}
        used = {name for node in optimised.node for name in (*node.input, *node.output)}
        same = {name: {name} for name in used & known}
        for node in optimised.node:
            same |= {new: {old} for new, old in self._renamed_outputs(node) if new not in known}
        self._kept = set().union(*same.values())
        # A tensor that the runtime made up stands for the nearest uploaded ones before it, or after it.
        self._before, self._after = defaultdict(set, same), defaultdict(set, same)
        for node in optimised.node:
            for name in set(filter(None, node.output)) - same.keys():
                self._before[name] = _union(self._before, node.input)
        for node in reversed(optimised.node):
            for name in set(filter(None, node.input)) - same.keys():
                self._after[name] |= _union(self._after, node.output)

    def sources(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        outputs = _union(self._after, node.output)
        between = self._downstream(_union(self._before, node.input), within=self._upstream(outputs))
        # Nothing lies between the two sides of a change of layout.
        found = between or {self._producer[name] for name in outputs if name in self._producer}
        nodes = [self._nodes[at] for at in sorted(found)]
        return [source for source in nodes if source.op_type not in _FREE_OPS] or nodes

    def _upstream(self, tensors: set[str]) -> set[int]:
        """The nodes that lead to `tensors`, back to the tensors that the runtime has kept."""
        found = set()
        pending = list(tensors)
        while pending:
            at = self._producer.get(pending.pop())
            if at is not None and at not in found:
                found.add(at)
                pending += [name for name in self._nodes[at].input if name not in self._kept]
        return found

    def _downstream(self, tensors: set[str], within: set[int]) -> set[int]:
        """Those of the nodes that depend on `tensors`, which leaves out constants and merged duplicates."""
        found = set()
        pending = list(tensors)
        while pending:
            for at in self._consumers.get(pending.pop(), ()):
                if at in within and at not in found:
                    found.add(at)
                    pending += self._nodes[at].output
        return found

    def _renamed_outputs(self, node: onnx.NodeProto) -> list[tuple[str, str]]:
        """The uploaded name of each output. Whole convolutional nets are rewritten with new tensors."""
        original = self._named.get(node.name)
        if original is not None and original.op_type == node.op_type:
            return list(zip(node.output, original.output, strict=False))
        blocked = _BLOCKED_LAYOUT_NAME.fullmatch(node.name)
        if not blocked or blocked[1] not in self._producer:
            return []
        # Such a node is named after its output before it absorbed a sum and an activation.
        absorbed: list[tuple[str, ...]] = [("Add", "Sum")] if len(node.input) > 3 else []
        absorbed += [
            (attribute.s.decode(),) for attribute in node.attribute if attribute.name == "activation"
        ]
        tensor = blocked[1]
        for ops in absorbed:
            followers = [self._nodes[at] for at in self._consumers.get(tensor, ())]
            if len(followers) == 1 and followers[0].op_type in ops:
                tensor = followers[0].output[0]
        return [(node.output[0], tensor)]


def _union(uploaded_names: dict[str, set[str]], tensors: Sequence[str]) -> set[str]:
    return set().union(*(uploaded_names[name] for name in tensors))
