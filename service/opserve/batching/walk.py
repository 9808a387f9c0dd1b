"""Applies the batching rules to each node in turn, through subgraphs and functions. Runs in a worker."""

import graphlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import onnx

from opserve.batching.folding import folded
from opserve.batching.masks import bounds_after
from opserve.batching.rules import randomness
from opserve.batching.rules.table import MASK_SPENDING_OPS, rules_for
from opserve.batching.sizes import Mixing
from opserve.batching.step import OpKey, Step
from opserve.batching.values import AbstractValue, from_tensor
from opserve.graph.traversal import all_nodes, subgraphs

# Loop bodies and functions are walked more than once, which nesting would make exponential.
_VISITS_PER_NODE = 20
_SPARE_VISITS = 20_000
_ABSENT = AbstractValue()  # an optional input that a function's caller left out


class MixedRows(Exception):
    """Stands in for the outputs of a node that mixes rows, and for all that is computed from them.

    It counts only if it reaches an output of the model.
    """

    def __init__(self, node: onnx.NodeProto, problem: str) -> None:
        self.node = node
        self.problem = problem

    def describe(self) -> str:
        name = f"'{self.node.name}'" if self.node.name else f"that gives '{', '.join(self.node.output)}'"
        return f"node {name} ({self.node.op_type}) {self.problem}"


class TooComplex(Exception):
    """The walk has visited too many nodes."""


Scope: TypeAlias = ChainMap[str, AbstractValue | MixedRows]


@dataclass(frozen=True)
class _Frame:
    """The model's graph, or one call of a function."""

    opsets: Mapping[str, int]
    attributes: Mapping[str, onnx.AttributeProto]


class Walk:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._rules = rules_for(model)
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._visits_left = _SPARE_VISITS + _VISITS_PER_NODE * sum(1 for _ in all_nodes(model))

    def outputs(self, inputs: Mapping[str, AbstractValue]) -> list[AbstractValue | MixedRows]:
        """What the model gives, for what it is given."""
        frame = _Frame(_opsets(self._model.opset_import), {})
        return self._graph(self._model.graph, inputs, ChainMap(), frame)

    def _graph(
        self, graph: onnx.GraphProto, inputs: Mapping[str, AbstractValue], outer: Scope, frame: _Frame
    ) -> list[AbstractValue | MixedRows]:
        scope = outer.new_child({tensor.name: from_tensor(tensor) for tensor in graph.initializer})
        scope.update(
            {sparse.values.name: AbstractValue(tuple(sparse.dims)) for sparse in graph.sparse_initializer}
        )
        scope.update(inputs)
        self._nodes(graph.node, scope, frame)
        return [scope[port.name] for port in graph.output]

    def _subgraph(
        self, scope: Scope, frame: _Frame, graph: onnx.GraphProto, arguments: Sequence[AbstractValue]
    ) -> list[AbstractValue]:
        inputs = {port.name: value for port, value in zip(graph.input, arguments, strict=False)}
        values = []
        for result in self._graph(graph, inputs, scope, frame):
            if isinstance(result, MixedRows):
                raise result
            values.append(result)
        return values

    def _nodes(self, nodes: Sequence[onnx.NodeProto], scope: Scope, frame: _Frame) -> None:
        self._visits_left -= len(nodes)
        if self._visits_left < 0:
            raise TooComplex
        for node in _in_order(nodes):
            results = self._node(node, scope, frame)
            scope.update(zip(node.output, results, strict=True))

    def _node(self, node: onnx.NodeProto, scope: Scope, frame: _Frame) -> Sequence[AbstractValue | MixedRows]:
        inputs: list[AbstractValue | None] = []
        for name in node.input:
            value = scope[name] if name else _ABSENT
            if isinstance(value, MixedRows):
                return [value] * len(node.output)
            inputs.append(None if value is _ABSENT else value)
        attributes = _attributes(node, frame)
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            return self._call(node, function, inputs, attributes, frame)
        run_graph = partial(self._subgraph, scope, frame)
        return self._op(node, Step(node, inputs, attributes, frame.opsets.get("", 0), run_graph))

    def _op(self, node: onnx.NodeProto, step: Step) -> Sequence[AbstractValue | MixedRows]:
        key = (_domain(node.domain), node.op_type)
        values: list[AbstractValue] = []
        problem = "has an output that is not known to keep rows apart"
        try:
            values = self._apply(key, step)
        except TooComplex:
            raise
        except MixedRows as fault:
            return [fault] * step.output_count
        except Mixing as mixing:
            problem = str(mixing)
        except Exception:  # too few inputs, a wrong rank: the runtime is the one to refuse those
            problem = "is used in a way that the batch axis cannot be followed through"
        if len(values) >= step.output_count:
            return values[: step.output_count]
        # Where the batch does not reach a node, a rule that gives up costs only the outputs' shapes.
        reached = step.varies or key in randomness.RULES or any(subgraphs(node))
        missing = range(len(values), step.output_count)
        return [*values, *(MixedRows(node, problem) if reached else AbstractValue() for _ in missing)]

    def _apply(self, key: OpKey, step: Step) -> list[AbstractValue]:
        if key not in self._rules:
            raise Mixing("is not known to keep rows apart")
        result = self._rules[key](step)
        step.check_unread()
        values = [result] if isinstance(result, AbstractValue) else list(result)
        return [_with_padding(step, folded(step, value)) for value in values]

    def _call(
        self,
        node: onnx.NodeProto,
        function: onnx.FunctionProto,
        inputs: Sequence[AbstractValue | None],
        attributes: Mapping[str, onnx.AttributeProto],
        caller: _Frame,
    ) -> list[AbstractValue | MixedRows]:
        scope: Scope = ChainMap(dict.fromkeys(function.input, _ABSENT))
        scope.update({name: value for name, value in zip(function.input, inputs, strict=False) if value})
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        frame = _Frame({**caller.opsets, **_opsets(function.opset_import)}, {**defaults, **attributes})
        self._nodes(function.node, scope, frame)
        results = (scope[name] for name in function.output[: len(node.output)])
        return [MixedRows(node, f"calls {r.describe()}") if isinstance(r, MixedRows) else r for r in results]


def _with_padding(step: Step, value: AbstractValue) -> AbstractValue:
    """Adds what is known of an output's padded positions."""
    masked = value.axis is not None if step.masked and step.op not in MASK_SPENDING_OPS else value.masked
    bounds = bounds_after(step, value)
    unchanged = masked == value.masked and bounds is value.bounds
    return value if unchanged else replace(value, masked=masked, bounds=bounds)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _attributes(node: onnx.NodeProto, frame: _Frame) -> dict[str, onnx.AttributeProto]:
    resolved = (
        (a.name, frame.attributes.get(a.ref_attr_name) if a.ref_attr_name else a) for a in node.attribute
    )
    return {name: attribute for name, attribute in resolved if attribute is not None}


def _in_order(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The runtime accepts nodes in any order."""
    listed = list(nodes)
    producers = {name: index for index, node in enumerate(listed) for name in node.output if name}
    needs = {
        i: [producers[name] for name in _reads(node) if name in producers] for i, node in enumerate(listed)
    }
    if all(earlier < index for index, needed in needs.items() for earlier in needed):
        return iter(listed)
    return (listed[index] for index in graphlib.TopologicalSorter(needs).static_order())


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and the names that its subgraphs take from outside."""
    yield from node.input
    for graph in subgraphs(node):
        own = {port.name for port in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [
            *(port.name for port in graph.output),
            *(name for inner in graph.node for name in _reads(inner)),
        ]
        yield from (name for name in used if name not in own)
