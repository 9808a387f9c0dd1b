"""Load in which every request is followed to its end: at a fixed rate, or as fast as the server answers."""

import functools
import math
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np

from harness import ROOT
from harness.requests import TIMEOUT_SECONDS, Traffic, new_id
from harness.samples import Sample

SOURCE = Path(__file__).with_suffix(".cpp")
HIGHEST_RATE = 100_000


@dataclass(frozen=True)
class Outcomes:
    """An entry for each request. The times are those of `time.monotonic`."""

    due: np.ndarray
    ended: np.ndarray
    status: np.ndarray  # 0 if the caller hung up, or the connection broke

    @property
    def succeeded(self) -> np.ndarray:
        return self.status == 200

    @property
    def errors(self) -> int:
        return int(np.count_nonzero(~self.succeeded))

    @property
    def latency_ms(self) -> np.ndarray:
        """From when a request was due, so that a server cannot hide a stall by holding the sender up."""
        return 1000 * (self.ended - self.due)

    @property
    def seconds(self) -> float:
        return float(self.ended.max() - self.due[0])

    def sample(self) -> Sample:
        """A failed request counts as slower than any answer."""
        latency_ms = np.where(self.succeeded, self.latency_ms, np.inf)
        p50_ms, p99_ms = np.percentile(latency_ms, [50, 99], method="higher")
        return Sample(int(self.succeeded.sum()) / self.seconds, self.errors, float(p50_ms), float(p99_ms))


@functools.cache
def generator() -> Path:
    program = ROOT / "build" / "benchmarks" / "arrivals"
    if not program.exists() or program.stat().st_mtime < SOURCE.stat().st_mtime:
        program.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([os.environ.get("CXX", "c++"), "-std=c++20", "-O2", SOURCE, "-o", program], check=True)
    return program


def _send(
    url: str,
    traffic: Traffic,
    count: int,
    connections: int,
    *,
    interval: float = 0,
    timeout: float = TIMEOUT_SECONDS,
    duration: float = math.inf,
) -> Outcomes:
    target = (httpx.URL(url).port, traffic.path, new_id()[:16])
    command = map(str, (generator(), *target, count, interval, connections, timeout, duration))
    output = subprocess.run(list(command), stdout=subprocess.PIPE, check=True).stdout
    return Outcomes(*np.frombuffer(output, np.float64).reshape(-1, 3).T)


def at_rate(
    url: str,
    traffic: Traffic,
    rate: float,
    seconds: float,
    *,
    connections: int,
    timeout: float = TIMEOUT_SECONDS,
) -> Outcomes:
    """Evenly spaced requests. One waits while `connections` are in use, and hangs up after `timeout` s."""
    return _send(url, traffic, max(1, round(rate * seconds)), connections, interval=1 / rate, timeout=timeout)


def burst(url: str, traffic: Traffic, count: int, connections: int) -> Outcomes:
    """A fixed amount of work, as fast as the server takes it. Unlike wrk's, no request is left unfinished."""
    return _send(url, traffic, count, connections)


def saturate(url: str, traffic: Traffic, connections: int, seconds: float) -> Outcomes:
    """A burst in which requests start for `seconds`."""
    return _send(url, traffic, round(HIGHEST_RATE * seconds), connections, duration=seconds)
