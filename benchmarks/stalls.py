"""How long other work holds up a small model's caller. Exits with 1 if a target is missed.

python benchmarks/stalls.py [--parts body gzip_body reply gzip_reply scrape]
"""

import gzip
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from harness.arrivals import at_rate
from harness.connection import Connection
from harness.models import Chain, floats, mlp, one_row, rows
from harness.processes import MB, settle
from harness.requests import Request, Traffic, inference, new_id
from harness.servers import sample, serving, traffic_for
from harness.targets import Figure, make_parser, no_errors, run_parts
from support.servers import Server

SMALL_MODEL = mlp().SerializeToString()
ARRIVAL_RATE = 1000  # so that a stall is understated by 1 ms at most
LEAD_SECONDS = 0.2  # in which the small model's load starts
TAIL_SECONDS = 0.02  # in which the server frees what the large request held
BODY_FLOATS = 1_560_000  # 30 MB, at the 17 digits that Python writes
REPLY_SHAPE = (1000, 2330)  # 30 MB, at the 8 digits that a float32 needs
SCRAPED_MODELS = 50


def worst_latencies(
    server: Server, traffic: Traffic, disturb: Callable[[], object], span: float
) -> tuple[float, float, int]:
    """In ms during `disturb`, which must fit in `span`, and in as long a time before it; and the errors."""
    with ThreadPoolExecutor(1) as background:
        seconds = LEAD_SECONDS + 2 * span
        load = background.submit(at_rate, server.url, traffic, ARRIVAL_RATE, seconds, connections=16)
        time.sleep(LEAD_SECONDS + span)
        began = time.monotonic()
        disturb()
        ended = time.monotonic() + TAIL_SECONDS
        outcomes = load.result()
    during = (outcomes.ended >= began) & (outcomes.due <= ended)
    before = (outcomes.ended < began) & (outcomes.due >= began - min(span, ended - began))
    latency_ms = outcomes.latency_ms
    return latency_ms[during].max(), latency_ms[before].max(initial=0), outcomes.errors


def delays(label: str, server: Server, make: Callable[[int], Request], rounds: int) -> Iterator[Figure]:
    """`make` gives the disturbing request for a seed. The small model is m0."""
    traffic = traffic_for("m0", rows("mlp"))
    sample(server, traffic, 1, 1)  # warms up

    def exchange(message: bytes) -> tuple[float, int]:
        with Connection(server.port) as connection:
            seconds = connection.exchange(message)
            if b"\r\nAccept-Encoding: gzip" in message[:1000] and connection.reply_encoding != "gzip":
                sys.exit("The reply was not compressed.")
            return seconds, connection.reply_bytes

    first = make(rounds).on_the_wire()
    seconds, reply_bytes = min(exchange(first) for _ in range(2))
    found = []
    for seed in range(rounds):
        message = make(seed).on_the_wire()
        settle(server.process.pid)
        # It takes longer beside the load than it did alone.
        found.append(worst_latencies(server, traffic, lambda: exchange(message), 2 * seconds + 0.1))  # noqa: B023
    during, before, errors = zip(*found, strict=True)
    added = [one - other for one, other in zip(during, before, strict=True)]
    detail = (
        f"{statistics.median(during):.1f} against {statistics.median(before):.1f} ms, "
        f"at worst {max(added):.1f} more; "
        f"{len(first) / MB:.1f} MB in and {reply_bytes / MB:.1f} out take {1000 * seconds:.0f} ms"
    )
    label = f"{label}: a small model's worst latency rises by"
    yield Figure(label, float(statistics.median(added)), "under", 5, "ms", detail)
    if sum(errors):
        yield no_errors("the small model", sum(errors))


def large_body(label: str, encode: Callable[[Request], Request], rounds: int) -> Iterator[Figure]:
    mean = Chain().add("ReduceMean", axes=[1]).model(["L"], [1]).SerializeToString()
    with serving({"m0": SMALL_MODEL, "large": mean}) as server:
        yield from delays(
            label, server, lambda seed: encode(inference("large", floats(1, BODY_FLOATS, seed=seed))), rounds
        )


def large_reply(label: str, headers: dict[str, str], rounds: int) -> Iterator[Figure]:
    length, width = REPLY_SHAPE
    outer_product = Chain().add("MatMul", (1, width)).model([length, 1], [length, width]).SerializeToString()

    def make(seed: int) -> Request:
        request = inference("large", floats(1, length, 1, seed=seed))
        return replace(request, headers={**request.headers, **headers})

    with serving({"m0": SMALL_MODEL, "large": outer_product}) as server:
        yield from delays(label, server, make, rounds)


def body(options: Namespace) -> Iterator[Figure]:
    return large_body("a 30 MB JSON body", lambda request: request, options.rounds)


def gzip_body(options: Namespace) -> Iterator[Figure]:
    def compress(request: Request) -> Request:
        headers = {**request.headers, "Content-Encoding": "gzip"}
        return replace(request, body=gzip.compress(request.body, compresslevel=1), headers=headers)

    return large_body("a 30 MB JSON body, gzip", compress, options.rounds)


def reply(options: Namespace) -> Iterator[Figure]:
    return large_reply("a 30 MB JSON reply", {}, options.rounds)


def gzip_reply(options: Namespace) -> Iterator[Figure]:
    return large_reply("a 30 MB JSON reply, gzip", {"Accept-Encoding": "gzip, identity;q=0"}, options.rounds)


def scrape(options: Namespace) -> Iterator[Figure]:
    models = {f"m{number}": SMALL_MODEL for number in range(SCRAPED_MODELS)}
    with serving(models, "--max-loaded", SCRAPED_MODELS) as server:

        def make(seed: int) -> Request:
            for name in models:  # or a server could reuse what it wrote for them last time
                inference(name, one_row("mlp", seed)).send(server.http)
            return Request("/metrics", b"", {}, new_id(), method="GET")

        yield from delays(f"a scrape of {SCRAPED_MODELS} models", server, make, options.rounds)


if __name__ == "__main__":
    sys.exit(run_parts(make_parser(__doc__, rounds=7), [body, gzip_body, reply, gzip_reply, scrape]))
