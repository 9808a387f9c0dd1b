"""Requests, load from wrk, and rounds in which the sides of a comparison take turns."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import numpy as np
import orjson

DATATYPES = {"float32": "FP32", "int64": "INT64"}
TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes
    headers: Mapping[str, str] = field(default_factory=lambda: {"Content-Type": "application/json"})

    def send(self, client: httpx.Client) -> httpx.Response:
        reply = client.post(self.path, content=self.body, headers=self.headers, timeout=TIMEOUT_SECONDS)
        return reply.raise_for_status()

    def on_the_wire(self, host: str) -> bytes:
        headers = {"Host": host, "Content-Length": len(self.body), **self.headers}
        lines = [f"POST {self.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode() + self.body


def inference(
    model: str, feed: Mapping[str, np.ndarray], *, binary: bool = False, **extra: object
) -> Request:
    """An Open Inference Protocol request. `extra` goes into its JSON as it is."""
    tensors = [
        {"name": name, "shape": array.shape, "datatype": DATATYPES[array.dtype.name]}
        | ({"parameters": {"binary_data_size": array.nbytes}} if binary else {"data": array.ravel().tolist()})
        for name, array in feed.items()
    ]
    path, text = f"/v2/models/{model}/infer", orjson.dumps({"inputs": tensors, **extra})
    if not binary:
        return Request(path, text)
    headers = {"Content-Type": "application/octet-stream", "Inference-Header-Content-Length": str(len(text))}
    return Request(path, b"".join([text, *(array.tobytes() for array in feed.values())]), headers)


@dataclass(frozen=True)
class Sample:
    rate: float  # successful requests a second
    errors: int
    p50_ms: float
    p99_ms: float

    def __str__(self) -> str:
        return f"{self.rate:,.0f}/s, p50 {self.p50_ms:.2f} ms, p99 {self.p99_ms:.2f} ms, {self.errors} errors"


def wrk(url: str, requests: Sequence[Request], connections: int, seconds: int, pause_ms: int = 0) -> Sample:
    """Each connection sends one of `requests` at random, waits for the reply, pauses, and sends again."""
    if not shutil.which("wrk"):
        sys.exit("wrk is not installed. On Debian or Ubuntu: apt-get install wrk")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(number)) for number in range(len(requests))]
        for file, request in zip(files, requests, strict=True):
            file.write_bytes(request.on_the_wire(httpx.URL(url).netloc.decode()))
        load = ["-t1", f"-c{connections}", f"-d{seconds}s", f"--timeout={TIMEOUT_SECONDS}s"]
        command = ["wrk", *load, "-s", Path(__file__).with_suffix(".lua"), url, "--", str(pause_ms), *files]
        report = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return Sample(**json.loads(report.splitlines()[-1]))


def take_turns(sides: Mapping[str, Callable[[], Sample]], rounds: int) -> dict[str, list[Sample]]:
    """Samples every side once a round. Each round starts with the next side, so that drift favours none."""
    names = list(sides)
    samples: dict[str, list[Sample]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(sides[name]())
    return samples


def medians(sides: Mapping[str, Callable[[], Sample]], rounds: int) -> dict[str, Sample]:
    """Each side's median figures, and its errors in all."""
    return {
        name: Sample(
            rate=statistics.median(sample.rate for sample in samples),
            errors=sum(sample.errors for sample in samples),
            p50_ms=statistics.median(sample.p50_ms for sample in samples),
            p99_ms=statistics.median(sample.p99_ms for sample in samples),
        )
        for name, samples in take_turns(sides, rounds).items()
    }
