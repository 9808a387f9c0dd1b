"""How a running contestant is put under load."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.arrivals import at_rate, saturate
from harness.load import wrk
from harness.processes import settle
from harness.requests import Traffic
from harness.samples import Sample
from racing.answers import verify
from racing.bare import Batch, run_for
from racing.workloads import Configuration, Workload


@dataclass(frozen=True)
class ServerSampler:
    """Each sample leaves the server idle for whatever is measured next."""

    url: str
    pid: int
    workload: Workload
    traffic: Traffic

    def warm_up(self, connections: int) -> None:
        self.top_rate(connections, 1)

    def top_rate(self, connections: int, seconds: int) -> Sample:
        if self.workload.slow:  # wrk would drop the unfinished requests, which here are much of the work
            result = saturate(self.url, self.traffic, connections, seconds).sample()
        else:
            result = wrk(self.url, self.traffic, connections, seconds)
        settle(self.pid)
        return result

    def fixed_rate(self, rate: float, connections: int, seconds: int) -> Sample:
        seconds *= 2 if self.workload.slow else 1  # for enough requests to have percentiles
        result = at_rate(self.url, self.traffic, rate, seconds, connections=connections).sample()
        settle(self.pid)
        return result


@dataclass(frozen=True)
class BareSampler:
    batches: list[Batch]
    configuration: Configuration

    def warm_up(self, connections: int) -> None:
        """Every sample begins with a run that does not count."""

    def top_rate(self, connections: int, seconds: int) -> Sample:
        return run_for(self.batches, self.configuration.batch, self.configuration.workers, seconds)


Sampler = ServerSampler | BareSampler


@contextmanager
def over_http(url: str, pid: int, home: Path, workload: Workload, traffic: Traffic) -> Iterator[Sampler]:
    """Verifies the server's answers before and after it is sampled."""
    verify(url, traffic, home, workload)
    settle(pid)
    yield ServerSampler(url, pid, workload, traffic)
    verify(url, traffic, home, workload)
