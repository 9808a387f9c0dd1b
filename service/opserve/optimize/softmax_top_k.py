"""Replaces a Softmax that only a TopK reads with SoftmaxTopK. Runs in a worker."""

import numpy as np
from onnx import helper

from opserve.optimize.editor import Editor, attribute_of
from opserve_ops.declarations import OPSERVE_DOMAIN

_FIRST_OPSET_WITH_LAST_AXIS = 13


def rewrite(editor: Editor) -> bool:
    changed = False
    for softmax in editor.nodes("Softmax"):
        top = editor.only_reader(softmax.output[0], "TopK")
        k = top and editor.operand(top, 1, "k")
        if not (top and k and attribute_of(top, "largest", 1) and attribute_of(top, "sorted", 1)):
            continue
        logits = next(editor.observe(softmax.input))[softmax.input[0]]
        default_axis = -1 if editor.opset >= _FIRST_OPSET_WITH_LAST_AXIS else 1
        axes = {attribute_of(softmax, "axis", default_axis), attribute_of(top, "axis", -1)}
        if logits.dtype == np.float32 and logits.ndim > 1 and axes <= {-1, logits.ndim - 1}:
            count = int(np.ravel(k)[0])
            fused = helper.make_node(
                "SoftmaxTopK", softmax.input, top.output, top.name, None, OPSERVE_DOMAIN, k=count
            )
            editor.replace(top, fused)
            changed = True
    return changed
