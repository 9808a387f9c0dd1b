"""Writes each Int8MatMul out in standard ops, which are faster on some processors. Runs in a worker."""

from onnx import NodeProto, helper, numpy_helper

from opserve.optimize.editor import Editor
from opserve.optimize.int8_products import OP
from opserve_ops import registry
from opserve_ops.declarations import OPSERVE_DOMAIN

_FIRST_OPSET_WITH_AXES_INPUT = 18


def rewrite(editor: Editor) -> bool:
    function = registry.declarations()[OPSERVE_DOMAIN, OP].portable()
    assert function is not None
    nodes = editor.nodes(OP, domain=OPSERVE_DOMAIN)
    for node in nodes:
        names = dict(zip((*function.input, *function.output), (*node.input, *node.output), strict=True))
        parts: list[NodeProto] = []
        for part in function.node:
            [output] = part.output
            if part.op_type == "Constant":
                names[output] = editor.add_constant(
                    f"{node.name}/{output}", numpy_helper.to_array(part.attribute[0].t)
                )
                continue
            names.setdefault(output, editor.new_name(f"{node.name}/{output}"))
            inputs = [names[name] for name in part.input]
            parts.append(helper.make_node(part.op_type, inputs, [names[output]], f"{node.name}/{output}"))
            parts[-1].attribute.extend(part.attribute)
            if part.op_type == "ReduceMax" and editor.opset < _FIRST_OPSET_WITH_AXES_INPUT:
                del parts[-1].input[1]
                parts[-1].attribute.append(helper.make_attribute("axes", [-1]))
        editor.replace(node, *parts)
    return bool(nodes)
