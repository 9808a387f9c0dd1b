import pytest

from support.servers import Server

NAP = """
import time

import numpy as np

import opserve_ops


@opserve_ops.op(inputs=["FP32"], outputs=[{"like": 0}])
def Nap(x, *, ms: float = 1.0):
    "Sleeps, and adds the microseconds that it really slept to its input."
    if (x < 0).any():
        raise ValueError(f"{x} is negative")
    start = time.perf_counter()
    time.sleep(ms / 1000)
    return x + np.float32((time.perf_counter() - start) * 1e6)
"""


@pytest.fixture(scope="session")
def op_server(tmp_path_factory):
    """A server with kernels allowed, a full log, and an op that knows how long it took."""
    folder = tmp_path_factory.mktemp("timings")
    (folder / "nap.py").write_text(NAP)
    with Server(folder, "--ops", folder / "nap.py", "--allow-kernels", "--log-level", "debug") as running:
        yield running
