"""How the time to build a spec grows with its nodes, and what a build does to inference meanwhile.

    python benchmarks/specs.py [--nodes 1000 10000 100000]

Each spec is a chain of four kinds of node, written last to first so that it also has to be sorted.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np

from harness import ROOT
from support.servers import Server

STEPS = [
    {"op": "MatMul", "inputs": ["w"]},
    {"op": "Add", "inputs": [0.5]},
    {"op": "LeakyRelu", "inputs": [], "attributes": {"alpha": 0.1}},
    {"op": "AddVectors", "inputs": ["v0"]},
]
REQUEST = {"a": [[1, 2, 3]], "b": [[4, 5, 6]]}


def chain(length):
    nodes = []
    for position in reversed(range(length)):
        step = STEPS[position % len(STEPS)]
        nodes.append({**step, "inputs": [f"v{position}", *step["inputs"]], "outputs": [f"v{position + 1}"]})
    inputs = [{"name": "v0", "datatype": "FP32", "shape": ["N", 2]}]
    constants = {"w": [[0.1, 0.2], [0.3, 0.1]]}
    return json.dumps({"inputs": inputs, "constants": constants, "nodes": nodes, "outputs": [f"v{length}"]})


def seconds_of(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def build(server, text):
    reply = httpx.post(f"{server.url}/build", content=text, timeout=None)
    assert reply.is_success, reply.text


def latencies_until(server, finished):
    latencies = []
    while not finished():
        latencies.append(seconds_of(server.infer, "add_vectors", REQUEST))
    return np.array(latencies)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    sizes = parser.parse_args().nodes
    with tempfile.TemporaryDirectory() as folder, Server(folder, "--models", ROOT / "models") as server:
        build(server, chain(1))
        end = time.monotonic() + 2
        idle = np.median(latencies_until(server, lambda: time.monotonic() > end))
        print("  nodes  build (s)  a node (us)  median inference meanwhile, over idle  slowest (ms)")
        for size in sizes:
            text = chain(size)
            alone = seconds_of(build, server, text)
            with ThreadPoolExecutor() as pool:
                building = pool.submit(build, server, text)
                busy = latencies_until(server, building.done)
                building.result()
            slowdown, slowest = np.median(busy) / idle, busy.max() * 1e3
            print(f"{size:7}  {alone:9.2f}  {alone / size * 1e6:11.0f}  {slowdown:37.2f}  {slowest:12.1f}")


if __name__ == "__main__":
    main()
