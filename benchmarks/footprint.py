"""What the server costs in time, memory and idle CPU, and how that grows. Exits with 1 if a target is missed.

python benchmarks/footprint.py [--parts ready memory idle scaling crowd upload stored lengths churn]
"""

import random
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import psutil

from harness.connection import Connection
from harness.models import Chain, floats, lookup_table, mlp, rows
from harness.processes import (
    busy_cores,
    family,
    peak_growth_mb,
    pss_mb,
    settle,
    suspended,
    total,
    unshared_mb,
)
from harness.requests import inference
from harness.samples import Sample, medians, take_turns
from harness.servers import fill_store, sample, serving, traffic_for
from harness.targets import Figure, make_parser, no_errors, ratio, run_parts
from support.servers import Server, wait_for

SMALL_MODEL = mlp().SerializeToString()
IDLE_SECONDS = 5
ECHOES = 4  # different tensors in one sample
LOADED_AT_START = 32  # of a store's models


def small_models(count: int) -> dict[str, bytes]:
    return {f"m{number}": SMALL_MODEL for number in range(count)}


def seconds_to_ready(server: Server) -> float:
    """Call it as soon as the server is ready."""
    started = psutil.Process(server.process.pid).create_time() - psutil.boot_time()
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started


def idle_percent(server: Server) -> float:
    settle(server.process.pid)
    return 100 * busy_cores(server.process.pid, IDLE_SECONDS)


def ready(options: Namespace) -> Iterator[Figure]:
    def start() -> float:
        with serving(small_models(1)) as server:
            return seconds_to_ready(server)

    seconds = statistics.median(start() for _ in range(options.rounds))
    yield Figure("one small model: ready in", seconds, "at most", 1.5, "s")


def memory(_: Namespace) -> Iterator[Figure]:
    def used_by(count: int) -> float:
        with serving(small_models(count)) as server:
            for name in small_models(count):
                for feed in rows("mlp", 20):
                    inference(name, feed).send(server.http)
            return unshared_mb(server.process.pid)

    one = used_by(1)
    yield Figure("one small model: memory of all processes", one, "at most", 150, "MB")
    yield Figure("each of ten further small models: memory", (used_by(11) - one) / 10, "under", 35, "MB")


def idle(_: Namespace) -> Iterator[Figure]:
    with serving(small_models(1)) as server:
        sample(server, traffic_for("m0", rows("mlp")), 8, 1)
        yield Figure("one small model: idle CPU", idle_percent(server), "at most", 1, "%")


@contextmanager
def echo(size: int, binary: bool) -> Iterator[tuple[Callable[[], float], float]]:
    """A tensor goes in and comes out, on a server that has seen no larger one.

    Yields a function that times one request, and the MB by which the first made the server grow.
    """

    def message(size: int, seed: int) -> bytes:
        feed = floats(1, size, seed=seed)
        return inference("m", feed, binary=binary, parameters={"binary_data_output": binary}).on_the_wire()

    def mean_seconds() -> float:
        with Connection(server.port) as connection:
            connection.exchange(messages[-1])  # the kernel widens a new connection's buffers as it goes
            return statistics.mean(connection.exchange(each) for each in messages)

    messages = [message(size, seed) for seed in range(ECHOES)]
    with serving({"m": Chain().add("Neg").model(["L"], ["L"]).SerializeToString()}) as server:
        with Connection(server.port) as first:
            first.exchange(message(1, 0))
            growth = peak_growth_mb(family(server.process.pid), partial(first.exchange, messages[0]))
        yield mean_seconds, growth


def scaling(options: Namespace) -> Iterator[Figure]:
    for form, size in (("JSON", 200_000), ("binary", 1_000_000)):
        with (
            echo(size, form == "binary") as (time_small, small_mb),
            echo(10 * size, form == "binary") as (time_large, large_mb),
        ):
            seconds = take_turns({"small": time_small, "large": time_large}, 2 * options.rounds + 1)
        small_ms, large_ms = (1000 * statistics.median(each) for each in seconds.values())
        for what, unit, small, large in (
            ("time", "ms", small_ms, large_ms),
            ("memory", "MB", small_mb, large_mb),
        ):
            label, detail = f"ten times the request, {form}: {what}", f"{large:.1f} and {small:.1f} {unit}"
            yield Figure(label, ratio(large, small), "at most", 12, detail=detail)


