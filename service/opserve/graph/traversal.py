"""Iterates over all of a model's nodes or tensors, including those in subgraphs, functions and attributes.

Runs in a worker or the user's process.
"""

from collections.abc import Iterable, Iterator

import onnx


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """The graphs in the node's own attributes, such as the branches of an If."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Each node, followed by the nodes of its subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    yield from nested_nodes(model.graph.node)
    for function in model.functions:
        yield from nested_nodes(function.node)


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and whatever its subgraphs read."""
    for each in nested_nodes([node]):
        yield from each.input
        yield from (port.name for graph in subgraphs(each) for port in graph.output)


def used_nodes(graph: onnx.GraphProto, tensors: Iterable[str] | None = None) -> list[onnx.NodeProto]:
    """Those that the tensors need, or by default the outputs, in the graph's order."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    wanted, used = list(tensors or (port.name for port in graph.output)), set()
    while wanted:
        if (index := makers.get(wanted.pop())) is not None and index not in used:
            used.add(index)
            wanted += names_read(graph.node[index])
    return [graph.node[index] for index in sorted(used)]


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor that the runtime may load."""
    yield from _held_tensors([model.graph])
    for function in model.functions:
        yield from _attribute_tensors(function.attribute_proto)
        for node in function.node:
            yield from _attribute_tensors(node.attribute)


def _attribute_tensors(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    # An attribute's declared type is not trusted: a file may fill any field.
    for attribute in attributes:
        for field, value in attribute.ListFields():
            if field.name in ("t", "g", "sparse_tensor"):
                yield from _held_tensors([value])
            elif field.name in ("tensors", "graphs", "sparse_tensors"):
                yield from _held_tensors(value)


def _held_tensors(
    holders: Iterable[onnx.TensorProto | onnx.SparseTensorProto | onnx.GraphProto],
) -> Iterator[onnx.TensorProto]:
    for holder in holders:
        if isinstance(holder, onnx.TensorProto):
            yield holder
        elif isinstance(holder, onnx.SparseTensorProto):
            yield from (holder.values, holder.indices)
        else:
            yield from holder.initializer
            yield from _held_tensors(holder.sparse_initializer)
            yield from _attribute_tensors(attribute for node in holder.node for attribute in node.attribute)
