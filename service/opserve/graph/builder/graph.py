"""Defines `Graph`, which builds a model from Python calls. Runs in the user's process.

Each call is checked as it is made, so the line that has the mistake is the one that raises.
"""

import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto, numpy_helper

from opserve.codecs.signature import Dimension
from opserve.graph.attributes import read_attributes
from opserve.graph.builder.references import Ref
from opserve.graph.catalogue import NO_SUCH_OP, RUNTIME_DOMAINS
from opserve.graph.constants import Literal
from opserve.graph.core import Draft, Scope, declared_type
from opserve.graph.operators import Operator
from opserve.graph.problems import GraphError, Problems, show, suggest
from opserve.graph.spec.convert import export_spec, read_catalogue, read_spec, to_model
from opserve.graph.spec.export import describe_model
from opserve.graph.spec.format import parse_spec
from opserve.graph.spec.reader import GraphReader
from opserve.graph.value_types import read_datatype, read_type
from opserve.graph.values import Value
from opserve_ops.declarations import OPSERVE_DOMAIN, OpError


@contextmanager
def _checked(node: str | None = None, op: str | None = None) -> Iterator[Problems]:
    """Turns the problems of one call into one InvalidModel."""
    problems = Problems(node=node, op=op)
    with problems.catching():
        yield problems
    problems.raise_problems()


