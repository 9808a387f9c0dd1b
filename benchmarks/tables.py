"""Races records against servers of the original scikit-learn pipeline, and `opserve score` against a script.

docs/tables.md has the method.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

import harness  # noqa: F401 (first, since it turns telemetry off)

# isort: split
import joblib
import numpy as np
import pandas as pd

from harness.arrivals import saturate
from harness.models import add_home_option
from harness.processes import Neighbours
from harness.requests import JSON, Request, Traffic, new_id
from harness.samples import Sample, median, take_turns, worst
from harness.targets import Figure, make_parser, no_errors, ratio, run_parts
from opserve.codecs.codec import PLAIN
from opserve.codecs.interface import Interface
from opserve.codecs.signature import Port, Signature
from racing.contestants import CONTESTANTS
from racing.launch import PROGRAMS, install, started
from support import churn
from support.servers import OPSERVE, Server

TREES = 100
SAME_AS_HERE = [f"{name}=={version(name)}" for name in ("scikit-learn", "numpy")]


@contextmanager
def opserve() -> Iterator[tuple[Server, Path]]:
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        server.upload("churn", churn.exported(TREES), fill=churn.FILL)
        yield server, Path(folder)


def as_records(path: str, frame: pd.DataFrame) -> Request:
    return Request(path, json.dumps({"records": churn.records(frame)}).encode(), JSON, new_id())


def as_columns(frame: pd.DataFrame) -> Request:
    """MLServer takes no records, so its caller does that part of the work."""
    inputs = [
        {"name": name, "shape": [len(frame), 1], "data": [None if v != v else v for v in column.tolist()]}
        | (
            {"datatype": "BYTES", "parameters": {"content_type": "str"}}
            if name in churn.TEXTS
            else {"datatype": "FP32"}
        )
        for name, column in churn.features(frame).items()
    ]
    body = {"parameters": {"content_type": "pd"}, "inputs": inputs, "outputs": [{"name": "predict_proba"}]}
    return Request("/v2/models/churn/infer", json.dumps(body).encode(), JSON, new_id())


def sample(url: str, traffic: Traffic, connections: int, seconds: int) -> Sample:
    return saturate(url, traffic, connections, seconds).sample()


def records(options: Namespace) -> Iterator[Figure]:
    home, frame = options.home, churn.customers(10_000, seed=1)
    install(home, "fastapi", ["fastapi", "uvicorn[standard]", "pandas", *SAME_AS_HERE])
    install(
        home, "mlserver", [*CONTESTANTS["mlserver"].requirements, "mlserver-sklearn==1.7.1", *SAME_AS_HERE]
    )
    joblib.dump(churn.pipeline(TREES), file := home / "churn.joblib")
    job = {"pipeline": file, "fill": churn.FILL, "files": {"churn": file}, "workers": 2, "batch": 1}
    with ExitStack() as stack:
        sides = {
            "opserve": (stack.enter_context(opserve())[0].url, partial(as_records, "/models/churn/infer"))
        }
        for name, program, make, changes in (
            ("FastAPI", "fastapi", partial(as_records, "/predict"), {}),
            ("MLServer", "mlserver", as_columns, {"workers": 1}),
            ("MLServer, batching", "mlserver", as_columns, {"batch": 32}),
        ):
            url, _ = stack.enter_context(
                started(home, program, job | changes, make(frame[:1]), stop_gently=True)
            )
            sides[name] = url, make
        for size in (1, 100):
            parts = [frame[first : first + size] for first in range(0, 100 * size, size)]
            loads = {name: (url, Traffic(map(make, parts))) for name, (url, make) in sides.items()}
            for connections in (1, 64):
                neighbours, label = Neighbours(), f"{size} a request at {connections}"
                turns = {
                    name: partial(sample, *load, connections, options.seconds) for name, load in loads.items()
                }
                samples = take_turns(turns, options.rounds)
                for name, each in samples.items():
                    print(f"  {label}, {name}: {median(each)}")
                ours, baseline = samples.pop("opserve"), max(median(each).rate for each in samples.values())
                detail = f"{ratio(worst(ours).rate, baseline):.1f} at worst{neighbours.remark()}"
                yield Figure(label, ratio(median(ours).rate, baseline), "at least", 5, detail=detail)
                yield no_errors(label, median(ours).errors)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def compared(label: str, sides: dict[str, Callable[[], object]], rounds: int, target: float) -> Figure:
    """The first side's time over the second's."""
    ours, theirs = take_turns({name: partial(seconds, work) for name, work in sides.items()}, rounds).values()
    mine, baseline = statistics.median(ours), statistics.median(theirs)
    detail = f"{mine:.3f} s against {baseline:.3f}; {max(ours) / baseline:.2f} at worst"
    return Figure(label, mine / baseline, "at most", target, detail=detail)


def decoding(options: Namespace) -> Iterator[Figure]:
    frame = churn.features(churn.customers(100_000)).rename(columns={"monthly charge": "monthly_charge"})
    frame = frame.astype(dict.fromkeys(frame.columns[:3], float)).round(2)
    ports = tuple(Port(name, "BYTES" if name in churn.TEXTS else "FP32", (None, 1)) for name in frame)
    decode = partial(PLAIN.decode, Interface("", 0, Signature(ports)).compiled)
    columns = {name: column.replace(np.nan, None).tolist() for name, column in frame.items()}
    bodies = {"records": churn.records(frame), "inputs": columns}
    sides = {
        key: partial(decode, json.dumps({key: value}).encode(), None, None) for key, value in bodies.items()
    }
    yield compared("decoding 100,000 records, against columns", sides, 5 * options.rounds, 3)


def files(options: Namespace) -> Iterator[Figure]:
    def run(*command: object) -> None:
        subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)

    with opserve() as (server, folder):
        (model := folder / "model.onnx").write_bytes(churn.exported(TREES))
        churn.customers(1_000_000).to_csv(source := folder / "in.csv", index=False)
        sides = {
            "opserve": partial(
                run, OPSERVE, "score", "churn", source, "-o", folder / "a.csv", "--url", server.url
            ),
            "script": partial(
                run, sys.executable, PROGRAMS / "score_plainly.py", model, source, folder / "b.csv"
            ),
        }
        yield compared("scoring a million rows, against a script", sides, options.rounds, 1.5)


if __name__ == "__main__":
    parser = make_parser(__doc__, rounds=3, seconds=1)
    add_home_option(parser)
    sys.exit(run_parts(parser, [decoding, files, records]))
