"""What a model completes when more requests arrive than it can serve. Exits with 1 if a target is missed.

python benchmarks/overload.py [--parts batched unbatched full_queue]
"""

import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from harness.arrivals import Outcomes, at_rate, burst
from harness.load import wrk
from harness.models import add_home_option, model_file, rows, tokens
from harness.processes import pss_mb, settle
from harness.requests import Traffic
from harness.samples import median
from harness.servers import sample, serving, traffic_for
from harness.targets import Figure, make_parser, no_errors, ratio, run_parts
from support.servers import Server

DEADLINE_SECONDS = 1
# A caller that has stated its deadline waits a little longer, for the reply to reach it.
GRACE_SECONDS = 0.1
# A flood's first answers do not count, because the queue is still short.
RAMP_SECONDS = 2 * DEADLINE_SECONDS
MOST_CONNECTIONS = 4096
LEAST_CAPACITY = 25  # below it, a flood has too few answers to count
SHARE = 0.85


def capacity(server: Server, traffic: Traffic, count: int) -> float:
    """The rate at which it serves `count` requests from callers who wait."""
    outcomes = burst(server.url, traffic, count, connections=64)
    if outcomes.errors:
        sys.exit(f"{outcomes.errors} requests failed while the capacity was measured.")
    settle(server.process.pid)
    return count / outcomes.seconds


def heavy_traffic(server: Server) -> tuple[int, Traffic, float]:
    """The longest rows of which this machine serves some tens a second: their length, and that rate."""
    for length in (128, 64, 32):
        traffic = traffic_for("m", (tokens(length, seed) for seed in range(4096)))
        if (rate := capacity(server, traffic, 32)) >= LEAST_CAPACITY:
            break
    return length, traffic, rate


def steady_rate(outcomes: Outcomes, seconds: float) -> float:
    """Successful answers a second, in the time that follows the ramp."""
    since_ramp = outcomes.ended[outcomes.succeeded] - outcomes.due[0] - RAMP_SECONDS
    return float(((since_ramp >= 0) & (since_ramp < seconds)).sum() / seconds)


def floods(label: str, batching: str, options: Namespace) -> Iterator[Figure]:
    """Each flood is held against the capacity just before and after it, as the machine's speed drifts."""
    with serving({"m": model_file(options.home, "minilm")}) as server:
        server.http.patch("/models/m/settings", json={"batching": batching}).raise_for_status()
        length, plain, roughly = heavy_traffic(server)
        query = f"timeout_ms={1000 * DEADLINE_SECONDS}"
        stated = Traffic(request.with_query(query) for request in plain.requests)
        callers = {
            "with a deadline": (stated, DEADLINE_SECONDS + GRACE_SECONDS),
            "hanging up": (plain, DEADLINE_SECONDS),
        }
        count = round(roughly * options.seconds / 2)
        before = capacity(server, plain, count)
        for kind, (traffic, timeout) in callers.items():
            for times in (2, 10):
                rate, seconds = times * before, RAMP_SECONDS + options.seconds
                flood = at_rate(
                    server.url, traffic, rate, seconds, connections=MOST_CONNECTIONS, timeout=timeout
                )
                settle(server.process.pid)
                after = capacity(server, plain, count)
                served, usual = steady_rate(flood, options.seconds), statistics.mean([before, after])
                statuses = ", ".join(f"{(flood.status == code).sum()} x {code}" for code in (200, 503, 504))
                gone = (flood.status == 0).sum()
                yield Figure(
                    f"{label}, {length} tokens, {times} x capacity, {kind}: served",
                    served / usual,
                    "at least",
                    SHARE,
                    detail=f"{served:.0f} of {usual:.0f} a second; {statuses}, {gone} gone",
                )
                before = after


def batched(options: Namespace) -> Iterator[Figure]:
    return floods("batched", "auto", options)


def unbatched(options: Namespace) -> Iterator[Figure]:
    return floods("unbatched", "off", options)


def full_queue(options: Namespace) -> Iterator[Figure]:
    """Callers who wait flood MiniLM. Near the end, one other caller uses the MLP."""
    flooded, other = (traffic_for(name, rows(name)) for name in ("minilm", "mlp"))
    short = max(1, options.seconds // 3)
    with (
        serving({name: model_file(options.home, name) for name in ("minilm", "mlp")}) as server,
        ThreadPoolExecutor(1) as background,
    ):
        usual = capacity(server, flooded, round(capacity(server, flooded, 64) * short))
        other_alone = median([sample(server, other, 1, 1) for _ in range(3)])
        seconds = RAMP_SECONDS + options.seconds + short + 0.5
        flood = background.submit(
            at_rate, server.url, flooded, 10 * usual, seconds, connections=MOST_CONNECTIONS, timeout=seconds
        )
        time.sleep(RAMP_SECONDS + 0.3 * options.seconds)
        early = pss_mb(server.process.pid)
        time.sleep(0.7 * options.seconds)
        late = pss_mb(server.process.pid)
        beside = wrk(server.url, other, 1, short)
        served = steady_rate(flood.result(), options.seconds)

    detail = f"{served:.0f} of {usual:.0f} a second"
    yield Figure(
        "full queue, 10 times its capacity: served", served / usual, "at least", SHARE, detail=detail
    )
    detail = f"{late:.0f} and {early:.0f} MB"
    yield Figure("full queue: memory late, against early", late / early, "at most", 1.1, detail=detail)
    share = ratio(beside.rate, other_alone.rate)
    yield Figure(
        "full queue: another model's rate, against alone", share, "at least", 0.1, detail=str(beside)
    )
    yield no_errors("full queue: another model", beside.errors)


if __name__ == "__main__":
    parser = make_parser(__doc__, seconds=8)
    add_home_option(parser)
    sys.exit(run_parts(parser, [batched, unbatched, full_queue]))
