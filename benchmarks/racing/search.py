"""Finds each contestant's best configuration, and remembers it."""

import json
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from harness.load import medians
from racing.contestants import Contestant
from racing.workloads import CONNECTIONS, CORES, Configuration, Workload

SECONDS = 1
RUN_OFF_ROUNDS = 3
CLOSE = 0.75  # of the best rate: single samples on a shared machine differ by this much


def search(home: Path, contestant: Contestant, workload: Workload, connections: int) -> Configuration:
    """One sample of each candidate, and then a run-off between the best two if they are close."""

    def rates(configurations: list[Configuration], rounds: int) -> dict[Configuration, float]:
        with ExitStack() as stack:
            sides = {}
            for configuration in configurations:
                sampler = stack.enter_context(contestant.running(home, workload, configuration))
                sampler(1, SECONDS)  # warms up
                sides[str(configuration)] = partial(sampler, connections, SECONDS)
            samples = medians(sides, rounds)
        for name, sample in samples.items():
            print(
                f"search: {workload.name} at {connections}, {contestant.title}, {name}: {sample}",
                file=sys.stderr,
            )
        return {configuration: samples[str(configuration)].rate for configuration in configurations}

    choices = sorted(contestant.candidates(workload, connections))
    if len(choices) == 1:
        return choices[0]
    found = {choice: rates([choice], 1)[choice] for choice in choices}
    first, second, *_ = sorted(found, key=found.__getitem__, reverse=True)
    if found[second] >= CLOSE * found[first]:
        found = rates([first, second], RUN_OFF_ROUNDS)
    return max(found, key=found.__getitem__)


def best(home: Path, contestant: Contestant, workload: Workload, *, afresh: bool) -> dict[int, Configuration]:
    file = home / f"configurations-{CORES}-cores.json"
    known = json.loads(file.read_text()) if file.exists() else {}
    key = f"{contestant.name} {workload.name}"
    if afresh or key not in known:
        known[key] = {count: search(home, contestant, workload, count)._asdict() for count in CONNECTIONS}
        file.write_text(json.dumps(known, indent=2))
    return {int(connections): Configuration(**fields) for connections, fields in known[key].items()}
