"""Holds a model under construction, and checks each node as it is added. Specs and the builder both use it.

It holds ONNX's protos directly, because shape inference reads and writes those. Runs in a worker or the
user's process.
"""

from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from opserve.errors import TooLarge
from opserve.graph import type_inference
from opserve.graph.catalogue import Catalogue
from opserve.graph.choices import check_choices
from opserve.graph.constants import Literal
from opserve.graph.literal_types import literal_datatypes, takes_list
from opserve.graph.operators import ML_DOMAIN, Operator
from opserve.graph.problems import GraphError, Problems
from opserve.graph.sizes import with_sizes
from opserve.graph.spec.format import check_limits
from opserve.graph.value_types import DATATYPE_NAMES, reconcile, show_type, type_string
from opserve.graph.values import Names, Value
from opserve_ops.kernels import write_kernels

MAX_CONSTANT_BYTES = 2000 * 10**6  # protobuf ends at 2 GiB, and the nodes need room too
OLDEST_IR_VERSION = 10


class Draft:
    """What the graphs of one model share. Constants live in the outermost one, where all can see them."""

    def __init__(self, catalogue: Catalogue, *, checks_sizes: bool = True) -> None:
        self.catalogue = catalogue
        self.checks_sizes = checks_sizes  # beyond what ONNX's own inference does
        self.names = Names()
        self.node_names = Names()
        self.doc = ""
        self.metadata: dict[str, str] = {}
        self.root = Scope(self)
        self._constants: dict[str, TensorProto] = {}
        self._settled: dict[tuple[Value, int], Value] = {}
        self._by_identity: dict[int, Value] = {}
        self._numbers: dict[str, Value] = {}
        self._used: set[str] = set()
        self._operators: dict[tuple[str, str], Operator] = {}
        self._node_count = 0

    def add_constant(self, name: str, constant: TensorProto | Literal) -> Value:
        """Like every name given to the core, `name` has been taken from `names` by the caller."""
        if isinstance(constant, Literal):
            return Value.of_constant(name, constant)
        if id(constant) not in self._by_identity:  # a model that is inlined twice needs its weights once
            self._constants[name] = constant
            self._by_identity[id(constant)] = Value.of_constant(name, constant)
        return self._by_identity[id(constant)]

    def add_unnamed(self, written: object, read: Callable[[], TensorProto | Literal]) -> Value:
        """A constant written in place as a node's input. Equal numbers share one."""
        if type(written) not in (bool, int, float):
            return self.add_constant(self.names.take("literal"), read())
        if (text := repr(written)) not in self._numbers:  # as keys, 1 and 1.0 would be equal
            self._numbers[text] = self.add_constant(self.names.take("literal"), read())
        return self._numbers[text]

    def settle(self, value: Value, datatype: int | None = None) -> Value:
        """A literal as a constant of one datatype, by default its natural one. Other values pass through."""
        if value.literal is None:
            return value
        datatype = datatype or value.literal.natural
        if (value, datatype) not in self._settled:
            tensor, name = value.literal.to_tensor(datatype), value.name
            if datatype != value.literal.natural:
                name = self.names.take(f"{name}_{DATATYPE_NAMES[datatype]}")
            self._settled[value, datatype] = self.add_constant(name, tensor)
        return self._settled[value, datatype]

    def keep(self, value: Value) -> None:
        """Only constants that something uses are written."""
        self._used.add(value.name)

    def count_node(self, operator: Operator, depth: int, problems: Problems) -> None:
        check_limits(self._node_count + 1, depth, problems)
        self._node_count += 1
        self._operators[operator.domain, operator.name] = operator

    def to_model(self) -> ModelProto:
        """Raises GraphError when the operators cannot share one opset."""
        opsets = self.catalogue.imports(self._operators.values())
        imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
        model = ModelProto(
            ir_version=max(helper.find_min_ir_version_for(imports, ignore_unknown=True), OLDEST_IR_VERSION),
            opset_import=imports,
            producer_name="opserve",
            producer_version=version("opserve"),
            doc_string=self.doc or None,
            graph=self.root.to_graph(),
        )
        constants = {name: tensor for name, tensor in self._constants.items() if name in self._used}
        if sum(tensor.ByteSize() for tensor in constants.values()) > MAX_CONSTANT_BYTES:
            limit = f"{MAX_CONSTANT_BYTES // 10**6:,} MB"
            raise TooLarge(
                f"A built model may hold at most {limit} of constants: serve its parts separately."
            )
        for name, tensor in constants.items():
            model.graph.initializer.append(tensor)
            model.graph.initializer[-1].name = name
        helper.set_model_props(model, self.metadata)
        if self.catalogue.kernels:
            write_kernels(model, self.catalogue.kernels)
        return model


