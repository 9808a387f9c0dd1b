"""What sampling op timings costs: throughput with it, as a ratio of throughput without.

    python benchmarks/timings_overhead.py MODEL_FOLDER [--models mlp minilm] [--rounds 30]

Two servers hold the same models and take turns under wrk, in alternating order, so that a machine
whose speed drifts treats both alike. Run it on an idle machine, and believe the interval.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from harness.load import Request, take_turns
from harness.servers import sample
from support.servers import Server

TOKENS = 32


def one_row(inputs):
    """A request body of ones. Free dimensions after the first are sequence lengths."""
    tensors = []
    for port in inputs:
        shape = [1, *(size if isinstance(size, int) and size > 0 else TOKENS for size in port["shape"][1:])]
        data = np.ones(math.prod(shape), int).tolist()
        tensors.append({"name": port["name"], "datatype": port["datatype"], "shape": shape, "data": data})
    return json.dumps({"inputs": tensors})


def compare(servers, model, options):
    request = Request(f"/v2/models/{model}/infer", one_row(servers["on"].describe(model)["inputs"]).encode())
    load = partial(sample, requests=[request], connections=options.connections, seconds=options.seconds)
    samples = take_turns(
        {side: partial(load, server) for side, server in servers.items()}, options.rounds + 1
    )
    if errors := sum(each.errors for side in samples.values() for each in side):
        sys.exit(f"{errors} requests failed.")
    on, off = (
        [each.rate for each in samples[side][1:]] for side in ("on", "off")
    )  # the first round warms up
    ratios = [a / b for a, b in zip(on, off, strict=True)]
    margin = 2 * statistics.stdev(ratios) / math.sqrt(len(ratios))
    runs = servers["on"].http.get(f"/models/{model}/timings").json()["runs"]
    print(
        f"{model}: {statistics.mean(on):,.0f} requests a second with sampling ({runs} runs in the window) "
        f"and {statistics.mean(off):,.0f} without; ratio {statistics.mean(ratios):.3f} +- {margin:.3f} (95%)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a model folder, as for `opserve serve --models`")
    parser.add_argument("--models", nargs="+", default=["mlp", "minilm"])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seconds", type=int, default=2, help="of load on each server in each round")
    parser.add_argument("--connections", type=int, default=64)
    options = parser.parse_args()

    flags = ("--models", options.folder.resolve())
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder, *flags) as on,
        Server(folder, *flags, env={"OPSERVE_SAMPLE_TIMINGS": "false"}) as off,
    ):
        for model in options.models:
            compare({"on": on, "off": off}, model, options)


if __name__ == "__main__":
    main()
