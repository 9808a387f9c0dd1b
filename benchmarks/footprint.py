"""What the server costs in time, memory and idle CPU, and how that grows. Exits with 1 if a target is missed.

python benchmarks/footprint.py [--parts ready memory idle scaling crowd upload stored lengths churn]
"""

import random
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import psutil

from harness.load import Request, Sample, inference, medians
from harness.models import Chain, floats, lookup_table, mlp, one_row
from harness.processes import busy_cores, family, peak_growth_mb, pss_mb, settle, suspended, total
from harness.servers import fill_store, sample, serving
from harness.targets import Figure, make_parser, no_errors, ratio, run_parts
from support.servers import Server, wait_for

SMALL_MODEL = mlp().SerializeToString()
IDLE_SECONDS = 5
LOADED_AT_START = 32  # of a store's models


def small_models(count: int) -> dict[str, bytes]:
    return {f"m{number}": SMALL_MODEL for number in range(count)}


def small_request(name: str = "m0") -> Request:
    return inference(name, one_row("mlp"))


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
    def pss_with(count: int) -> float:
        with serving(small_models(count)) as server:
            for request in 20 * [small_request(name) for name in small_models(count)]:
                request.send(server.http)
            return pss_mb(server.process.pid)

    one = pss_with(1)
    yield Figure("one small model: PSS of all processes", one, "under", 150, "MB")
    yield Figure("each of ten further small models: PSS", (pss_with(11) - one) / 10, "under", 35, "MB")


def idle(_: Namespace) -> Iterator[Figure]:
    with serving(small_models(1)) as server:
        sample(server, [small_request()], 8, 1)
        yield Figure("one small model: idle CPU", idle_percent(server), "at most", 1, "%")


def cost_of_echo(size: int, binary: bool, rounds: int) -> tuple[float, float]:
    """Seconds and MB for a tensor that goes in and comes out, on a server that has seen no larger one."""

    def request_of(size: int) -> Request:
        return inference("m", floats(1, size), binary=binary, parameters={"binary_data_output": binary})

    request = request_of(size)
    with serving({"m": Chain().add("Neg").model(["L"], ["L"]).SerializeToString()}) as server:
        request_of(1).send(server.http)
        growth = peak_growth_mb(family(server.process.pid), partial(request.send, server.http))
        replies = (request.send(server.http) for _ in range(rounds))
        return statistics.median(reply.elapsed.total_seconds() for reply in replies), growth


def scaling(options: Namespace) -> Iterator[Figure]:
    for form, size in (("JSON", 200_000), ("binary", 1_000_000)):
        small, large = (cost_of_echo(size * times, form == "binary", options.rounds) for times in (1, 10))
        for what, unit, before, after in zip(("time", "memory"), ("s", "MB"), small, large, strict=True):
            label, detail = f"ten times the request, {form}: {what}", f"{after:.3g} and {before:.3g} {unit}"
            yield Figure(label, ratio(after, before), "at most", 12, detail=detail)


def crowd(options: Namespace) -> Iterator[Figure]:
    def sample_without(other: Server, server: Server) -> Sample:
        with suspended(other.process.pid):  # or the idle models' cost would fall on both sides
            result = sample(server, [small_request()], 64, options.seconds)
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
            writer.upload("m0", SMALL_MODEL)
        fill_store(str(writer.store), "m0", LOADED_AT_START)
        with Server(folder) as server:
            few = seconds_to_ready(server)
        fill_store(str(writer.store), "m0", 1000)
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
                inference("m", floats(1, size, 8), binary=True).send(server.http)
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
