"""Finds and replaces nodes in a model's main graph, for the rewrites. Runs in a worker."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, external_data_helper, helper, numpy_helper

from opserve.codecs.values import Array, Values
from opserve.graph.operators import canonical_domain
from opserve.graph.traversal import all_nodes, names_read, used_nodes

# Gives the named tensors of the unedited model, for one example after another.
Observe = Callable[[Collection[str]], Iterator[Values]]


class Editor:
    """Edits a copy of `model`, whose nodes are sorted and whose external data lies in `folder`.

    Questions are answered for the graph as it was, until `finish` puts the replacements in.
    """

    def __init__(self, model: onnx.ModelProto, folder: Path, observe: Observe) -> None:
        self.model = onnx.ModelProto()
        self.model.CopyFrom(model)
        self.folder, self.observe = folder, observe
        self._replacements: dict[str, list[NodeProto]] = {}  # by the first output of the node that goes
        self._index()

    @property
    def opset(self) -> int:
        return next(
            (entry.version for entry in self.model.opset_import if not canonical_domain(entry.domain)), 0
        )

    def nodes(self, *ops: str, domain: str = "") -> list[NodeProto]:
        return [node for node in self.model.graph.node if _is(node, ops, domain)]

    def maker(self, tensor: str, *ops: str) -> NodeProto | None:
        """The node that gives the tensor, if it is one of these standard ops."""
        node = self._makers.get(tensor)
        return node if node and _is(node, ops, "") else None

    def readers(self, tensor: str, *ops: str) -> list[NodeProto]:
        return [node for node in self._readers.get(tensor, ()) if _is(node, ops, "")]

    def only_reader(self, tensor: str, *ops: str) -> NodeProto | None:
        """The node that may swallow the tensor, since nothing else needs that."""
        is_private = tensor not in self._outputs and len(self._readers.get(tensor, ())) == 1
        return next(iter(self.readers(tensor, *ops)), None) if is_private else None

    def shape_of(self, constant: str) -> tuple[int, ...] | None:
        """None for a tensor that is no constant. It reads no weights."""
        return tuple(self._constants[constant].dims) if constant in self._constants else None

    def constant(self, tensor: str) -> Array | None:
        if tensor not in self._constants:
            return None
        copy = onnx.TensorProto()
        copy.CopyFrom(self._constants[tensor])  # reading external data puts it into the tensor
        return numpy_helper.to_array(copy, str(self.folder))

    def operand(self, node: NodeProto, index: int, attribute: str = "", default: Any = None) -> Any:
        """A constant input, or the attribute that it replaced in a later opset. None if it is computed."""
        if index < len(node.input) and node.input[index]:
            value = self.constant(node.input[index])
            return None if value is None else value.tolist()
        return attribute_of(node, attribute, default)

    def load(self, constants: Collection[str]) -> None:
        """Brings their external data into the model, for tools that look nowhere else."""
        for tensor in self.model.graph.initializer:
            if tensor.name in constants and external_data_helper.uses_external_data(tensor):
                external_data_helper.load_external_data_for_tensor(tensor, str(self.folder))
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")

    def new_name(self, hint: str) -> str:
        while hint in self._taken:
            hint += "_"
        self._taken.add(hint)
        return hint

    def add_constant(self, hint: str, value: Array) -> str:
        name = self.new_name(hint)
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def replace(self, old: NodeProto, *new: NodeProto) -> None:
        """The new nodes must give those outputs of the old one that are still read."""
        self._replacements[old.output[0]] = list(new)

    def adopt(self, model: onnx.ModelProto) -> None:
        """Goes on with what another tool has made of the model, with all that callers see put back."""
        for field in ("input", "output"):
            declared = {port.name: port for port in getattr(self.model.graph, field)}
            for port in getattr(model.graph, field):
                port.CopyFrom(declared.get(port.name, port))
        model.producer_name, model.producer_version = self.model.producer_name, self.model.producer_version
        del model.metadata_props[:]
        model.metadata_props.extend(self.model.metadata_props)
        self.model = model
        self._index()

    def finish(self) -> onnx.ModelProto:
        """Makes the replacements, and removes what no output needs any more."""
        graph = self.model.graph
        _assign(graph.node, [n for old in graph.node for n in self._replacements.get(old.output[0], [old])])
        _assign(graph.node, used_nodes(graph))
        needed = {name for node in graph.node for name in names_read(node)}
        needed |= {port.name for port in (*graph.input, *graph.output)}
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in needed:
                del graph.initializer[index]
        del graph.value_info[:]  # the runtime infers these again, and would trust a stale one
        self._import_used_domains()
        self._replacements.clear()
        self._index()
        return self.model

    def _import_used_domains(self) -> None:
        known = {canonical_domain(entry.domain): entry.version for entry in self.model.opset_import}
        used = {"", *(canonical_domain(node.domain) for node in all_nodes(self.model))}
        imports = [helper.make_opsetid(domain, known.get(domain, 1)) for domain in sorted(used)]
        _assign(self.model.opset_import, imports)

    def _index(self) -> None:
        graph = self.model.graph
        self._makers = {name: node for node in graph.node for name in node.output if name}
        self._readers = defaultdict(list)
        for node in graph.node:
            for name in set(names_read(node)):
                self._readers[name].append(node)
        self._outputs = {port.name for port in graph.output}
        inputs = {port.name for port in graph.input}  # a request may override such an initializer
        self._constants = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in inputs}
        self._taken = {*inputs, *self._constants, *(name for n in all_nodes(self.model) for name in n.output)}


def attribute_of(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def other_input(node: NodeProto, known: str) -> str:
    """Of a node with two."""
    return node.input[1] if node.input[0] == known else node.input[0]


def _is(node: NodeProto, ops: Collection[str], domain: str) -> bool:
    return node.op_type in ops and canonical_domain(node.domain) == domain


def _assign(field: Any, members: Sequence[Any]) -> None:
    copies = [type(member).FromString(member.SerializeToString()) for member in members]
    del field[:]
    field.extend(copies)
