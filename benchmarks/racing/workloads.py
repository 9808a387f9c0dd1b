"""What the contestants are asked to do, and the ways in which one can be configured for it."""

import os
from dataclasses import dataclass
from typing import NamedTuple

CORES = len(os.sched_getaffinity(0))
CONNECTIONS = (1, 64)


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    peer_batches: tuple[int, ...]  # choices for a peer's largest batch
    bare_batches: tuple[int, ...]
    threads: int = CORES  # for one worker that has the machine to itself
    binary: bool = False
    stretch: int = 1  # of samples under load, which lose the requests that are unfinished at their end

    def seconds(self, connections: int, usual: int) -> int:
        return usual * self.stretch if connections > 1 else usual


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("mlp", "mlp", (16, 32, 64), (32, 256, 1024), threads=1),
        Workload("minilm", "minilm", (16,), (4, 16, 64)),
        Workload("image", "image", (8,), (4, 16), stretch=4),
        Workload("image-binary", "image", (8,), (), binary=True),
    )
}


class Configuration(NamedTuple):
    workers: int = 1
    threads: int = 1  # each
    batch: int = 1

    def __str__(self) -> str:
        return f"{self.workers} x {self.threads}" + (f", batch {self.batch}" if self.batch > 1 else "")


def candidates(workload: Workload, connections: int, batches: tuple[int, ...]) -> set[Configuration]:
    if connections == 1:  # a lone caller has no use for a batch or a second worker
        return {Configuration(threads=threads) for threads in (1, workload.threads)}
    splits = ((1, workload.threads), (CORES, 1))
    return {Configuration(workers, threads, batch) for workers, threads in splits for batch in (1, *batches)}
