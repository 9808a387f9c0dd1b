"""A model as tabular exports begin, with an oracle in NumPy, and an op to put after it."""

import numpy as np

from support.models import parse

WEIGHTS = np.float32([[1, 2], [3, 4], [5, 6]])


def dense(weights=WEIGHTS, last="Identity"):
    model = parse(
        f"""(float[N, 3] x) => (float[N, 2] y) {{
            scaled = ai.onnx.ml.Scaler<offset = [1.0], scale = [0.5]>(x)
            product = Gemm(scaled, w)
            y = {last}(product)
        }}""",
        w=np.ascontiguousarray(weights),
    )
    model.graph.node[1].name = "dense"
    return model


def reference(rows):
    return (np.asarray(rows, np.float64) - 1) * 0.5 @ WEIGHTS


def margin_op(amount, name="Margin"):
    """The source of an op that adds `amount`."""
    return f"""
import opserve_ops

@opserve_ops.op(inputs=["FP32"], outputs=[{{"like": 0}}], rowwise=True)
def {name}(x):
    return x + {amount}
"""
