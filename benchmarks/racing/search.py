"""Finds each contestant's best configuration, and remembers it."""

import json
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harness.processes import Neighbours
from harness.samples import medians
from racing.answers import ContestantError
from racing.contestants import Contestant
from racing.workloads import CORES, Configuration, Workload

SECONDS = 1
RUN_OFF_ROUNDS = 3
CLOSE = 0.6  # of the best rate: single samples on a shared machine differ by this much


class Winner(NamedTuple):
    configuration: Configuration
    disturbed: bool  # other work slowed a sample, so it may not be the best


def search(home: Path, contestant: Contestant, workload: Workload, connections: int) -> Winner:
    """One sample of each candidate, and then a run-off between the best few if they are close."""
    remarks = []
    label = f"search: {workload.name} at {connections}, {contestant.title}"

    def rates(configurations: list[Configuration], rounds: int) -> dict[Configuration, float]:
        with ExitStack() as stack:
            sides = {}
            for configuration in configurations:
                sampler = stack.enter_context(contestant.running(home, workload, configuration))
                sides[str(configuration)] = partial(sampler.top_rate, connections, SECONDS)
            neighbours = Neighbours()
            samples = medians(sides, rounds)
            remarks.append(neighbours.remark())
        for name, sample in samples.items():
            print(f"{label}{', run-off' * (rounds > 1)}, {name}: {sample}{remarks[-1]}", file=sys.stderr)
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
        return Winner(choices.pop(), disturbed=False)
    if not (found := first_samples(choices)):
        raise ContestantError(f"{contestant.title} cannot serve {workload.name} in any configuration.")
    found |= first_samples(contestant.variations(max(found, key=found.__getitem__)))
    leaders = sorted(found, key=found.__getitem__, reverse=True)[: 2 if workload.slow else 3]
    if len(close := [choice for choice in leaders if found[choice] >= CLOSE * found[leaders[0]]]) > 1:
        run_off = rates(close, RUN_OFF_ROUNDS)
        # Other work only ever lowers a rate, so after a disturbed run-off the higher of the two is the truer.
        found = {
            choice: max(rate, found[choice]) if remarks[-1] else rate for choice, rate in run_off.items()
        }
    return Winner(max(found, key=found.__getitem__), any(remarks))


def best(
    home: Path, contestant: Contestant, workload: Workload, connections: int, *, again: str | None
) -> Configuration:
    """`again` says which of the remembered searches to repeat: "all", "disturbed" or none."""
    file = home / f"configurations-{CORES}-cores.json"
    known = json.loads(file.read_text()) if file.exists() else {}
    key = f"{contestant.name} {workload.name} {connections}"
    if key not in known or again == "all" or (again == "disturbed" and known[key].get("disturbed")):
        winner = search(home, contestant, workload, connections)
        known[key] = winner.configuration._asdict() | {"disturbed": winner.disturbed}
        file.write_text(json.dumps(known, indent=2))
    if known[key].pop("disturbed", False):
        print(f"The search for {key} was DISTURBED. Repeat it with --search disturbed.", file=sys.stderr)
    return Configuration(**known[key])