class Graph:
    """A model under construction. Every operator is a method: `g.Concat(a, b, axis=0)`.

    `opset` is the version of the default domain, or a version for each domain, as in a spec.
    """

    def __init__(self, opset: int | Mapping[str, int] | None = None) -> None:
        with _checked() as problems:
            catalogue = read_catalogue({} if opset is None else {"opset": opset}, problems)
        self._start(Draft(catalogue).root)

    def _start(self, scope: Scope, outer: "Graph | None" = None) -> Self:
        self._scope, self._draft, self._outer = scope, scope.draft, outer
        self._refs: dict[str, Ref] = {}
        return self

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any] | str | bytes) -> Self:
        """Continues a spec, given as a dict or as JSON. `g["name"]` gives its values."""
        if isinstance(spec, os.PathLike) or (isinstance(spec, str) and spec.endswith(".json")):
            raise TypeError("from_spec takes a dict or JSON, not a path: give the file's contents.")
        text = spec if isinstance(spec, str | bytes) else json.dumps(spec)
        problems = Problems(keys=())
        document = parse_spec(text.encode() if isinstance(text, str) else text, problems)
        return cls._continuing(read_spec(document, None, problems))

    @classmethod
    def from_onnx(cls, model: ModelProto) -> Self:
        """Continues a model, such as one from `onnx.load`. `g["name"]` gives its values."""
        if not isinstance(model, ModelProto):
            raise TypeError(f"from_onnx takes a ModelProto, not {type(model).__name__}: use onnx.load.")
        with _checked() as problems:
            reader = read_spec({**describe_model(model), "strict": False}, None, problems)
        return cls._continuing(reader)

    @classmethod
    def _continuing(cls, reader: GraphReader) -> Self:
        graph = cls.__new__(cls)._start(reader.scope)
        for value in reader.values.values():
            graph._refer(value, value.name)
        return graph

    def to_onnx(self) -> ModelProto:
        with _checked():
            if self._outer:
                raise GraphError("wrong_graph", "A subgraph is not a model: pass it as a node's attribute.")
            if not self._scope.output_names:
                raise GraphError(
                    "missing_output", "The graph has no outputs: add one with output(name, ref)."
                )
        return to_model(self._draft)

    def to_spec(self) -> dict[str, Any]:
        return dict(json.loads(export_spec(self.to_onnx())))

    def subgraph(self) -> "Graph":
        """A branch or body for If, Loop or Scan. It can use this graph's references."""
        return Graph.__new__(Graph)._start(Scope(self._draft, self._scope), self)

    def input(
        self, name: str, datatype: Any, shape: Sequence[Dimension] | None = None, *, default: Any = None
    ) -> Ref:
        """A dimension is a size, a name, or None. Without `shape`, any rank will do."""
        with _checked(), self._port_name(name) as name:
            if self._outer and default is not None:
                raise GraphError("bad_field", "The input of a subgraph is always given: remove its default.")
            declared = read_type({"datatype": datatype, "shape": shape})
            value = self._scope.add_input(name, declared, None if default is None else Literal(default))
        return self._refer(value, name)

    def constant(
        self, value: Any, datatype: Any = None, *, name: str = "constant", downcast: bool = True
    ) -> Ref:
        """From a scalar, nested lists or an array.

        Without `datatype`, an array keeps its own. Python's numbers and arrays of doubles take the type
        that each use needs, and FP32 or INT64 where nothing decides. `downcast=False` keeps doubles FP64.
        """
        with _checked():
            constant = _as_constant(value, datatype, downcast)
        return self._refer(self._draft.add_constant(self._draft.names.take(name), constant), name)

    def kernel(self, name: str, source: str, **fields: Any) -> None:
        """Declares an OpenCL op, with the fields of a spec's `kernels` entry. Write `global` as `global_`."""
        entry = {key.removesuffix("_"): value for key, value in fields.items()}
        with _checked(op=name):
            try:
                self._draft.catalogue.add_kernel(name, {"language": "opencl", "source": source, **entry})
            except OpError as error:
                raise GraphError("bad_kernel", f"In {error}.") from None

    def output(
        self, name: str, ref: Any, datatype: Any = None, shape: Sequence[Dimension] | None = None
    ) -> Ref:
        """Makes `ref` the output `name`. Give `datatype` and `shape` where they cannot be inferred."""
        with _checked() as problems:
            if isinstance(name, Ref):
                raise GraphError("bad_field", "The name comes first: call output(name, ref).")
            if self._innermost([ref]) is not self:
                raise GraphError(
                    "wrong_graph", f"{ref!r} is inside a subgraph: make it an output of that one."
                )
            value, declared = self._operand(ref), None
            if datatype is not None or shape is not None:
                declared = read_type({"datatype": datatype or getattr(ref, "datatype", None), "shape": shape})
                value = self._draft.settle(value, declared.tensor_type.elem_type)
                declared = declared_type(value, declared)
            if value.name != name:
                with self._port_name(name) as name:
                    value = self._scope.alias(value, name, problems)
                    problems.raise_problems()
            self._scope.add_output(value, problems, declared)
            value.type = declared or value.type
        return self._refer(value, name)

    def remove_output(self, name: str) -> None:
        """Stops returning a value, as when a model that was continued gets a new last step."""
        with _checked():
            if name not in self._scope.output_names:
                hint = suggest(name, self._scope.output_names)
                raise GraphError("unknown_output", f"The graph has no output {show(name)}: {hint}")
            self._scope.remove_output(name)

    def apply(
        self,
        op: str,
        /,
        *inputs: Any,
        name: str | None = None,
        domain: str | None = None,
        outputs: int | str | Sequence[str | None] | None = None,
        **attributes: Any,
    ) -> Any:
        """Adds a node, and returns a reference to its output, or a tuple of them if it has several.

        An input is a reference, a literal, or None to skip it. `outputs` is their number or their base
        names; by default it is those that the op must have. With a `domain` of your own, an op that only
        the server knows is taken on trust.
        """
        with _checked(name, op) as problems:
            if op == "Where" and inputs and isinstance(inputs[0], bool):
                raise GraphError(
                    "bad_constant", f"The condition is Python's {inputs[0]}: write x.Equal(y), not x == y."
                )
            graph = self._innermost([*inputs, *attributes.values()])
            known = domain in (*RUNTIME_DOMAINS, OPSERVE_DOMAIN)
            operator = self._draft.catalogue.find(op, domain, strict=known)
            read = read_attributes(operator, attributes, problems, _subgraph_proto, strict=True)
            values = [None if given is None else self._operand(given) for given in inputs]
            base = next((given._base for given in inputs if isinstance(given, Ref)), op)
            stem = op if base == op else f"{base}_{op}"
            bases = _output_bases(_usual_outputs(operator, read or {}) if outputs is None else outputs, stem)
            made = graph._add_node(operator, values, bases, read, name or stem, problems)
        refs = [
            graph._refer(value, base if chosen == stem else chosen) if chosen else None
            for value, chosen in zip(made, bases, strict=True)
        ]
        return refs[0] if len(refs) == 1 else tuple(refs)

    def _add_node(
        self,
        operator: Operator,
        inputs: Sequence[Value | None],
        bases: Sequence[str | None],
        attributes: Mapping[str, AttributeProto] | None,
        name: str,
        problems: Problems,
    ) -> list[Value]:
        outputs = [self._draft.names.take(base) if base else "" for base in bases]
        name = self._draft.node_names.take(name)
        made = self._scope.add_node(operator, inputs, outputs, attributes, problems, name=name)
        if made is None:  # the corrected call will want the same names
            self._draft.node_names.give_back(name)
            for output in outputs:
                self._draft.names.give_back(output)
        return made or []

    def _operand(self, given: Any) -> Value:
        if isinstance(given, Ref):
            return given._value
        return self._draft.add_unnamed(given, lambda: _as_constant(given, None, downcast=True))

    def _innermost(self, given: Sequence[Any]) -> "Graph":
        """Where a node that uses these references and subgraphs belongs."""
        inner = self
        for item in given:
            home = item.graph if isinstance(item, Ref) else item._outer if isinstance(item, Graph) else inner
            if home is not None and home._is_within(inner):
                inner = home
            elif home is None or not inner._is_within(home):
                what = repr(item) if isinstance(item, Ref) else "A graph given as an attribute"
                remedy = "use references of one graph, and make subgraphs with its subgraph()"
                raise GraphError("wrong_graph", f"{what} belongs to another graph: {remedy}.")
        return inner

    def _is_within(self, other: "Graph") -> bool:
        return self is other or (self._outer is not None and self._outer._is_within(other))

    @contextmanager
    def _port_name(self, name: str) -> Iterator[str]:
        """Callers know a model's inputs and outputs by name, so only a subgraph's may be altered."""
        if not name or not isinstance(name, str):
            raise GraphError("bad_field", f"{show(name)} is not a name: give a string.")
        if name in self._draft.names and not self._outer:
            raise GraphError("duplicate_name", f"{show(name)} is already defined: choose another name.")
        name = self._draft.names.take(name)
        try:
            yield name
        except Exception:
            self._draft.names.give_back(name)
            raise

    def _refer(self, value: Value, base: str) -> Ref:
        return self._refs.setdefault(value.name, Ref(self, value, base))

    def __getitem__(self, name: str) -> Ref:
        if name not in self._refs:
            raise KeyError(f"Nothing is called {show(name)}: {suggest(name, self._refs, 'check the name.')}")
        return self._refs[name]

    def __contains__(self, name: str) -> bool:
        return name in self._refs

    def _op_names(self) -> set[str]:
        return self._draft.catalogue.names()

    def _op_name(self, name: str) -> str:
        if name not in self._op_names():
            hint = suggest(name, self._op_names(), NO_SUCH_OP)
            raise AttributeError(f"There is no op {show(name)}: {hint}")
        return name

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op.startswith("_"):
            raise AttributeError(op)
        return functools.partial(self.apply, self._op_name(op))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._op_names()]


