"""Each compiled op beside its standard-op form in one runtime, and the overhead of Python and OpenCL ops.

Run `python benchmarks/ops.py [--threads N]`. It exits with 1 if a target is missed.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import argparse
import sys
import time

import numpy as np
import onnxruntime
from onnx import helper

import opserve_ops
from opserve_ops import registry
from opserve_ops.compiled import vector_instructions
from opserve_ops.kernels import KERNEL_DOMAIN, write_kernels

ROUNDS = 101
ROUND_SECONDS = 0.001
# An op's overhead is what this many more nodes add to a run, each with nothing to do.
CHAIN = 10
COPY_KERNEL = {
    "source": "__kernel void copy(__global const float* x, __global float* y)"
    "{ y[get_global_id(0)] = x[get_global_id(0)]; }",
    "args": [{"input": 0}, {"output": 0}],
    "outputs": [{"like": 0}],
}

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def tokens(rows, length, width):
    mask = np.arange(length) < rng.integers(length // 2, length + 1, (rows, 1))
    return [floats(rows, length, width), mask.astype(np.int64)]


def pixels(*shape):
    return [rng.integers(0, 256, shape, np.uint8)]


# The op, the least speed-up that it must give, its attributes and its inputs.
CASES = [
    ("AddVectors", 1.0, {}, [floats(1, 384), floats(1, 384)]),
    ("AddVectors", 1.0, {}, [floats(512, 768), floats(512, 768)]),
    ("MeanPool", 2.5, {"normalize": 1}, tokens(1, 32, 384)),
    ("MeanPool", 2.5, {"normalize": 1}, tokens(32, 256, 384)),
    ("ImageNormalize", 2.0, {}, pixels(1, 224, 224, 3)),
    ("ImageNormalize", 2.0, {}, pixels(32, 224, 224, 3)),
    ("SoftmaxTopK", 1.0, {"k": 5}, [floats(1, 1000)]),
    ("SoftmaxTopK", 1.0, {"k": 50}, [floats(32, 50257)]),
]


@opserve_ops.op(inputs=["FP32"], outputs=[{"like": 0}])
def Unchanged(x):
    return x


def make_run(nodes, feeds, outputs, threads, kernels=None):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    graph = helper.make_graph(
        nodes, "case", inputs, [helper.make_empty_tensor_value_info(o) for o in outputs]
    )
    opsets = {"": 21, **{node.domain: 1 for node in nodes if node.domain}}
    imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
    model = helper.make_model(graph, ir_version=10, opset_imports=imports)
    write_kernels(model, kernels or {})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # as the server has it
    registry.register(options, model)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(outputs, feeds)


def microseconds(run, calls):
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls * 1e6


def race(*runs):
    """The best round of each. They take turns, in rounds short enough that some go undisturbed."""
    for run in runs:
        microseconds(run, 3)
    calls = max(1, int(ROUND_SECONDS * 1e6 / microseconds(runs[0], 3)))
    rounds = [[microseconds(run, calls) for run in runs] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def compare_compiled(name, target, attributes, arrays, threads):
    standard = registry.declarations()["ai.opserve", name].portable(attributes)
    feeds, outputs = dict(zip(standard.input, arrays, strict=True)), list(standard.output)
    node = helper.make_node(name, list(feeds), outputs, domain="ai.opserve", **attributes)
    theirs, ours = race(*(make_run(nodes, feeds, outputs, threads) for nodes in (standard.node, [node])))
    shape = "x".join(map(str, arrays[0].shape))
    print(f"| {name} | {shape} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f} | {target} |")
    return theirs / ours >= target


def measure_overhead(title, name, domain, limit, threads):
    def chain(length):
        nodes = [helper.make_node(name, [f"x{i}"], [f"x{i + 1}"], domain=domain) for i in range(length)]
        return make_run(nodes, {"x0": floats(1, 9)}, [f"x{length}"], threads, {"Copy": COPY_KERNEL})

    long, short = race(chain(1 + CHAIN), chain(1))
    overhead = (long - short) / CHAIN
    print(f"| {title} | {overhead:.1f} | {limit} |")
    return overhead < limit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    threads = parser.parse_args().threads
    registry.load_sources(["__main__"])
    print(f"ONNX Runtime {onnxruntime.__version__}, {vector_instructions()}, {threads} thread(s)\n")
    print("| Op | Input | Standard ops, us | Compiled, us | Speed-up | Target |\n|---|---|---|---|---|---|")
    met = [compare_compiled(*case, threads) for case in CASES]
    print("\n| Back end | Overhead a call, us | Limit |\n|---|---|---|")
    met.append(measure_overhead("Python", "Unchanged", "user", 20, threads))
    met.append(measure_overhead("OpenCL", "Copy", KERNEL_DOMAIN, 100, threads))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
