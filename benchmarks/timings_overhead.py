"""What sampling op timings costs, with a 95% interval. Exits with 1 unless all of that is under 2%.

    python benchmarks/timings_overhead.py [--models mlp minilm] [--control]

With --tracing, it is what OpenTelemetry costs: requests that their caller has not sampled, or else all of
them traced to a collector that is down, that hangs or that answers.

A server with sampling and one without do the same short bursts of work in turn, so that a machine whose speed
drifts treats both alike. Two processes never run equally fast, so each round has a new pair of servers, and
the interval is taken over the pairs.
"""

import math
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import stats

from harness.arrivals import burst, saturate
from harness.models import add_home_option, model_file, rows
from harness.requests import Traffic, new_id
from harness.samples import take_turns
from harness.servers import serving, traffic_for
from harness.targets import Figure, make_parser, show
from racing.launch import HOST, free_ports
from support.collector import collecting
from support.servers import Server

CONNECTIONS = {"mlp": 64, "minilm": 8}
# A shorter burst sees less of the drift, but leaves the servers idle for more of the time.
BURST_SECONDS = 0.1


def seconds_for(server: Server, traffic: Traffic, count: int, connections: int) -> float:
    outcomes = burst(server.url, traffic, count, connections)
    if outcomes.errors:
        sys.exit(f"{outcomes.errors} requests failed.")
    return outcomes.seconds


def variables(options: Namespace, stack: ExitStack) -> dict[str, dict[str, str]]:
    if not options.tracing:
        return {
            "on": {"OPSERVE_SAMPLE_TIMINGS": str(not options.control)},
            "off": {"OPSERVE_SAMPLE_TIMINGS": "false"},
        }
    collector = stack.enter_context(collecting())
    if options.tracing == "hanging":
        collector.is_answering.clear()
    url = f"http://{HOST}:{free_ports()[0]}" if options.tracing == "down" else collector.url
    return {"on": {} if options.control else {"OTEL_EXPORTER_OTLP_ENDPOINT": url}, "off": {}}


def with_parents(traffic: Traffic, flags: str) -> Traffic:
    return Traffic(
        replace(each, headers={**each.headers, "traceparent": f"00-{new_id()}-{new_id()[:16]}-{flags}"})
        for each in traffic.requests
    )


def one_pair(model: str, traffic: Traffic, turn: int, options: Namespace) -> tuple[float, float]:
    """The percentage by which sampling slows the work, and the share of the clock that the work took."""
    files, connections = {model: model_file(options.home, model)}, CONNECTIONS[model]
    with ExitStack() as stack:
        settings = variables(options, stack)
        servers = {
            side: stack.enter_context(serving(files, env=settings[side]))
            for side in sorted(settings, reverse=bool(turn % 2))
        }
        # This warms them up, and passes the first runs, which are all profiled.
        rate = max(saturate(each.url, traffic, connections, 1).sample().rate for each in servers.values())
        count = max(connections, round(rate * BURST_SECONDS))
        sides = {
            side: partial(seconds_for, each, traffic, count, connections) for side, each in servers.items()
        }
        # Sums and not medians, because the cost falls on the few bursts that hold a sampled run.
        on, off, began = 0.0, 0.0, time.monotonic()
        while (elapsed := time.monotonic() - began) < options.seconds:
            seconds = take_turns(sides, 2)
            on, off = on + sum(seconds["on"]), off + sum(seconds["off"])
        if not options.control and not servers["on"].http.get(f"/models/{model}/timings").json()["runs"]:
            sys.exit("No run was sampled.")
    return 100 * (on / off - 1), on / elapsed


def margin(values: np.ndarray) -> float:
    """Half of the 95% interval of their mean."""
    return float(stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / math.sqrt(len(values)))


def figures(options: Namespace) -> Iterator[Figure]:
    for model in options.models:
        traffic = traffic_for(model, rows(model))
        if options.tracing:
            traffic = with_parents(traffic, "00" if options.tracing == "unsampled" else "01")
        slowed, share = np.transpose(
            [one_pair(model, traffic, turn, options) for turn in range(options.rounds)]
        )
        # Samples are spaced by the clock, so a server that rests between bursts packs more into its work.
        of_clock = slowed * share
        detail = (
            f"{slowed.mean():.2f} +- {margin(slowed):.2f}% over {len(slowed)} pairs of servers, "
            f"or {of_clock.mean():.2f} +- {margin(of_clock):.2f}% of the clock"
        )
        top = float(slowed.mean()) + margin(slowed)
        what = f"tracing ({options.tracing})" if options.tracing else "sampled timings"
        yield Figure(f"{model}: cost of {what}, top of the interval", top, "under", 2, "%", detail)


if __name__ == "__main__":
    parser = make_parser(__doc__, rounds=10, seconds=8)
    add_home_option(parser)
    parser.add_argument(
        "--models", nargs="+", choices=CONNECTIONS, default=list(CONNECTIONS), help="default: all"
    )
    parser.add_argument("--control", action="store_true", help="sample on neither side, to see the noise")
    parser.add_argument("--tracing", choices=("unsampled", "down", "hanging", "answering"))
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("An interval needs at least 2 rounds.")
    sys.exit(show(figures(options)))