def _as_constant(value: Any, datatype: Any, downcast: bool) -> TensorProto | Literal:
    if isinstance(value, np.ndarray | np.generic):
        value = np.asarray(value)
        if datatype is None and value.dtype.kind not in "OSU" and value.dtype != np.float64:
            return numpy_helper.from_array(value.astype(value.dtype.newbyteorder("="), copy=False))
        value = value.copy()  # it is converted when it is used, which may be after the caller has changed it
    if isinstance(value, list | tuple) and any(isinstance(item, Ref) for item in value):
        raise GraphError(
            "bad_constant", "A list cannot hold references: pass them one by one, as in Concat(a, b)."
        )
    literal = Literal(value)
    if datatype is None and not downcast and literal.natural == TensorProto.FLOAT:
        datatype = "FP64"
    return literal if datatype is None else literal.to_tensor(read_datatype(datatype))


def _subgraph_proto(given: Any, *_: Any) -> GraphProto:
    if not isinstance(given, Graph) or not given._scope.output_names:
        raise GraphError(
            "bad_attribute", "it is not a subgraph with outputs: make one with subgraph() and output()."
        )
    return given._scope.to_graph()


def _output_bases(outputs: int | str | Sequence[str | None], stem: str) -> Sequence[str | None]:
    if isinstance(outputs, int):
        return [stem] * outputs
    return [outputs] if isinstance(outputs, str) else outputs


def _usual_outputs(operator: Operator, attributes: Mapping[str, AttributeProto]) -> int:
    if "num_outputs" in attributes:
        return attributes["num_outputs"].i
    bodies = [attribute.g for attribute in attributes.values() if attribute.HasField("g")]
    if bodies and operator.outputs[-1].variadic:
        return len(bodies[0].output) - (operator.name == "Loop")  # a loop's body also gives its condition
    return max(operator.output_counts[0], 1)
