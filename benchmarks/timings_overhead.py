"""What sampling op timings costs: throughput with it, as a ratio of throughput without.

    python benchmarks/timings_overhead.py [--models mlp minilm] [--rounds 30]

Two servers hold the same models and take turns under wrk, in alternating order, so that a machine
whose speed drifts treats both alike. Run it on an idle machine, and believe the interval.
"""

import math
import statistics
import sys
import tempfile
from functools import partial

from harness.load import inference, take_turns
from harness.models import add_home_option, model_file, one_row
from harness.servers import sample
from harness.targets import make_parser
from support.servers import Server


def compare(servers, model, options):
    for server in servers.values():
        server.upload(model, model_file(options.home, model).read_bytes())
    request = inference(model, one_row(model))
    load = partial(sample, requests=[request], connections=options.connections, seconds=options.seconds)
    samples = take_turns(
        {side: partial(load, server) for side, server in servers.items()}, options.rounds + 1
    )
    if errors := sum(each.errors for side in samples.values() for each in side):
        sys.exit(f"{errors} requests failed.")
    on, off = ([each.rate for each in samples[side][1:]] for side in ("on", "off"))  # after a warm-up
    ratios = [a / b for a, b in zip(on, off, strict=True)]
    margin = 2 * statistics.stdev(ratios) / math.sqrt(len(ratios))
    runs = servers["on"].http.get(f"/models/{model}/timings").json()["runs"]
    print(
        f"{model}: {statistics.mean(on):,.0f} requests a second with sampling ({runs} runs in the window) "
        f"and {statistics.mean(off):,.0f} without; ratio {statistics.mean(ratios):.3f} +- {margin:.3f} (95%)"
    )


def main():
    parser = make_parser(__doc__, rounds=30, seconds=2)
    add_home_option(parser)
    parser.add_argument("--models", nargs="+", choices=["mlp", "minilm", "image"], default=["mlp", "minilm"])
    parser.add_argument("--connections", type=int, default=64)
    options = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as other_folder,
        Server(folder) as on,
        Server(other_folder, env={"OPSERVE_SAMPLE_TIMINGS": "false"}) as off,
    ):
        for model in options.models:
            compare({"on": on, "off": off}, model, options)


if __name__ == "__main__":
    main()