def crowd(options: Namespace) -> Iterator[Figure]:
    traffic = traffic_for("m0", rows("mlp"))

    def sample_without(other: Server, server: Server) -> Sample:
        with suspended(other.process.pid):  # or the idle models' cost would fall on both sides
            result = sample(server, traffic, 64, options.seconds)
        settle(other.process.pid)
        return result

    with serving(small_models(100), "--max-loaded", 100) as crowded, serving(small_models(1)) as alone:
        if (loaded := len(crowded.workers())) != 100:
            sys.exit(f"{loaded} models are loaded, not 100.")
        sides = {
            "many": partial(sample_without, alone, crowded),
            "one": partial(sample_without, crowded, alone),
        }
        many, one = medians(sides, options.rounds).values()
    label, detail = (
        "100 models: a busy one's rate, against alone",
        f"{many.rate:,.0f} and {one.rate:,.0f} a second",
    )
    yield Figure(label, ratio(many.rate, one.rate), "at least", 0.9, detail=detail)
    yield no_errors("100 models", many.errors + one.errors)


def upload(_: Namespace) -> Iterator[Figure]:
    with serving({}) as server, tempfile.TemporaryFile() as file:
        file.write(lookup_table(megabytes=1000).SerializeToString())
        file.seek(0)
        server.upload("small", SMALL_MODEL)
        growth = peak_growth_mb(
            [psutil.Process(server.process.pid)],
            lambda: server.http.put("/models/large", content=file, timeout=600).raise_for_status(),
        )
    yield Figure("a 1 GB upload: added to the server process", growth, "under", 100, "MB")


def stored(_: Namespace) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        with Server(folder) as writer:
            fill_store(writer, SMALL_MODEL, range(LOADED_AT_START))
        with Server(folder) as server:
            few = seconds_to_ready(server)
            fill_store(server, SMALL_MODEL, range(LOADED_AT_START, 1000))
        with Server(folder) as server:
            many, percent = seconds_to_ready(server), idle_percent(server)
    label = f"1,000 stored models: time to ready, against {LOADED_AT_START}"
    yield Figure(label, many / few, "at most", 1.5, detail=f"{many:.1f} and {few:.1f} s")
    yield Figure("1,000 stored models: idle CPU", percent, "at most", 2, "%")


def resources(server: Server) -> tuple[float, float]:
    """Memory, and a count of processes, threads and descriptors."""
    pid = server.process.pid
    settle(pid)
    return pss_mb(pid), total(pid, lambda process: 1 + process.num_threads() + process.num_fds())


def levelling(label: str, early: tuple[float, float], late: tuple[float, float]) -> Iterator[Figure]:
    for what, before, after in zip(("MB", "processes, threads, descriptors"), early, late, strict=True):
        yield Figure(
            f"{label}: {what}", after / before, "at most", 1.1, detail=f"{after:.0f} and {before:.0f}"
        )


def lengths(_: Namespace) -> Iterator[Figure]:
    model = Chain().add("MatMul", (8, 256)).add("Relu").add("ReduceMean", axes=[1], keepdims=0)
    sizes = random.Random(0).sample(range(1, 2001), 2000)
    with serving({"m": model.model(["L", 8], [256]).SerializeToString()}) as server:

        def after(some: list[int]) -> tuple[float, float]:
            for size in some:
                inference("m", floats(1, size, 8, seed=size), binary=True).send(server.http)
            return resources(server)

        yield from levelling("2,000 lengths, against 500", after(sizes[:500]), after(sizes[500:]))


def churn(_: Namespace) -> Iterator[Figure]:
    model = lookup_table(megabytes=64).SerializeToString()
    with serving({}) as server:

        def after(cycles: int) -> tuple[float, float]:
            for _ in range(cycles):
                server.upload("m", model)
                server.infer("m", {"input": [7]})
                server.http.delete("/models/m").raise_for_status()
            wait_for(lambda: not server.workers())
            return resources(server)

        yield from levelling("30 loads of 64 MB, against 10", after(10), after(20))


if __name__ == "__main__":
    parts = [ready, memory, idle, scaling, crowd, upload, stored, lengths, churn]
    sys.exit(run_parts(make_parser(__doc__, rounds=3, seconds=2), parts))
