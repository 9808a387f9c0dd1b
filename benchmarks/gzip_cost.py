"""What a compressed reply costs, and that nobody pays it unasked. Exits with 1 if a target is missed.

python benchmarks/gzip_cost.py [--parts json binary]
"""

import random
import statistics
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from harness.connection import Connection
from harness.models import Chain, floats
from harness.requests import inference
from harness.servers import serving
from harness.targets import Figure, make_parser, run_parts

REPLY_SHAPE = (128, 384)  # a sentence's token embeddings
CLIENTS = {
    "plain": {},
    "unasked": {"Accept-Encoding": "gzip", "User-Agent": "Go-http-client/1.1"},
    "asked": {"Accept-Encoding": "gzip, identity;q=0"},
}


def compare(label: str, rounds: int, **extra: object) -> Iterator[Figure]:
    """The clients take turns in random order. A time is the first decile."""
    length, width = REPLY_SHAPE
    model = Chain().add("MatMul", (1, width)).model([length, 1], [length, width]).SerializeToString()
    seconds: dict[str, list[float]] = {client: [] for client in CLIENTS}
    sizes = {}
    with serving({"m": model}) as server, Connection(server.port) as connection:
        for seed in range(rounds):
            request = inference("m", floats(1, length, 1, seed=seed), **extra)
            for client, headers in random.Random(seed).sample(list(CLIENTS.items()), len(CLIENTS)):
                message = replace(request, headers={**request.headers, **headers}).on_the_wire()
                seconds[client].append(connection.exchange(message))
                sizes[client] = connection.reply_bytes
    plain, unasked, asked = (statistics.quantiles(seconds[client], n=10)[0] for client in CLIENTS)
    saved_megabits = 8e-6 * (sizes["plain"] - sizes["asked"])
    detail = (
        f"{sizes['plain'] / 1000:.0f} kB in {1000 * plain:.2f} ms; "
        f"compressed, {sizes['asked'] / 1000:.0f} kB in {1000 * asked:.2f} ms, "
        f"which pays below {saved_megabits / (asked - plain):.0f} Mbit/s"
    )
    yield Figure(
        f"{label}: time with Go's headers, against none", unasked / plain, "at most", 1.2, "x", detail
    )


def json(options: Namespace) -> Iterator[Figure]:
    return compare("a JSON reply", options.rounds)


def binary(options: Namespace) -> Iterator[Figure]:
    return compare("a binary reply", options.rounds, parameters={"binary_data_output": True})


if __name__ == "__main__":
    sys.exit(run_parts(make_parser(__doc__, rounds=200), [json, binary]))
