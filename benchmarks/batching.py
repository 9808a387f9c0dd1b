"""What batching gains and costs, and what a flood of requests does. Exits with 1 if a target is missed.

python benchmarks/batching.py [--parts mlp minilm overload]
"""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness.load import inference, medians, wrk
from harness.models import Feed, add_home_option, model_file, one_row, tokens
from harness.processes import pss_mb
from harness.servers import sample, serving
from harness.targets import Figure, make_parser, no_errors, ratio, run_parts

OVERLOAD = 10
# Connections beyond those that a full queue holds. They are refused, pause and try again.
REFUSED_CONNECTIONS = 512


def on_against_off(name: str, feeds: Sequence[Feed], gain: float, options: Namespace) -> Iterator[Figure]:
    """One server holds the model twice: as "on" with its defaults, and as "off"."""
    file = model_file(options.home, name)
    with serving({"on": file, "off": file}) as server:
        server.http.patch("/models/off/settings", json={"batching": "off"}).raise_for_status()
        requests = {side: [inference(side, feed) for feed in feeds] for side in ("on", "off")}
        for side in requests:
            sample(server, requests[side], 64, 1)  # warms up
        if not (verdict := server.describe("on")["batching"])["enabled"]:
            sys.exit(f"{name} is not batched: {verdict['reason']}")
        errors = 0
        for connections, target in ((64, gain), (1, 0.95)):
            sides = {
                side: partial(sample, server, requests[side], connections, options.seconds)
                for side in requests
            }
            on, off = medians(sides, options.rounds).values()
            errors += on.errors + off.errors
            label = f"{name} at {connections}: rate with batching, against without"
            detail = f"{on.rate:,.0f} and {off.rate:,.0f} a second"
            yield Figure(label, ratio(on.rate, off.rate), "at least", target, detail=detail)
        yield no_errors(name, errors)


def mlp(options: Namespace) -> Iterator[Figure]:
    return on_against_off("mlp", [one_row("mlp")], 2, options)


def minilm(options: Namespace) -> Iterator[Figure]:
    return on_against_off("minilm", [tokens(length, seed=length) for length in range(8, 65)], 1.15, options)


def overload(options: Namespace) -> Iterator[Figure]:
    """Floods MiniLM twice: first alone, and then while one caller uses the MLP."""
    flooded, other = [inference("minilm", one_row("minilm"))], [inference("mlp", one_row("mlp"))]
    seconds = 4 * options.seconds
    with (
        serving({name: model_file(options.home, name) for name in ("minilm", "mlp")}) as server,
        ThreadPoolExecutor(1) as background,
    ):
        sample(server, flooded, 64, 1)  # warms up
        calm = {
            "peak": partial(sample, server, flooded, 64, options.seconds),
            "other": partial(sample, server, other, 1, options.seconds),
        }
        peak, other_alone = medians(calm, options.rounds).values()
        connections = server.describe("minilm")["settings"]["max_queue"] + REFUSED_CONNECTIONS
        # A little short, because refusals take time too.
        pause_ms = round(900 * REFUSED_CONNECTIONS / (OVERLOAD * peak.rate))
        start_flood = partial(background.submit, wrk, server.url, flooded, connections, pause_ms=pause_ms)

        flood = start_flood(seconds)
        time.sleep(0.3 * seconds)
        early = pss_mb(server.process.pid)
        time.sleep(0.6 * seconds)
        late = pss_mb(server.process.pid)
        completed, refused = flood.result().rate, flood.result().errors / seconds

        flood = start_flood(2 * options.seconds + 1)
        time.sleep(options.seconds)  # the queue fills
        beside = wrk(server.url, other, 1, options.seconds)
        flood.result()

    yield Figure(
        "overload: offered, against the peak", (completed + refused) / peak.rate, "at least", OVERLOAD
    )
    detail = f"{completed:,.0f} and {peak.rate:,.0f} a second"
    yield Figure(
        "overload: completed, against the peak", completed / peak.rate, "at least", 0.8, detail=detail
    )
    detail = f"{late:.0f} and {early:.0f} MB"
    yield Figure("overload: memory late, against early", late / early, "at most", 1.1, detail=detail)
    share = ratio(beside.rate, other_alone.rate)
    yield Figure("overload: another model's rate, against alone", share, "at least", 0.1, detail=str(beside))
    yield no_errors("overload: another model", beside.errors)


if __name__ == "__main__":
    parser = make_parser(__doc__, rounds=3, seconds=3)
    add_home_option(parser)
    sys.exit(run_parts(parser, [mlp, minilm, overload]))
