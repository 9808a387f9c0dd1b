"""Lists a model's nodes and dimension names, subgraphs included. Runs in a worker or the user's process."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import FunctionProto, GraphProto, ModelProto, NodeProto


def bodies(model: "ModelProto") -> Iterator["GraphProto | FunctionProto"]:
    """The graph, the functions, and all their subgraphs."""
    waiting: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    while waiting:
        yield (body := waiting.pop())
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            waiting += [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_nodes(model: "ModelProto") -> Iterator["NodeProto"]:
    return (node for body in bodies(model) for node in body.node)


def dimension_names(model: "ModelProto") -> dict[str, tuple[str, ...]]:
    """For each value that the model describes, the names of its dimensions; "" where there is none."""
    return {
        value.name: tuple(dimension.dim_param for dimension in value.type.tensor_type.shape.dim)
        for body in bodies(model)
        for value in (*body.input, *body.output, *body.value_info)
        if not isinstance(value, str)  # a function's inputs and outputs are bare names
    }
