"""Who races, and how each is started."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from harness.models import model_file
from harness.servers import serving
from racing.bare import make_batches, open_sessions
from racing.launch import launched
from racing.routes import Route, mosec_route, opserve_route, protocol_route, traffic
from racing.samplers import BareSampler, Sampler, over_http
from racing.workloads import Configuration, Workload, candidates

NATIVE = "triton-native"


@dataclass(frozen=True)
class Contestant(ABC):
    name: str
    title: str
    takes_binary: bool = False

    def enters(self, workload: Workload) -> bool:
        return self.takes_binary or not workload.binary

    @abstractmethod
    def candidates(self, workload: Workload, connections: int) -> set[Configuration]: ...

    def variations(self, best: Configuration) -> set[Configuration]:
        """Further settings, which are tried only on the best candidate."""
        return set()

    @abstractmethod
    def running(
        self, home: Path, workload: Workload, configuration: Configuration
    ) -> AbstractContextManager[Sampler]: ...


class Bare(Contestant):
    def candidates(self, workload: Workload, connections: int) -> set[Configuration]:
        return candidates(workload, connections, workload.bare_batches)

    @contextmanager
    def running(self, home: Path, workload: Workload, configuration: Configuration) -> Iterator[Sampler]:
        sessions = open_sessions(home, workload, configuration.threads)
        yield BareSampler(make_batches(sessions, workload, configuration.batch), configuration)


@dataclass(frozen=True, kw_only=True)
class Peer(Contestant):
    program: str  # names its environment, and its file in peers/
    requirements: tuple[str, ...]
    route: Route = protocol_route
    backend: Path | None = None
    # That takes a second or more, and mosec waits a minute for requests that wrk has abandoned.
    stop_gently: bool = False

    def candidates(self, workload: Workload, connections: int) -> set[Configuration]:
        return candidates(workload, connections, workload.peer_batches)

    @contextmanager
    def running(self, home: Path, workload: Workload, configuration: Configuration) -> Iterator[Sampler]:
        load = traffic(workload, self.route)
        peer = launched(
            home,
            self.program,
            workload,
            configuration,
            load.requests[0],
            backend=self.backend,
            stop_gently=self.stop_gently,
        )
        with peer as (url, pid), over_http(url, pid, home, workload, load) as sampler:
            yield sampler


@dataclass(frozen=True, kw_only=True)
class Triton(Peer):
    takes_binary: bool = True
    program: str = "triton"
    requirements: tuple[str, ...] = ("nvidia-pytriton==0.7.0",)

    def variations(self, best: Configuration) -> set[Configuration]:
        return {best._replace(waits=True)} if best.batch > 1 else set()


class Opserve(Contestant):
    """It is never configured."""

    def candidates(self, workload: Workload, connections: int) -> set[Configuration]:
        return {Configuration()}

    @contextmanager
    def running(self, home: Path, workload: Workload, configuration: Configuration) -> Iterator[Sampler]:
        load = traffic(workload, opserve_route)
        with (
            serving({model: model_file(home, model) for model in workload.models}) as server,
            over_http(server.url, server.process.pid, home, workload, load) as sampler,
        ):
            yield sampler


CONTESTANTS = {
    contestant.name: contestant
    for contestant in (
        Opserve("opserve", "opserve", takes_binary=True),
        Triton(NATIVE, "Native Triton"),
        Triton("triton-python", "Triton, Python", stop_gently=True),  # or its shared memory stays
        Peer("mosec", "mosec", program="mosec", requirements=("mosec==0.9.8", "orjson"), route=mosec_route),
        Peer(
            "mlserver",
            "MLServer",
            program="mlserver",
            # Its pool of workers crashes on uvloop 0.24.
            requirements=("mlserver==1.7.1", "httptools", "uvloop==0.21.0"),
            stop_gently=True,
        ),
        Bare("bare", "Bare runtime"),
    )
}
TITLES = {name: contestant.title for name, contestant in CONTESTANTS.items()}
PEERS = [name for name, contestant in CONTESTANTS.items() if isinstance(contestant, Peer)]


def line_up(names: Sequence[str] | None, backend: Path | None) -> list[Contestant]:
    """Those that are named, or else the usual four. `backend` is the folder of Triton's native back end."""
    names = names or ["opserve", NATIVE if backend else "triton-python", "mosec", "bare"]
    known = {**CONTESTANTS, NATIVE: replace(CONTESTANTS[NATIVE], backend=backend)}
    return [contestant for name, contestant in known.items() if name in names]
