"""Python ops, well and badly behaved, that the tests' server loads with --ops."""

from __future__ import annotations

import sys
import time

import numpy as np

from opserve_ops import op

SAME = {"inputs": ["FP32"], "outputs": [{"like": 0}]}


@op(**SAME, rowwise=True)
def Root(x):
    time.sleep(0.01)  # so that requests pile up and are merged
    if (x < 0).any():
        raise ValueError("negative input")
    return np.sqrt(x)


@op(**SAME)
def Misbehave(x, *, how: str):
    """Only for a first element of 13."""
    if x.size == 0 or x.flat[0] != 13:
        return x
    if how == "write":
        x[0] = 0
    if how == "exit":
        sys.exit(3)
    if how == "file":
        open("/no/such/folder/weights.bin").close()  # noqa: PTH123
    return {"doubles": x.astype("f8"), "list": [1.0], "none": None, "short": x[1:], "two": (x, x)}.get(how, x)


@op(**SAME)
class Previous:
    """Answers with the input of the call before, which it holds only as raw memory."""

    kept = None

    def __call__(self, x):
        before, self.kept = self.kept, memoryview(x)
        return np.asarray(before) if before and before.shape == x.shape else x


@op(
    inputs=[{"datatype": ["FP32", "FP64"], "shape": ["N", 4]}],
    outputs=[{"like": 0, "shape": ["N", "4 * times"]}],
    rowwise=True,
)
def Widen(x, *, times=2):
    return np.tile(x, times)


@op(
    inputs=["BYTES"],
    outputs=[{"datatype": "BYTES", "shape": [None]}, {"datatype": "INT64", "shape": [None]}],
)
def CountWords(texts):
    return np.unique(" ".join(texts.flat).split(), return_counts=True)


def _halve_last_axis(shape):
    if isinstance(shape[-1], int) and shape[-1] % 2:
        raise ValueError("the last axis must be even")
    return [(*shape[:-1], shape[-1] // 2 if isinstance(shape[-1], int) else None)]


@op(inputs=["FP32"], outputs=["FP32"], setup=_halve_last_axis, domain="com.example")
def Evens(x):
    return x[..., ::2]


@op(inputs=[["BF16", "FP16"]], outputs=[{"like": 0}])
class Shift:
    def __init__(self, *, by: float):
        if by == 0:
            raise ValueError("by must not be 0")
        self.by = by

    def __call__(self, x):
        return x + x.dtype.type(self.by)
