"""Who races, and how each is started and sampled."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.load import Sample, wrk
from harness.models import model_file, one_row
from harness.processes import settle
from harness.servers import serving
from racing.answers import questions, verify
from racing.bare import open_session, run_for
from racing.launch import launched
from racing.workloads import Configuration, Workload, candidates

Sampler = Callable[[int, int], Sample]  # takes connections and seconds


@dataclass(frozen=True)
class Contestant(ABC):
    name: str
    title: str
    takes_binary: bool = False

    def enters(self, workload: Workload) -> bool:
        return self.takes_binary or not workload.binary

    @abstractmethod
    def candidates(self, workload: Workload, connections: int) -> set[Configuration]: ...

    @abstractmethod
    def running(
        self, home: Path, workload: Workload, configuration: Configuration
    ) -> AbstractContextManager[Sampler]: ...


@contextmanager
def over_http(url: str, pid: int, home: Path, workload: Workload) -> Iterator[Sampler]:
    """Verifies the server's answers before and after it is sampled."""

    def sample(connections: int, seconds: int) -> Sample:
        request, _ = questions(home, workload)[0]
        result = wrk(url, [request], connections, workload.seconds(connections, seconds))
        settle(pid)
        return result

    verify(url, home, workload)
    settle(pid)
    yield sample
    verify(url, home, workload)


class Bare(Contestant):
    def candidates(self, workload: Workload, connections: int) -> set[Configuration]:
        return candidates(workload, connections, workload.bare_batches)

    @contextmanager
    def running(self, home: Path, workload: Workload, configuration: Configuration) -> Iterator[Sampler]:
        callers, threads, batch = configuration
        session, row = open_session(model_file(home, workload.model), threads), one_row(workload.model)
        yield lambda _, seconds: run_for(session, row, callers, batch, seconds)


@dataclass(frozen=True)
class Peer(Contestant):
    requirements: tuple[str, ...] = ()

    def candidates(self, workload: Workload, connections: int) -> set[Configuration]:
        return candidates(workload, connections, workload.peer_batches)

    @contextmanager
    def running(self, home: Path, workload: Workload, configuration: Configuration) -> Iterator[Sampler]:
        with (
            launched(home, self.name, workload, configuration) as (url, pid),
            over_http(url, pid, home, workload) as sampler,
        ):
            yield sampler


class Opserve(Contestant):
    """It is never configured."""

    def candidates(self, workload: Workload, connections: int) -> set[Configuration]:
        return {Configuration()}

    @contextmanager
    def running(self, home: Path, workload: Workload, configuration: Configuration) -> Iterator[Sampler]:
        with (
            serving({workload.model: model_file(home, workload.model)}) as server,
            over_http(server.url, server.process.pid, home, workload) as sampler,
        ):
            yield sampler


CONTESTANTS = {
    contestant.name: contestant
    for contestant in (
        Opserve("opserve", "opserve", takes_binary=True),
        Peer("triton", "Triton", takes_binary=True, requirements=("nvidia-pytriton==0.7.0",)),
        Peer("mosec", "mosec", requirements=("mosec==0.9.8", "orjson")),
        # MLServer's pool of workers crashes on uvloop 0.24.
        Peer("mlserver", "MLServer", requirements=("mlserver==1.7.1", "httptools", "uvloop==0.21.0")),
        Bare("bare", "Bare runtime"),
    )
}
PEERS = [name for name, contestant in CONTESTANTS.items() if isinstance(contestant, Peer)]