class Scope:
    """The model's graph, or a subgraph. A step that reports a problem leaves it unchanged."""

    def __init__(self, draft: Draft, outer: "Scope | None" = None) -> None:
        self.draft = draft
        self.outer = outer
        self.depth: int = outer.depth + 1 if outer else 0
        self.name = "body" if outer else "graph"
        self._graph = GraphProto()
        self._returnable: set[str] = set()
        self.output_names: set[str] = set()

    def add_input(
        self, name: str, declared: TypeProto, default: TensorProto | Literal | None = None
    ) -> Value:
        value = Value(name, declared)
        if default is not None:
            code = declared.tensor_type.elem_type
            tensor = default.to_tensor(code) if isinstance(default, Literal) else default
            found = Value.of_constant(name, tensor).type
            if reconcile(declared, found) is None:
                raise GraphError(
                    "type_mismatch", f"The default of {value} is {show_type(found)}: make them agree."
                )
            self.draft.keep(self.draft.add_constant(name, tensor))
        self._graph.input.add(name=name, type=_if_known(declared))
        if not declared.HasField("tensor_type"):  # an older Identity takes only tensors
            self._returnable.add(name)
        return value

    def add_node(
        self,
        operator: Operator,
        inputs: Sequence[Value | None],
        outputs: Sequence[str],
        attributes: Mapping[str, AttributeProto] | None,
        problems: Problems,
        *,
        name: str | None = None,
        strict: bool = True,
        doc: str | None = None,
    ) -> list[Value] | None:
        """Checks and adds a node, or reports all that is wrong with it and returns None.

        `attributes` is None when they had problems: the rest is still checked. A skipped output is named "".
        """
        before = len(problems.found)
        type_inference.check_counts(operator, inputs, outputs, problems)
        if len(inputs) not in operator.input_counts:
            return None
        inputs = self._settled(operator, inputs, problems)
        type_inference.check_types(operator, inputs, problems)
        if attributes is None or len(problems.found) > before:
            return None
        outputs = [output or self._skipped(operator, index) for index, output in enumerate(outputs)]
        node = NodeProto(
            op_type=operator.name,
            domain=operator.domain or None,
            name=name,
            doc_string=doc,
            input=[value.name if value else "" for value in inputs],
            output=outputs,
            attribute=attributes.values(),
        )
        try:
            types = type_inference.infer_outputs(operator, node, inputs, self.draft.catalogue.opsets)
            if self.draft.checks_sizes:
                check_choices(operator.domain, node)
                types = with_sizes(operator, node, inputs, types)
        except GraphError as error:
            if strict:
                problems.error(error.code, str(error))
                return None
            types = type_inference.constrained_outputs(operator, inputs, len(outputs))
        self.draft.count_node(operator, self.depth, problems)
        is_past = operator.domain == ML_DOMAIN or any(value.is_past_classical for value in inputs if value)
        values = [Value(*output, is_past_classical=is_past) for output in zip(outputs, types, strict=True)]
        self._append(operator, node, inputs, values)
        return values

    def _skipped(self, operator: Operator, position: int) -> str:
        """An output that the operator must have gets a name, even if nothing wants it."""
        may_be_absent = operator.output_at(position).optional or operator.attributes is None
        return "" if may_be_absent else self.draft.names.take("unused")

    def _settled(
        self, operator: Operator, inputs: Sequence[Value | None], problems: Problems
    ) -> list[Value | None]:
        settled = list(inputs)
        for position, datatype in literal_datatypes(operator, inputs).items():
            if literal := inputs[position]:
                settled[position] = Value(literal.name)  # of no known type, if it does not fit
                with problems.at("inputs", position).catching():
                    value = self._as_list(literal) if takes_list(operator, position) else literal
                    settled[position] = self.draft.settle(value, datatype)
        return settled

    def _as_list(self, value: Value) -> Value:
        if value.literal is None or value.literal.array.ndim:
            return value
        return self.draft.add_constant(self.draft.names.take(value.name), Literal(value.literal.array[None]))

    def _append(
        self, operator: Operator, node: NodeProto, inputs: Sequence[Value | None], outputs: list[Value]
    ) -> None:
        self._graph.node.append(node)
        self._returnable.update(node.output)
        for value in filter(None, inputs):
            self.draft.keep(value)
        if (operator.domain, operator.name) == ("", "Constant"):
            outputs[0].data = type_inference.constant_data(node)
        if (operator.domain, operator.name) == (ML_DOMAIN, "ZipMap"):
            outputs[0].remedy = f"use {node.input[0]!r}, the tensor before the ZipMap"
        if operator.name == "Identity" and inputs[0]:
            outputs[0].remedy = inputs[0].remedy
        if operator.declaration:  # nothing that reads the file later can infer these
            for value in outputs:
                if value.name and _if_known(value.type):
                    self._graph.value_info.add(name=value.name, type=value.type)

    def alias(self, value: Value, name: str, problems: Problems) -> Value:
        """The same value under another name."""
        if value.name == name:
            return value
        added = self.add_node(
            self.draft.catalogue.find("Identity", ""), [value], [name], {}, problems.pinned()
        )
        return added[0] if added else Value(name)

    def add_output(self, value: Value, problems: Problems, declared: TypeProto | None = None) -> None:
        """`declared` replaces the inferred type: see `declared_type`."""
        value = self.draft.settle(value)
        if self.outer and (value.name not in self._returnable or value.name in self.output_names):
            # The runtime refuses an outer value here, and overwrites a loop's counter in place.
            value = self.alias(value, self.draft.names.take(value.name), problems)
        if value.name in self.output_names:
            raise GraphError("duplicate_name", f"{value.name!r} is already an output: list it once.")
        self.draft.keep(value)
        self.output_names.add(value.name)
        self._graph.output.add(name=value.name, type=_if_known(declared or value.type))

    def remove_output(self, name: str) -> None:
        self.output_names.remove(name)
        self._graph.output.remove(next(port for port in self._graph.output if port.name == name))

    def to_graph(self) -> GraphProto:
        graph = GraphProto()
        graph.CopyFrom(self._graph)
        graph.name = self.name
        del graph.value_info[:]
        graph.value_info.extend(info for info in self._graph.value_info if info.name not in self.output_names)
        return graph


def declared_type(value: Value, declared: TypeProto) -> TypeProto:
    """The type of an output that states one, with the gaps filled from what was inferred."""
    agreed = reconcile(declared, value.type)
    if agreed is None and value.is_past_classical and type_string(declared) == type_string(value.type):
        # Such as [N] for a regressor's [N, 1], which runs, and which specs of format 1 may hold.
        return declared
    if agreed is None:
        message = f"The output is declared as {show_type(declared)}, but is {value}: correct the declaration."
        raise GraphError("type_mismatch", message)
    return agreed


def _if_known(found: TypeProto) -> TypeProto | None:
    return found if found.WhichOneof("value") else None
