"""Races gRPC against native Triton and MLServer, and an ensemble against native Triton.

docs/performance.md has the method.
"""

import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import harness  # noqa: F401 (first, since it turns telemetry off)

# isort: split
import numpy as np

from harness.grpc_load import answer, h2load
from harness.load import wrk
from harness.models import Chain, add_home_option, model_file, one_row, rows
from harness.processes import Neighbours, settle
from harness.requests import inference
from harness.samples import Sample, median, take_turns, worst
from harness.servers import serving, traffic_for
from harness.targets import Figure, make_parser, no_errors, ratio, run_parts
from racing.contestants import CONTESTANTS, NATIVE
from racing.launch import HOST, free_ports, install, started
from racing.native import add_backend_option, fault_in
from racing.workloads import CONNECTIONS, WORKLOADS, Configuration, candidates
from support.ensembles import ensemble, step
from support.servers import Server

TARGETS = {("mlp", "mlserver"): 2, ("minilm", NATIVE): 0.9, ("image", NATIVE): 0.9}  # at 64 callers
WIDTHS = {"first": (64, 128), "second": (128, 128), "third": (128, 10)}
ENSEMBLE = ensemble(
    {"input": 64},
    {"output": 10},
    step("first", {"input": "input"}, {"output": "a"}),
    step("second", {"input": "a"}, {"output": "b"}),
    step("third", {"input": "b"}, {"output": "output"}),
    batch=1,
)


class Running(NamedTuple):
    url: str
    address: str
    pid: int


Start = Callable[[Configuration], AbstractContextManager[Running]]
Load = Callable[[Running, int, int], Sample]  # takes the connections and the seconds


def ours(server: Server) -> Running:
    return Running(server.url, server.grpc_address, server.process.pid)


@contextmanager
def peer(
    options: Namespace, name: str, model: str, job: dict[str, object], chosen: Configuration
) -> Iterator[Running]:
    contestant, port = CONTESTANTS[name], free_ports()[0]
    job = job | {"backend": options.triton_backend, "spare_port": port, "grpc": True, **chosen._asdict()}
    first = inference(model, one_row(model))
    with started(options.home, contestant.program, job, first, stop_gently=contestant.stop_gently) as (
        url,
        pid,
    ):
        yield Running(url, f"{HOST}:{port}", pid)


def over_grpc(model: str, server: Running, connections: int, seconds: int) -> Sample:
    return h2load(server.address, model, one_row(model), connections, seconds)


def over_rest(model: str, server: Running, connections: int, seconds: int) -> Sample:
    return wrk(server.url, traffic_for(model, rows(model)), connections, seconds)


def settled(load: Load, server: Running, connections: int, seconds: int) -> Sample:
    sample = load(server, connections, seconds)
    settle(server.pid)
    return sample


def best(start: Start, load: Load, choices: set[Configuration], connections: int) -> Configuration:
    def rate(chosen: Configuration) -> float:
        with start(chosen) as server:
            return load(server, connections, 2).rate

    return max(sorted(choices), key=rate)


def race(
    label: str,
    model: str,
    sides: tuple[Running, Running],
    load: Load,
    connections: int,
    target: float,
    options: Namespace,
) -> Iterator[Figure]:
    mine, theirs = (answer(side.address, model, one_row(model))[0] for side in sides)
    for name, expected in theirs.items():
        np.testing.assert_allclose(mine[name], expected, rtol=1e-3, atol=1e-4)
    neighbours = Neighbours()
    turns = {side: partial(settled, load, side, connections, options.seconds) for side in sides}
    samples, others = take_turns(turns, options.rounds).values()
    baseline = median(others)
    print(f"  opserve: {median(samples)}\n  the peer: {baseline}")
    detail = f"{ratio(worst(samples).rate, baseline.rate):.2f} at worst{neighbours.remark()}"
    figure = ratio(median(samples).rate, baseline.rate)
    if target:
        yield Figure(label, figure, "at least", target, detail=detail)
    else:
        print(f"{label}: {figure:.2f} x, {detail}")
    yield no_errors(label, median(samples).errors + baseline.errors)


def models(options: Namespace) -> Iterator[Figure]:
    for model, name in [("mlp", NATIVE), *TARGETS]:
        install(options.home, CONTESTANTS[name].program, CONTESTANTS[name].requirements)
        workload, files = WORKLOADS[model], {model: model_file(options.home, model)}
        start, load = partial(peer, options, name, model, {"files": files}), partial(over_grpc, model)
        for connections in CONNECTIONS:
            chosen = best(
                start, load, candidates(workload, connections, workload.peer_batches[-2:]), connections
            )
            with serving(files, "--grpc-port", 0) as server, start(chosen) as other:
                label = f"{model} at {connections}, against {CONTESTANTS[name].title} ({chosen})"
                target = TARGETS.get((model, name), 0) if connections > 1 else 0
                yield from race(label, model, (ours(server), other), load, connections, target, options)


def ensembles(options: Namespace) -> Iterator[Figure]:
    install(options.home, "triton", CONTESTANTS[NATIVE].requirements)
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder, f"{name}.onnx") for name in WIDTHS}
        for name, (width, new_width) in WIDTHS.items():
            member = Chain().dense(width, new_width).add("Tanh").model([width], [new_width])
            files[name].write_bytes(member.SerializeToString())
        job = {"files": files, "ensemble": ENSEMBLE}
        for transport, send in (("REST", over_rest), ("gRPC", over_grpc)):
            load = partial(send, "ensemble")
            for connections in CONNECTIONS:
                choices = candidates(WORKLOADS["mlp"], connections, (64,))
                chosen = best(partial(peer, options, NATIVE, "ensemble", job), load, choices, connections)
                repository = Path(folder, f"{transport}-{connections}")
                with ExitStack() as stack:
                    other = stack.enter_context(
                        peer(options, NATIVE, "ensemble", job | {"repository": repository}, chosen)
                    )
                    server = stack.enter_context(Server(folder, "--models", repository, "--grpc-port", 0))
                    label = f"an ensemble over {transport} at {connections}, against Triton ({chosen})"
                    yield from race(label, "ensemble", (ours(server), other), load, connections, 1.5, options)


if __name__ == "__main__":
    parser = make_parser(__doc__, rounds=3, seconds=2)
    add_home_option(parser)
    add_backend_option(parser)
    backend = parser.parse_known_args()[0].triton_backend
    if (
        fault := fault_in(backend)
        if backend
        else "Give the folder of Triton's native back end with --triton-backend."
    ):
        sys.exit(fault)
    sys.exit(run_parts(parser, [ensembles, models]))
