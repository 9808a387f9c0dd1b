"""Finds the uploaded nodes that each node of an optimised graph replaced, for timings. Runs in a worker.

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
_QUANTISING_OPS = ("QuantizeLinear", "DequantizeLinear")
# What the runtime folds into the end of a convolution or of a quantised op.
_ABSORBED_OPS = (
    *("BatchNormalization", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"),
    "QuantizeLinear",
)
_FP32_COPY = "InsertedPrecisionFreeCast_"  # of an FP16 tensor
_SERIAL_NUMBER = re.compile(r"_token_\d+$")
_BLOCKED_LAYOUT = re.compile(r"(_bn|_mul)?_nchwc$")  # follows the name of the node's first output


@dataclass(frozen=True)
class TracedNode:
    runtime_name: str  # empty for the parts of an op that the runtime has expanded
    op: str
    sources: tuple[str, ...]
    name: str  # for people, and not yet unique
    children: tuple["TracedNode", ...]  # the nodes of its subgraphs


def trace_nodes(uploaded: onnx.GraphProto, optimised: onnx.GraphProto) -> Iterator[TracedNode]:
    """The nodes of `optimised`, which is sorted, in order. `uploaded` has unique node names."""
    tracer = _Tracer(uploaded, optimised)
    for node in optimised.node:
        sources = tracer.sources(node)
        names = tuple(source.name for source in sources)
        alike = [source for source in sources if _stem(source.name) == _stem(node.name)]
        alike += [source for source in sources if source.op_type == node.op_type]
        children = tuple(_trace_subgraphs(node, alike[0] if alike else None, names))
        leading = [source.name for source in sources if source.op_type not in _QUANTISING_OPS] or names
        name = alike[0].name if alike else _part_of(leading, node)
        yield TracedNode(node.name, node.op_type, names, name, children)


def _stem(name: str) -> str:
    return _SERIAL_NUMBER.sub("", name)


def _part_of(sources: Sequence[str], node: onnx.NodeProto) -> str:
    return f"{sources[0]} ({node.op_type})" if sources else node.name or node.op_type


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
                yield TracedNode(inner.name, inner.op_type, sources, _part_of(sources, inner), children)


class _Tracer:
    """One graph before and after optimisation, without its subgraphs."""

    def __init__(self, uploaded: onnx.GraphProto, optimised: onnx.GraphProto) -> None:
        self._nodes = list(uploaded.node)
        self._positions = {node.name: at for at, node in enumerate(self._nodes)}
        self._producer = {name: at for at, node in enumerate(self._nodes) for name in node.output if name}
        self._consumers = defaultdict(list)
        for at, node in enumerate(self._nodes):
            for name in filter(None, node.input):
                self._consumers[name].append(at)

        same = {made_up: {name} for made_up, name in self._uploaded_names(optimised).items()}
        self._kept = set().union(*same.values())
        # A tensor that the runtime made up stands for the nearest uploaded ones before it, or after it.
        self._before, self._after = defaultdict(set, same), defaultdict(set, same)
        for node in optimised.node:
            for name in node.output:
                if name and name not in same:
                    self._before[name] = _union(self._before, node.input)
        for node in reversed(optimised.node):
            for name in node.input:
                if name and name not in same:
                    self._after[name] |= _union(self._after, node.output)

    def sources(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        outputs = _union(self._after, node.output)
        found = (
            self._downstream(_union(self._before, node.input), within=self._upstream(outputs))
            # Nothing lies between the two sides of a change of layout or precision.
            or {self._producer[name] for name in outputs if name in self._producer}
            or {at for name in outputs for at in self._consumers.get(name, ())}
        )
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

    def _uploaded_names(self, optimised: onnx.GraphProto) -> dict[str, str]:
        """The uploaded name of each tensor that has one.

        To change a net's layout the runtime renames nearly all its tensors, and then only the names of
        the nodes tell which is which.
        """
        known = {*self._producer, *self._consumers}
        used = {name for node in optimised.node for name in (*node.input, *node.output)}
        names = {name: plain for name in used if (plain := name.removeprefix(_FP32_COPY)) in known}
        origins = [(node, at) for node in optimised.node if (at := self._origin(node)) is not None]
        running = {at for _, at in origins}
        for node, at in origins:
            if node.output and node.output[0] not in names:
                has_sum = node.domain == "com.microsoft.nchwc" and len(node.input) > 3
                last = self._last_absorbed(at, running, ("Add", "Sum") if has_sum else ())
                for made_up, name in zip(node.output, last.output, strict=False):
                    names.setdefault(made_up, name)
        return names

    def _origin(self, node: onnx.NodeProto) -> int | None:
        """The uploaded node that this one is named after."""
        stem = _stem(node.name)
        if _BLOCKED_LAYOUT.search(stem) and node.name not in self._positions:
            return self._producer.get(_BLOCKED_LAYOUT.sub("", stem).removeprefix(_FP32_COPY))
        return self._positions.get(node.name, self._positions.get(stem))

    def _last_absorbed(self, at: int, running: set[int], sums: tuple[str, ...]) -> onnx.NodeProto:
        """Follows a node's only consumer for as long as that one has vanished into it."""
        while True:
            followers = [
                consumer for name in self._nodes[at].output for consumer in self._consumers.get(name, ())
            ]
            if len(followers) != 1 or followers[0] in running:
                return self._nodes[at]
            op = self._nodes[followers[0]].op_type
            if op not in (*_ABSORBED_OPS, *sums):
                return self._nodes[at]
            at, sums = followers[0], () if op in sums else sums


def _union(uploaded_names: dict[str, set[str]], tensors: Sequence[str]) -> set[str]:
    return set().union(*(uploaded_names[name] for name in tensors))
