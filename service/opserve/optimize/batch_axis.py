"""Frees the first axis of an export that was fixed to one row. Runs in a worker.

For one row, the new graph computes what the old one did. Whether it keeps several rows apart is left to the
batching analysis and its probe.
"""

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from opserve.optimize.editor import Editor, attribute_of

_AXIS_NAME = "batch"


def rewrite(editor: Editor) -> bool:
    graph = editor.model.graph
    defaults = {tensor.name for tensor in graph.initializer}
    inputs = [port for port in graph.input if port.name not in defaults and port.type.tensor_type.shape.dim]
    if not inputs or not all(map(_has_one_row, inputs)):
        return False
    reshapes = [node for node in editor.nodes("Reshape") if editor.shape_of(node.input[1])]
    seen = next(editor.observe([node.output[0] for node in reshapes])) if reshapes else {}
    for node in reshapes:
        _free_reshape(editor, node, seen[node.output[0]].shape)
    for node in editor.nodes("Resize"):
        _free_resize(editor, node)
    for node in editor.nodes("Concat"):
        _free_concat(editor, node)
    ports = (*graph.input, *graph.output)
    name = _AXIS_NAME
    while any(dim.dim_param == name for port in ports for dim in port.type.tensor_type.shape.dim):
        name += "_"
    for port in filter(_has_one_row, (*inputs, *graph.output)):
        port.type.tensor_type.shape.dim[0].dim_param = name
    return True


def _has_one_row(port: ValueInfoProto) -> bool:
    return [dim.dim_value for dim in port.type.tensor_type.shape.dim[:1]] == [1]


def _free_reshape(editor: Editor, node: NodeProto, seen: tuple[int, ...]) -> None:
    """The batch is taken to lead, alone or as a factor of the first size."""
    target = editor.operand(node, 1)
    if target[0] <= 0:
        return
    if -1 not in target:
        target[0] = -1
    elif all(dim.dim_value for port in editor.model.graph.input for dim in port.type.tensor_type.shape.dim):
        target = [-1, *seen[1:]]
    elif target[0] == 1 and not attribute_of(node, "allowzero", 0):
        target[0] = 0
    node.input[1] = editor.add_constant(f"{node.name}/shape", np.array(target, np.int64))


def _free_resize(editor: Editor, node: NodeProto) -> None:
    sizes = editor.operand(node, 3)
    if sizes and sizes[0] == 1 and attribute_of(node, "axes") is None:
        added = _rows_and(editor, node, node.input[0], sizes[1:])
        node.input[3] = added[-1].output[0]
        editor.replace(node, *added, node)


def _free_concat(editor: Editor, node: NodeProto) -> None:
    """A constant that is joined to each row, such as a class token, is repeated for each."""
    computed = [name for name in node.input if editor.shape_of(name) is None]
    added = []
    for index, name in enumerate(node.input):
        shape = editor.shape_of(name) or ()
        if computed and shape[:1] == (1,) and attribute_of(node, "axis") % len(shape):
            added += _rows_and(editor, node, computed[0], shape[1:])
            node.input[index] = editor.new_name(f"{name}/repeated")
            added.append(helper.make_node("Expand", [name, added[-1].output[0]], [node.input[index]]))
    editor.replace(node, *added, node)


def _rows_and(editor: Editor, node: NodeProto, like: str, rest: tuple[int, ...]) -> list[NodeProto]:
    """Nodes that compute a shape with as many rows as `like` has."""
    shape, rows, result = (editor.new_name(f"{node.name}/{part}") for part in ("shape", "rows", "sizes"))
    first, tail = (editor.add_constant(f"{result}/part", np.array(part, np.int64)) for part in ([0], rest))
    return [
        helper.make_node("Shape", [like], [shape]),
        helper.make_node("Gather", [shape, first], [rows]),
        helper.make_node("Concat", [rows, tail], [result], axis=0),
    ]
