"""What sampling op timings costs: throughput with it, as a ratio of throughput without.

    python benchmarks/timings_overhead.py MODEL_FOLDER [--models mlp minilm] [--rounds 30]

Two servers hold the same models and take turns under wrk, in alternating order, so that a machine
whose speed drifts treats both alike. Run it on an idle machine, and believe the interval.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.servers import Server

TOKENS = 32
SCRIPT = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.body = [=[{body}]=]
"""


def one_row(inputs):
    """A request body of ones. Free dimensions after the first are sequence lengths."""
    tensors = []
    for port in inputs:
        shape = [1, *(size if isinstance(size, int) and size > 0 else TOKENS for size in port["shape"][1:])]
        data = np.ones(math.prod(shape), int).tolist()
        tensors.append({"name": port["name"], "datatype": port["datatype"], "shape": shape, "data": data})
    return json.dumps({"inputs": tensors})


def rate(server, model, script, options):
    url = f"{server.url}/v2/models/{model}/infer"
    load = ["-t1", f"-c{options.connections}", f"-d{options.seconds}s", "--timeout=60s"]
    report = subprocess.run(
        ["wrk", *load, "-s", script, url], capture_output=True, text=True, check=True
    ).stdout
    if "Non-2xx" in report or "Socket errors" in report:
        sys.exit(f"Some requests failed:\n{report}")
    server.http.post(url, content=script.with_suffix(".json").read_bytes())  # waits for the queue to empty
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1])


def compare(servers, model, folder, options):
    body, script = folder / f"{model}.json", folder / f"{model}.lua"
    body.write_text(one_row(servers["on"].describe(model)["inputs"]))
    script.write_text(SCRIPT.format(body=body.read_text()))
    rates = {"on": [], "off": []}
    for turn in range(options.rounds + 1):
        for side in ("on", "off") if turn % 2 else ("off", "on"):
            rates[side].append(rate(servers[side], model, script, options))
    on, off = rates["on"][1:], rates["off"][1:]  # the first round warms up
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
            compare({"on": on, "off": off}, model, Path(folder), options)


if __name__ == "__main__":
    main()
