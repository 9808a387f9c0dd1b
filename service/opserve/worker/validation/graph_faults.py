"""Finds in a worker the faults that the runtime loads without a word: wrong sizes, and unused nodes."""

from collections.abc import Iterator, Sequence

import onnx

from opserve.errors import Problem
from opserve.graph.catalogue import Catalogue
from opserve.graph.operators import ML_DOMAIN
from opserve.graph.outline import outline
from opserve.graph.problems import GraphError, count
from opserve.graph.sizes import with_sizes
from opserve.graph.spec.export import without_functions
from opserve.graph.traversal import all_nodes, subgraphs, used_nodes
from opserve.graph.type_inference import constant_data, infer_outputs
from opserve.graph.values import Value
from opserve.worker.validation.op_support import read_opsets

_MOST_WARNINGS = 20


def size_warnings(model: onnx.ModelProto, trial_warnings: Sequence[Problem]) -> list[Problem]:
    """A model is said to fail on every input only if its sizes show that, and its trial run failed too."""
    failure = next((problem for problem in trial_warnings if problem.code == "trial_failed"), None)
    if failure is None and all(node.domain != ML_DOMAIN for node in all_nodes(model)):
        return []
    warnings = []
    for node, fault in _size_faults(model):
        if failure and (fault.code == "shape_mismatch" or failure.node == node.name):
            message = f"The model fails on every input, at node '{node.name}'. {fault}"
            warnings.append(Problem("warning", "cannot_run", message, node.name, node.op_type))
        elif fault.code == "attribute_size":
            message = f"Node '{node.name}' is likely to give wrong answers. {fault}"
            warnings.append(Problem("warning", "attribute_size", message, node.name, node.op_type))
    return warnings[:_MOST_WARNINGS]


def unused_node_warnings(graph: onnx.GraphProto) -> list[Problem]:
    used = {tuple(node.output) for node in used_nodes(graph)}
    # Exporters leave constants behind, which is no sign of a mistake.
    unused = [node for node in graph.node if tuple(node.output) not in used and node.op_type != "Constant"]
    if not unused:
        return []
    first, others = unused[0], f", like {count(len(unused) - 1, 'other node')}" if unused[1:] else ""
    message = (
        f"Node '{first.name}' ({first.op_type}) reaches no output{others}: "
        "check that the next node reads the right value, or remove it."
    )
    return [Problem("warning", "unused_node", message, first.name, first.op_type)]


def _size_faults(model: onnx.ModelProto) -> Iterator[tuple[onnx.NodeProto, GraphError]]:
    """Follows shapes from the inputs alone, since those that a file declares further on may be wrong."""
    if model.functions:
        model = without_functions(outline(model, "-"))
    catalogue = Catalogue(read_opsets(model.opset_import))
    values = {tensor.name: _constant(tensor) for tensor in model.graph.initializer}
    values |= {port.name: Value(port.name, port.type) for port in model.graph.input}
    for node in model.graph.node:
        inputs = [values.get(name) or Value(name) if name else None for name in node.input]
        try:
            operator = catalogue.find(node.op_type, node.domain)
            if any(subgraphs(node)) or not all(value.type.WhichOneof("value") for value in inputs if value):
                continue
            inferred = infer_outputs(operator, node, inputs, catalogue.opsets)
            try:
                types = with_sizes(operator, node, inputs, inferred)
            except GraphError as fault:
                if fault.code != "attribute_size":
                    raise
                yield node, fault  # such a node may well run, so later ones are still checked
                types = with_sizes(operator, node, inputs, inferred, checks_attributes=False)
        except GraphError as fault:
            yield node, fault
            continue
        values |= {name: Value(name, found) for name, found in zip(node.output, types, strict=False)}
        if (operator.domain, operator.name) == ("", "Constant"):
            data = constant_data(node)
            values[node.output[0]].data = None if data is None else _constant(data).data


def _constant(tensor: onnx.TensorProto) -> Value:
    value = Value.of_constant(tensor.name, tensor)
    return Value(value.name, value.type) if tensor.data_location == onnx.TensorProto.EXTERNAL else value
