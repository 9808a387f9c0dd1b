"""What sampling op timings costs, with a 95% interval. Exits with 1 unless all of that is under 2%.

    python benchmarks/timings_overhead.py [--models mlp minilm] [--control]

A server with sampling and one without do the same short bursts of work in turn, so that a machine whose speed
drifts treats both alike. Two processes never run equally fast, so the pair is replaced several times.
"""

import math
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
from scipy import stats

from harness.arrivals import burst
from harness.models import add_home_option, model_file, rows
from harness.requests import Traffic
from harness.samples import take_turns
from harness.servers import sample, serving, traffic_for
from harness.targets import Figure, make_parser, show
from support.servers import Server

# Requests in a burst, and the connections that carry them. A shorter burst sees less of the drift.
BURSTS = {"mlp": (512, 64), "minilm": (8, 8)}


def seconds_for(server: Server, traffic: Traffic, model: str) -> float:
    outcomes = burst(server.url, traffic, *BURSTS[model])
    if outcomes.errors:
        sys.exit(f"{outcomes.errors} requests failed.")
    return outcomes.seconds


def one_pair(model: str, turn: int, options: Namespace) -> np.ndarray:
    """A row for each burst: the seconds with sampling, and without."""
    traffic = traffic_for(model, rows(model, 1024))
    settings = {"on": "false" if options.control else "true", "off": "false"}
    with ExitStack() as stack:
        servers = {}
        for side in sorted(settings, reverse=bool(turn % 2)):
            files, env = {model: model_file(options.home, model)}, {"OPSERVE_SAMPLE_TIMINGS": settings[side]}
            servers[side] = stack.enter_context(serving(files, env=env))
            sample(
                servers[side], traffic, BURSTS[model][1], 1
            )  # warms up, and passes the first runs' profiles
        sides = {side: partial(seconds_for, server, traffic, model) for side, server in servers.items()}
        found, deadline = [], time.monotonic() + options.seconds
        while time.monotonic() < deadline:
            seconds = take_turns(sides, 2)
            found += zip(seconds["on"], seconds["off"], strict=True)
        if not options.control and not servers["on"].http.get(f"/models/{model}/timings").json()["runs"]:
            sys.exit("No run was sampled.")
    return np.array(found)


def margin(values: np.ndarray) -> float:
    """Half of the 95% interval of their mean."""
    return float(stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / math.sqrt(len(values)))


def figures(options: Namespace) -> Iterator[Figure]:
    for model in options.models:
        pairs = [one_pair(model, turn, options) for turn in range(options.rounds)]
        # Means and not medians, because the cost falls on the few bursts that hold a sampled run.
        costs = [100 * (on - off) / off.mean() for on, off in (pair.T for pair in pairs)]
        bursts = np.concatenate(costs)
        cost, spread = float(bursts.mean()), margin(bursts)
        means = ", ".join(f"{each.mean():.1f}" for each in costs)
        detail = (
            f"{cost:.2f} +- {spread:.2f}% over {len(bursts)} pairs of bursts; by pair of servers: {means}"
        )
        yield Figure(
            f"{model}: cost of sampled timings, top of the interval", cost + spread, "under", 2, "%", detail
        )


if __name__ == "__main__":
    parser = make_parser(__doc__, rounds=4, seconds=15)
    add_home_option(parser)
    parser.add_argument("--models", nargs="+", choices=BURSTS, default=list(BURSTS), help="default: all")
    parser.add_argument("--control", action="store_true", help="sample on neither side, to see the noise")
    sys.exit(show(figures(parser.parse_args())))
