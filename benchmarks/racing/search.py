"""Finds each contestant's best configuration, and remembers it."""

import json
import sys
from pathlib import Path

from racing.contestants import Contestant
from racing.workloads import CONNECTIONS, CORES, Configuration, Workload


def search(home: Path, contestant: Contestant, workload: Workload) -> dict[int, Configuration]:
    """For each number of connections, the candidate with the most successful requests in one sample."""
    choices = {connections: contestant.candidates(workload, connections) for connections in CONNECTIONS}
    contested = {connections: choice for connections, choice in choices.items() if len(choice) > 1}
    rates = {connections: dict.fromkeys(choice, 0.0) for connections, choice in choices.items()}
    for configuration in sorted(set().union(*contested.values())):
        with contestant.running(home, workload, configuration) as sampler:
            for connections in (count for count in contested if configuration in contested[count]):
                sample = sampler(connections, contestant.search_seconds)
                rates[connections][configuration] = sample.rate
                trial = f"{workload.name} at {connections}, {contestant.title} with {configuration}"
                print(f"search: {trial}: {sample}", file=sys.stderr)
    return {connections: max(found, key=found.__getitem__) for connections, found in rates.items()}


def best(home: Path, contestant: Contestant, workload: Workload, *, afresh: bool) -> dict[int, Configuration]:
    file = home / f"configurations-{CORES}-cores.json"
    known = json.loads(file.read_text()) if file.exists() else {}
    key = f"{contestant.name} {workload.name}"
    if afresh or key not in known:
        found = search(home, contestant, workload)
        known[key] = {connections: winner._asdict() for connections, winner in found.items()}
        file.write_text(json.dumps(known, indent=2))
    return {int(connections): Configuration(**fields) for connections, fields in known[key].items()}
