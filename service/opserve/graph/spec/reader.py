"""Adds the inputs, nodes and outputs of a parsed spec to a model, and reports every problem with its place.

Runs in a worker or the user's process.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnx import AttributeProto, GraphProto, TypeProto

from opserve.graph.attributes import read_attributes
from opserve.graph.constants import read_constant
from opserve.graph.core import Scope, declared_type
from opserve.graph.problems import GraphError, Problems, show, suggest
from opserve.graph.spec.format import checked_constant, checked_fields, members
from opserve.graph.spec.ordering import run_order
from opserve.graph.type_inference import subgraph_input_types
from opserve.graph.value_types import read_type
from opserve.graph.values import Value

# Finding the nearest name compares it with every other, so a huge spec gets only a few suggestions.
MAX_COMPARISONS = 100_000


@dataclass
class GraphReader:
    """Reads one graph or subgraph. A value whose definition has a problem stands in with no known type."""

    scope: Scope
    problems: Problems
    # Adds a `model` node, given its fields and its place, and returns the values that it defines.
    inline: Callable[["GraphReader", Mapping[str, Any], Problems], Mapping[str, Value]]
    # Adds other nodes in place of an op's, or returns None to leave it: see `inlining.expand_op`.
    expand: Callable[..., list[Value] | None] | None = None
    strict: bool = True
    outer: "GraphReader | None" = None
    prefix: str = ""  # of the names of values and nodes, when a model is inlined
    values: dict[str, Value] = field(default_factory=dict)
    _node_names: set[str] = field(default_factory=set)

    def read(self, graph: Mapping[str, Any], input_types: Sequence[TypeProto] = ()) -> None:
        self.scope.name = graph.get("name") or self.scope.name
        self.declare(graph)
        for position, port in enumerate(graph.get("inputs", ())):
            passed = input_types[position] if position < len(input_types) else TypeProto()
            with (place := self.problems.at("inputs", position)).catching():
                self._read_input(port, passed, place)
        self.read_body(graph)
        for position, port in enumerate(graph.get("outputs", ())):
            with (place := self.problems.at("outputs", position)).catching():
                self._read_output(port, place)
        if graph.get("outputs") == []:
            self.problems.at("outputs").error(
                "missing_output", "The graph has no outputs: name at least one."
            )

    def declare(self, graph: Mapping[str, Any]) -> None:
        """Gives every name of the graph a stand-in, so that nodes may come in any order."""
        first_places: dict[str, Problems] = {}
        for name, place in self._definitions(graph):
            if name in first_places:
                message = f"{show(name)} is already defined at {first_places[name].path}: rename one of them."
                place.error("duplicate_name", message)
            elif name not in self.values:
                self.values[name] = Value(self.scope.draft.names.take(self.prefix + name))
            first_places.setdefault(name, place)

    def _definitions(self, graph: Mapping[str, Any]) -> list[tuple[str, Problems]]:
        at = self.problems.at
        found = [
            (port.get("name") if isinstance(port, Mapping) else port, at("inputs", position))
            for position, port in enumerate(graph.get("inputs", ()))
        ]
        found += [(name, at("constants", name)) for name in graph.get("constants", ())]
        for position, node in enumerate(graph.get("nodes", ())):
            outputs = node.get("outputs") if isinstance(node, Mapping) else None
            named = [(None, outputs)] if isinstance(outputs, str) else members(outputs)
            found += [(name, at("nodes", position, "outputs", key or 0)) for key, name in named]
        return [(name, place) for name, place in found if name and isinstance(name, str)]

    def _read_input(self, port: Any, passed: TypeProto, place: Problems) -> None:
        fields = (
            {"name": port} if self.outer and isinstance(port, str) else checked_fields(port, "input", place)
        )
        if fields.get("name") == "":
            raise GraphError("bad_field", "An input's name is empty: give it one.")
        if "name" not in fields:
            return
        declared = passed if self.outer and len(fields) == 1 else _port_type(fields, port, place)
        default = None
        if "default" in fields:
            if self.outer:
                raise GraphError("bad_field", "The input of a subgraph is always given: remove its default.")
            default = read_constant(checked_constant(fields["default"], place.at("default")))
        if declared is not None:
            name = fields["name"]
            self.values[name] = self.scope.add_input(self.values[name].name, declared, default)

    def read_body(self, graph: Mapping[str, Any], roots: Sequence[int] | None = None) -> None:
        """Reads the constants, and the nodes at `roots` with all that they need: by default, every node."""
        for name, written in graph.get("constants", {}).items():
            with (place := self.problems.at("constants", name)).catching():
                if not name:
                    raise GraphError("bad_field", "A constant's name is empty: give it one.")
                constant = read_constant(checked_constant(written, place))
                self.values[name] = self.scope.draft.add_constant(self.values[name].name, constant)
        nodes = graph.get("nodes", ())
        for position in run_order(nodes, range(len(nodes)) if roots is None else roots, self._report_cycle):
            self._read_node(nodes[position], self.problems.at("nodes", position))

    def _report_cycle(self, position: int, names: list[str]) -> None:
        chain = " needs ".join(map(show, [*names, names[0]] if len(names) <= 10 else names))
        message = f"The nodes form a cycle ({chain}): break it, or use Loop."
        self.problems.at("nodes", position).error("cycle", message)

    def _read_node(self, node: Any, place: Problems) -> None:
        is_model = isinstance(node, Mapping) and "model" in node and "op" not in node
        if isinstance(node, Mapping):
            name, op = (node[key] if isinstance(node.get(key), str) else None for key in ("name", "op"))
            place = place.about(name, op)
        fields = checked_fields(node, "model_node" if is_model else "node", place)
        if name := fields.get("name"):
            if name in self._node_names:
                place.at("name").error("duplicate_name", f"Two nodes are called {show(name)}: rename one.")
            self._node_names.add(name)
        if not is_model:
            complete = "outputs" in fields and ("inputs" in fields or node.get("inputs") is None)
            self._read_op_node(fields, place, complete)
        elif {"model", "outputs"} <= fields.keys():
            with place.catching():
                self.values.update(self.inline(self, fields, place))

    def _read_op_node(self, fields: Mapping[str, Any], place: Problems, complete: bool) -> None:
        draft, operator = self.scope.draft, None
        inputs = [
            self.operand(given, place.at("inputs", i)) for i, given in enumerate(fields.get("inputs", ()))
        ]
        outputs = [
            self._output_name(name, place.at("outputs", i))
            for i, name in enumerate(fields.get("outputs", ()))
        ]
        if "op" in fields:
            with place.at("op").catching():
                operator = draft.catalogue.find(fields["op"], fields.get("domain"), strict=self.strict)
        if operator is None:
            return

        def make_graph(written: Any, at: Problems, others: Mapping[str, AttributeProto]) -> GraphProto:
            return self._read_subgraph(written, at, subgraph_input_types(operator, inputs, others))

        attributes = read_attributes(
            operator, fields.get("attributes", {}), place, make_graph, strict=self.strict
        )
        if not complete:
            return
        name = draft.node_names.take(self.prefix + fields["name"]) if fields.get("name") else None
        made = self.expand(self, operator, inputs, outputs, attributes, name) if self.expand else None
        # After a faulty node, literals settle on a type by default, and what follows from that may be false.
        given = list(filter(None, inputs)) if place.found else []
        is_guess = any(v.literal for v in given) and not all(v.type.WhichOneof("value") for v in given)
        made = made or self.scope.add_node(
            operator, inputs, outputs, attributes, place, name=name, strict=self.strict, doc=fields.get("doc")
        )
        if made and not is_guess:
            self.values.update(
                (n, v) for n, v in zip(fields["outputs"], made, strict=True) if n and isinstance(n, str)
            )

    def _output_name(self, name: Any, place: Problems) -> str:
        if name is None or name == "":
            return ""
        if isinstance(name, str):
            return self.values[name].name
        place.error("bad_field", f"{show(name)} is not a name: give a string, or null to skip an output.")
        return "?"

    def _read_subgraph(self, written: Any, place: Problems, input_types: Sequence[TypeProto]) -> GraphProto:
        scope = Scope(self.scope.draft, self.scope)
        reader = replace(self, scope=scope, problems=place, outer=self, values={}, _node_names=set())
        reader.read(checked_fields(written, "subgraph", place), input_types)
        return scope.to_graph()

    def operand(self, given: Any, place: Problems) -> Value | None:
        """What a node's input stands for: a reference, a constant written in place, or nothing."""
        if given is None or given == "":
            return None
        with place.catching():
            if isinstance(given, str):
                return self._look_up(given)
            return self.scope.draft.add_unnamed(given, lambda: read_constant(checked_constant(given, place)))
        return Value("?")

    def _look_up(self, name: str) -> Value:
        visible, reader = [], self
        while name not in reader.values:
            visible.append(reader.values)
            if reader.outer is None:
                affordable = sum(map(len, visible)) * len(self.problems.found) < MAX_COMPARISONS
                known = [other for values in visible for other in values] if affordable else []
                hint = suggest(name, known, "define it as an input, a constant or a node's output.")
                raise GraphError("unknown_reference", f"Nothing is called {show(name)}: {hint}")
            reader = reader.outer
        return reader.values[name]

    def _read_output(self, port: Any, place: Problems) -> None:
        fields = {"name": port} if isinstance(port, str) else checked_fields(port, "output", place)
        if "name" not in fields:
            return
        value = self._look_up(fields["name"])
        declared = _port_type(fields, port, place) if len(fields) > 1 else None
        if declared is not None and value.literal:
            settled = self.scope.draft.settle(value, declared.tensor_type.elem_type)
            value = self.scope.alias(settled, value.name, place)
        if declared is not None and self.strict:
            declared = declared_type(value, declared)
        self.scope.add_output(value, place, declared)


def _port_type(fields: Mapping[str, Any], port: Mapping[str, Any], place: Problems) -> TypeProto | None:
    """None after reporting each field that is wrong."""
    if "datatype" not in fields and port.get("datatype") is not None:
        return None  # it is not a string, which has been reported
    before = len(place.found)
    for key in ("datatype", "shape", "kind", "key_datatype"):
        if key in fields:
            with place.at(key).catching():
                read_type({"datatype": "FP32", "key_datatype": "INT64", key: fields[key]})
    return read_type(fields) if len(place.found) == before else None
