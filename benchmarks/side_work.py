"""What a shadow, or one inspection after another, costs a model's callers.

python benchmarks/side_work.py [--parts shadow inspect]
"""

import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import onnx

from harness.load import wrk
from harness.models import add_home_option, model_file, one_row, rows
from harness.processes import settle
from harness.samples import Sample, median, take_turns, worst
from harness.servers import sample, serving, traffic_for
from harness.targets import Figure, make_parser, no_errors, ratio, run_parts
from racing.workloads import CONNECTIONS
from support.servers import Server

MODELS = ("mlp", "minilm")

# Does the work while it is open. It adds to the list how many requests it shadowed or inspected.
SideWork = Callable[[Server, str, list[int]], AbstractContextManager[None]]


@contextmanager
def shadowing(server: Server, model: str, done: list[int]) -> Iterator[None]:
    def set_shadow(value: object) -> None:
        server.http.patch(f"/models/{model}/settings", json={"shadow": value}).raise_for_status()

    def compared() -> int:
        return server.http.get(f"/models/{model}/comparison").raise_for_status().json()["requests"]

    set_shadow({"version": 2, "share": 1})
    before = compared()
    yield
    done.append(compared() - before)
    set_shadow(None)


@contextmanager
def inspecting(server: Server, model: str, done: list[int]) -> Iterator[None]:
    body = {"inputs": {name: array.tolist() for name, array in one_row(model).items()}}
    is_over = threading.Event()

    def repeat() -> int:
        count = 0
        while not is_over.is_set():
            server.http.post(f"/models/{model}/inspect", json=body).raise_for_status()
            count += not is_over.is_set()
        return count

    with ThreadPoolExecutor(1) as background:
        repeating = background.submit(repeat)
        try:
            yield
        finally:
            is_over.set()
        done.append(repeating.result())


def cost(server: Server, model: str, work: SideWork, connections: int, options: Namespace) -> Figure:
    traffic, done = traffic_for(model, rows(model)), []
    alone = partial(sample, server, traffic, connections, options.seconds)

    def beside() -> Sample:
        with work(server, model, done):
            result = wrk(server.url, traffic, connections, options.seconds)
        settle(server.process.pid)  # only now, since the work keeps the server busy
        return result

    alone()  # warms up
    quiet, busy = take_turns({"alone": alone, "beside": beside}, options.rounds).values()
    label, baseline = f"{model} at {connections}, {work.__name__}", median(quiet)
    print(
        f"{label}: {ratio(median(busy).rate, baseline.rate):.2f} x the rate, "
        f"{ratio(worst(busy).rate, baseline.rate):.2f} at worst, "
        f"with {sum(done) / (options.rounds * options.seconds):.1f} done a second\n"
        f"  alone: {baseline}\n  beside it: {median(busy)}"
    )
    return no_errors(label, baseline.errors + median(busy).errors)


def costs(work: SideWork, options: Namespace) -> Iterator[Figure]:
    for model in MODELS:
        proto = onnx.load(model_file(options.home, model))
        with serving({}) as server:
            server.upload(model, proto)
            proto.doc_string = "The candidate."  # the same bytes would not make a second version
            content = proto.SerializeToString()
            server.http.put(f"/models/{model}?activate=false", content=content).raise_for_status()
            for connections in CONNECTIONS:
                yield cost(server, model, work, connections, options)


def shadow(options: Namespace) -> Iterator[Figure]:
    return costs(shadowing, options)


def inspect(options: Namespace) -> Iterator[Figure]:
    return costs(inspecting, options)


if __name__ == "__main__":
    parser = make_parser(__doc__, rounds=5, seconds=2)
    add_home_option(parser)
    sys.exit(run_parts(parser, [shadow, inspect]))
