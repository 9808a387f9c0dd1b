"""What the contestants are asked to do, and the ways in which one can be configured for it."""

import os
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from harness.models import SMALL_MODELS, Feed, one_row, tokens

CORES = len(os.sched_getaffinity(0))
CONNECTIONS = (1, 64)


@dataclass(frozen=True)
class Workload:
    name: str
    models: tuple[str, ...]
    peer_batches: tuple[int, ...]  # choices for a peer's largest batch
    bare_batches: tuple[int, ...]
    threads: int = CORES  # for one worker that has the machine to itself
    lengths: range | None = None  # in tokens
    binary: bool = False
    nested_lists: bool = False  # opserve is called on its own route
    different: int = 4096  # sets of values, which are sent in turn
    slow: bool = False  # under load, a reply may take seconds
    is_checked: bool = True  # its answers are compared with the bare runtime's

    def calls(self, count: int) -> Iterator[tuple[str, Feed]]:
        """A model and a row for it. Every contestant gets the same ones in the same order."""
        choose = random.Random(0).choice
        for seed in range(count):
            model = choose(self.models)
            yield model, tokens(choose(self.lengths), seed) if self.lengths else one_row(model, seed)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("mlp", ("mlp",), (16, 32, 64), (32, 256, 1024), threads=1),
        Workload("minilm", ("minilm",), (4, 16), (4, 16), slow=True),
        Workload("minilm-mixed", ("minilm",), (4, 16), (), lengths=range(8, 129), slow=True),
        Workload("image", ("image",), (8,), (4, 16), different=32, slow=True),
        Workload("image-binary", ("image",), (8,), (), binary=True, different=32),
        Workload("forest", ("forest",), (32, 64), (256,), threads=1, nested_lists=True),
        Workload("many-models", SMALL_MODELS, (32, 64), (), threads=1),
    )
}


class Configuration(NamedTuple):
    workers: int = 1
    threads: int = 1  # each
    batch: int = 1
    waits: bool = False  # for a batch to fill, where the batcher has the choice

    def __str__(self) -> str:
        batch = f", batch {self.batch}" if self.batch > 1 else ""
        return f"{self.workers} x {self.threads}{batch}{', waits' * self.waits}"


def candidates(workload: Workload, connections: int, batches: tuple[int, ...]) -> set[Configuration]:
    if connections == 1:  # a lone caller has no use for a batch or a second worker
        return {Configuration(threads=threads) for threads in (1, workload.threads)}
    splits = ((1, workload.threads), (CORES, 1))
    return {Configuration(workers, threads, batch) for workers, threads in splits for batch in (1, *batches)}
