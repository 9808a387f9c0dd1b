"""What batching gains and costs. Exits with 1 if a target is missed.

python benchmarks/batching.py [--parts mlp minilm]
"""

import random
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial

from harness.models import Feed, add_home_option, model_file, rows, tokens
from harness.samples import medians
from harness.servers import sample, serving, traffic_for
from harness.targets import Figure, make_parser, no_errors, ratio, run_parts


def on_against_off(name: str, feeds: Sequence[Feed], gain: float, options: Namespace) -> Iterator[Figure]:
    """One server holds the model twice: as "on" with its defaults, and as "off"."""
    file = model_file(options.home, name)
    with serving({"on": file, "off": file}) as server:
        server.http.patch("/models/off/settings", json={"batching": "off"}).raise_for_status()
        requests = {side: traffic_for(side, feeds) for side in ("on", "off")}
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
    return on_against_off("mlp", list(rows("mlp")), 2, options)


def minilm(options: Namespace) -> Iterator[Figure]:
    lengths = random.Random(0).choices(range(8, 65), k=4096)
    return on_against_off(
        "minilm", [tokens(length, seed) for seed, length in enumerate(lengths)], 1.15, options
    )


if __name__ == "__main__":
    parser = make_parser(__doc__, rounds=3, seconds=3)
    add_home_option(parser)
    sys.exit(run_parts(parser, [mlp, minilm]))
