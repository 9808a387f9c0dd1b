"""Models whose answers say which version they are, and traffic that checks it."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx

from support.models import parse
from support.servers import wait_for


def times(factor):
    return parse("(float[N, 2] x) => (float[N, 2] y) { y = Mul(x, k) }", k=np.float32([factor, factor]))


def times_with_data(factor, location):
    """The files of a `times` model that keeps its factor in external data."""
    model = times(factor)
    (weights,) = model.graph.initializer
    data = weights.raw_data
    onnx.external_data_helper.set_external_data(weights, location, offset=0, length=len(data))
    weights.ClearField("raw_data")
    return {"model.onnx": model.SerializeToString(), location: data}


def ask(server, name):
    """The version that answers and its factor, or else the status."""
    reply = server.post(name, {"x": [[1, 1]]})
    if reply.status_code != 200:
        return reply.status_code
    return reply.json()["version"], reply.json()["outputs"]["y"][0][0]


@contextlib.contextmanager
def traffic(server, name, callers=4):
    """Asks without pause, and gives the set of answers so far."""
    answers, done = set(), threading.Event()

    def keep_asking():
        while not done.is_set():
            answers.add(ask(server, name))

    with ThreadPoolExecutor(callers) as pool:
        running = [pool.submit(keep_asking) for _ in range(callers)]
        try:
            wait_for(lambda: answers)
            yield answers
        finally:
            done.set()
        for caller in running:
            caller.result()
