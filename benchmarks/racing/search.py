"""Finds each contestant's best configuration, and remembers it."""

import json
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from harness.samples import medians
from racing.answers import ContestantError
from racing.contestants import Contestant
from racing.workloads import CORES, Configuration, Workload

SECONDS = 1
RUN_OFF_SIZE = RUN_OFF_ROUNDS = 3
CLOSE = 0.75  # of the best rate: single samples on a shared machine differ by this much


def search(home: Path, contestant: Contestant, workload: Workload, connections: int) -> Configuration:
    """One sample of each candidate, and then a run-off between the best few if they are close."""
    label = f"search: {workload.name} at {connections}, {contestant.title}"

    def rates(configurations: list[Configuration], rounds: int) -> dict[Configuration, float]:
        with ExitStack() as stack:
            sides = {}
            for configuration in configurations:
                sampler = stack.enter_context(contestant.running(home, workload, configuration))
                sides[str(configuration)] = partial(sampler.top_rate, connections, SECONDS)
            samples = medians(sides, rounds)
        for name, sample in samples.items():
            print(f"{label}{', run-off' * (rounds > 1)}, {name}: {sample}", file=sys.stderr)
        return {configuration: samples[str(configuration)].rate for configuration in configurations}

    def first_samples(choices: set[Configuration]) -> dict[Configuration, float]:
        found = {}
        for choice in sorted(choices):
            try:
                found |= rates([choice], 1)
            except ContestantError as error:  # MLServer's batcher, for one, cannot mix lengths
                print(f"{label}, {choice}: left out. {error}", file=sys.stderr)
        return found

    choices = contestant.candidates(workload, connections)
    if len(choices) == 1:
        return choices.pop()
    if not (found := first_samples(choices)):
        raise ContestantError(f"{contestant.title} cannot serve {workload.name} in any configuration.")
    found |= first_samples(contestant.variations(max(found, key=found.__getitem__), connections))
    leaders = sorted(found, key=found.__getitem__, reverse=True)[:RUN_OFF_SIZE]
    if len(close := [choice for choice in leaders if found[choice] >= CLOSE * found[leaders[0]]]) > 1:
        found = rates(close, RUN_OFF_ROUNDS)
    return max(found, key=found.__getitem__)


def best(
    home: Path, contestant: Contestant, workload: Workload, connections: int, *, afresh: bool
) -> Configuration:
    file = home / f"configurations-{CORES}-cores.json"
    known = json.loads(file.read_text()) if file.exists() else {}
    key = f"{contestant.name} {workload.name} {connections}"
    if afresh or key not in known:
        known[key] = search(home, contestant, workload, connections)._asdict()
        file.write_text(json.dumps(known, indent=2))
    return Configuration(**known[key])
