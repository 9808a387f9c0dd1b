"""Python ops that misbehave on request, for `--ops`. A server loads this file; tests need only its path."""

import os
import time
from pathlib import Path

import numpy as np

import opserve_ops

ABORT, RAISE, HANG, HOLD = 1e6, 2e6, 3e6, 4e6


@opserve_ops.op(inputs=["FP32"], outputs=[{"like": 0}], rowwise=True)
def Obey(x):
    """Doubles its input, unless that holds one of the orders above. HOLD waits for the file `go`."""
    if (x == ABORT).any():
        os.abort()
    if (x == RAISE).any():
        raise ValueError("as ordered")
    if (x == HANG).any():
        time.sleep(3600)
    if (x == HOLD).any():
        Path("holding").touch()
        while not Path("go").exists():
            time.sleep(0.005)
    return 2 * x


@opserve_ops.op(inputs=["FP32"], outputs=[{"like": 0}], rowwise=True)
def MixesAlways(x):
    return x - x.mean(axis=0)


@opserve_ops.op(inputs=["FP32"], outputs=[{"like": 0}], rowwise=True)
def MixesRarely(x):
    """Only on values that no probe makes up."""
    return x + x.sum() if ((x > 1e5) & (x < 1e6)).any() else x


@opserve_ops.op(inputs=["FP32"], outputs=[{"like": 0}], rowwise=True)
def LeaksNaN(x):
    """As an interpolation that gives the next row no weight."""
    return x + 0 * np.concatenate([x[1:], x[-1:]])


@opserve_ops.op(inputs=["FP32"], outputs=[{"like": 0}], rowwise=True)
def LeaksInfinity(x):
    return np.zeros_like(x) if np.isinf(x).any() else x


@opserve_ops.op(inputs=["FP32"], outputs=[{"like": 0}], rowwise=True)
def LeaksExtremes(x):
    """The shift cancels, unless it is so large that the sum loses the value."""
    shift = np.abs(x[np.isfinite(x)]).max(initial=0).astype(np.float64)
    return (x.astype(np.float64) + shift - shift).astype(x.dtype)


@opserve_ops.op(inputs=["FP32"], outputs=[{"like": 0}], rowwise=True)
def RefusesNaN(x):
    return np.asarray_chkfinite(x)


@opserve_ops.op(inputs=["FP32"], outputs=[{"like": 0}], rowwise=True)
def Dawdle(x):
    """Passes its input on, slowly if that holds HANG. A chain of these is a long run that can be stopped."""
    time.sleep(0.2 * (x == HANG).any())
    return x


@opserve_ops.op(inputs=["FP32"], outputs=[{"like": 0}], rowwise=True)
def DiesWhenMerged(x):
    if len(x) > 1:
        time.sleep(0.3)  # for the next request to arrive
        os.abort()
    return 2 * x


@opserve_ops.op(inputs=["FP32"], outputs=[{"like": 0}], rowwise=True)
def Sleeps(x):
    """For 0.2 s whatever its input, so that a test knows the least that a run takes."""
    time.sleep(0.2)
    return 2 * x
