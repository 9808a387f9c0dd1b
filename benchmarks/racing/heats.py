"""A heat is one workload under one load, in which the contestants take turns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.processes import Neighbours
from harness.samples import Sample, median, take_turns
from racing.contestants import Contestant
from racing.samplers import ServerSampler
from racing.workloads import Configuration, Workload


@dataclass(frozen=True)
class Heat:
    workload: str
    connections: int
    samples: Mapping[str, Sequence[Sample]]
    configurations: Mapping[str, Configuration]
    remark: str  # on other work on the machine
    arrival_rate: float | None = None  # None if each connection sends as fast as it is answered

    def median(self, name: str) -> Sample:
        return median(self.samples[name])

    def __str__(self) -> str:
        if self.arrival_rate:
            return f"{self.workload}, {self.arrival_rate:,.0f} arrivals a second"
        return f"{self.workload}, {self.connections} connection{'s' * (self.connections > 1)}"


def run_heats(
    home: Path,
    workload: Workload,
    connections: int,
    entries: Mapping[Contestant, Configuration],
    *,
    rounds: int,
    seconds: int,
    fixed_rate: bool,
) -> Iterator[Heat]:
    """The top rate, and then if asked the latency of the same servers at half of the slowest one's."""
    configurations = {contestant.name: configuration for contestant, configuration in entries.items()}

    def heat(sides: Mapping[str, Callable[[], Sample]], arrival_rate: float | None = None) -> Heat:
        neighbours = Neighbours()
        samples = take_turns(sides, rounds)
        return Heat(workload.name, connections, samples, configurations, neighbours.remark(), arrival_rate)

    with ExitStack() as stack:
        samplers = {}
        for contestant, configuration in entries.items():
            samplers[contestant.name] = stack.enter_context(contestant.running(home, workload, configuration))
            samplers[contestant.name].warm_up(connections)
        sides = {name: partial(sampler.top_rate, connections, seconds) for name, sampler in samplers.items()}
        top = heat(sides)
        yield top

        servers = {name: sampler for name, sampler in samplers.items() if isinstance(sampler, ServerSampler)}
        rate = min((top.median(name).rate for name in servers), default=0) / 2
        if fixed_rate and rate:
            sides = {
                name: partial(each.fixed_rate, rate, connections, seconds) for name, each in servers.items()
            }
            yield heat(sides, rate)
