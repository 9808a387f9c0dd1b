"""More models than fit in memory, served within --max-memory-mb. Exits with 1 if a target is missed.

python benchmarks/memory.py [--parts in_turn together] [--models 40] [--model-mb 100] [--limit-mb 1500]
"""

import contextlib
import statistics
import sys
import tempfile
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from harness.models import Chain, floats
from harness.processes import MB, pss_mb
from harness.servers import serving
from harness.targets import Figure, make_parser, no_errors, positive, run_parts
from support.models import oracle

WIDTH = 1000  # so a layer has 4 MB
CALLERS = 8
SAMPLE_SECONDS = 0.02


@contextlib.contextmanager
def totals_mb(pid: int) -> Iterator[list[float]]:
    """Samples of the memory of a server with all its workers, for as long as this lasts."""
    samples, done = [pss_mb(pid)], threading.Event()

    def keep_sampling() -> None:
        while not done.wait(SAMPLE_SECONDS):
            samples.append(pss_mb(pid))

    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(keep_sampling)
        try:
            yield samples
        finally:
            done.set()
        sampling.result()


def measure(label: str, options: Namespace, callers: int) -> Iterator[Figure]:
    """Each model is asked once a round, so that nearly every request finds its model unloaded."""
    chain, feed = Chain(), floats(1, WIDTH, seed=0)
    for _ in range(max(1, options.model_mb // 4)):
        chain.dense(WIDTH, WIDTH).add("Relu")
    model = chain.model([WIDTH], [WIDTH])
    expected, inputs = oracle(model, feed)["output"], {"input": feed["input"].tolist()}

    def ask(name: str) -> tuple[float, bool]:
        began = time.monotonic()
        reply = server.post(name, inputs)
        seconds = time.monotonic() - began
        return seconds, reply.is_success and np.allclose(
            reply.json()["outputs"]["output"], expected, atol=1e-3
        )

    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(model.SerializeToString())
        models = {f"m{number}": Path(file.name) for number in range(options.models)}
        with serving(models, "--max-memory-mb", int(options.limit_mb * MB) >> 20) as server:
            with totals_mb(server.process.pid) as totals, ThreadPoolExecutor(callers) as pool:
                seconds, rights = zip(*pool.map(ask, [*models] * options.rounds), strict=True)
            loaded = len(server.workers())
    detail = f"mean {statistics.mean(totals):,.0f} MB; {loaded} of {len(models)} models loaded at the end"
    yield Figure(
        f"{label}: peak memory of all processes", max(totals), "at most", options.limit_mb, "MB", detail
    )
    detail = f"worst {max(seconds):.2f} s, mean {statistics.mean(seconds):.2f} s, of {len(seconds)} requests"
    worst = max(seconds) / statistics.mean(seconds)
    yield Figure(f"{label}: worst latency, against the mean", worst, "at most", 5, detail=detail)
    yield no_errors(label, rights.count(False))


def in_turn(options: Namespace) -> Iterator[Figure]:
    return measure("one caller", options, 1)


def together(options: Namespace) -> Iterator[Figure]:
    return measure(f"{CALLERS} callers", options, CALLERS)


if __name__ == "__main__":
    parser = make_parser(__doc__, rounds=2)
    for flag, default in {"--models": 40, "--model-mb": 100, "--limit-mb": 1500}.items():
        parser.add_argument(flag, type=positive, default=default, help="default: %(default)s")
    sys.exit(run_parts(parser, [in_turn, together]))
