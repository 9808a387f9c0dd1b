"""Serve with `--ops models/ops/cube.py`."""

import opserve_ops


@opserve_ops.op(inputs=["FP32"], outputs=[{"like": 0}], rowwise=True)
def Cube(x):
    """Raises each element to the third power."""
    return x**3
