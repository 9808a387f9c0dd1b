"""Takes dynamic quantisation out of a model, since its one scale for a whole batch mixes rows.

The layers become FP32 ones with the same weights, which can then be quantised by row. Runs in a worker.
"""

import numpy as np
from onnx import NodeProto, helper

from opserve.codecs.values import Array
from opserve.optimize.editor import Editor, other_input

_MICROSOFT = "com.microsoft"


def rewrite(editor: Editor) -> bool:
    standard = [_restore(editor, node) for node in editor.nodes("ConvInteger", "MatMulInteger")]
    fused = [
        _restore_fused(editor, node)
        for node in editor.nodes("DynamicQuantizeMatMul", "MatMulIntegerToFloat", domain=_MICROSOFT)
    ]
    return any(standard + fused)


def _restore(editor: Editor, node: NodeProto) -> bool:
    """Cast(product of integers) * (the input's scale * the weights' scale)."""
    x, weights, x_zero, zero = _padded(node, 4)
    quantize, cast = editor.maker(x, "DynamicQuantizeLinear"), editor.only_reader(node.output[0], "Cast")
    rescale = cast and editor.only_reader(cast.output[0], "Mul")
    scales = cast and rescale and editor.maker(other_input(rescale, cast.output[0]), "Mul")
    if not (
        quantize
        and rescale
        and scales
        and quantize.output[1] in scales.input
        and x_zero == quantize.output[2]
    ):
        return False
    is_convolution = node.op_type == "ConvInteger"
    real = _dequantized(
        editor, weights, other_input(scales, quantize.output[1]), zero, by_first=is_convolution
    )
    if real is None:
        return False
    inputs = [quantize.input[0], editor.add_constant(f"{weights}/real", real)]
    restored = helper.make_node("Conv" if is_convolution else "MatMul", inputs, rescale.output, node.name)
    restored.attribute.extend(node.attribute)
    editor.replace(rescale, restored)
    return True


def _restore_fused(editor: Editor, node: NodeProto) -> bool:
    if node.op_type == "DynamicQuantizeMatMul":
        x, weights, scale, zero, bias = _padded(node, 5)
    else:
        quantized, weights, x_scale, scale, x_zero, zero, bias = _padded(node, 7)
        quantize = editor.maker(quantized, "DynamicQuantizeLinear")
        if quantize is None or list(quantize.output[1:]) != [x_scale, x_zero]:
            return False
        x = quantize.input[0]
    if (real := _dequantized(editor, weights, scale, zero, by_first=False)) is None:
        return False
    product = editor.new_name(f"{node.name}/product") if bias else node.output[0]
    multiply = helper.make_node(
        "MatMul", [x, editor.add_constant(f"{weights}/real", real)], [product], node.name
    )
    editor.replace(node, multiply, *([helper.make_node("Add", [product, bias], node.output)] if bias else []))
    return True


def _padded(node: NodeProto, count: int) -> list[str]:
    return [*node.input, *[""] * count][:count]


def _dequantized(editor: Editor, weights: str, scale: str, zero: str, *, by_first: bool) -> Array | None:
    """A scale for each channel follows the weights' last axis, or with `by_first` their first."""
    values, scales = editor.constant(weights), editor.constant(scale)
    zeros = editor.constant(zero) if zero else np.zeros(1)
    if values is None or scales is None or zeros is None:
        return None
    shape = (-1, *[1] * (values.ndim - 1)) if by_first else (-1,)
    if not {scales.size, zeros.size} <= {1, values.shape[0 if by_first else -1]}:
        return None
    return np.asarray((values.astype(np.float32) - zeros.reshape(shape)) * scales.reshape(shape), np.float32)
