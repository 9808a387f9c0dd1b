"""Finds each contestant's best configuration, and remembers it."""

import json
import statistics
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harness.processes import Neighbours
from harness.samples import take_turns
from racing.answers import ContestantError
from racing.contestants import Contestant
from racing.samplers import Sampler
from racing.workloads import CORES, Configuration, Workload

SECONDS = 1
RUN_OFF_ROUNDS = 2  # with the first sample, enough for a median
CLOSE = 0.6  # of the best rate: single samples on a shared machine differ by this much


class Winner(NamedTuple):
    configuration: Configuration
    disturbed: bool  # other work slowed a sample, so it may not be the best


class Search:
    """The leading candidates stay up after their first sample, so that the run-off need not restart them."""

    def __init__(self, home: Path, contestant: Contestant, workload: Workload, connections: int) -> None:
        self._start = partial(contestant.running, home, workload)
        self._connections = connections
        self._label = f"search: {workload.name} at {connections}, {contestant.title}"
        self._most_leaders = 2 if workload.slow else 3
        self._running: dict[Configuration, tuple[Sampler, ExitStack]] = {}
        self._rates: dict[Configuration, list[float]] = {}
        self.disturbed = False

    def _sample(self, choice: Configuration) -> float:
        neighbours = Neighbours()
        sample = self._running[choice][0].top_rate(self._connections, SECONDS)
        remark = neighbours.remark()
        self.disturbed |= bool(remark)
        print(f"{self._label}, {choice}: {sample}{remark}", file=sys.stderr)
        return sample.rate

    def _leave_out(self, choice: Configuration, error: ContestantError) -> None:
        self._rates.pop(choice, None)
        print(f"{self._label}, {choice}: left out. {error}", file=sys.stderr)

    def _stop(self, choice: Configuration) -> None:
        try:
            self._running.pop(choice)[1].close()
        except ContestantError as error:  # its answers are checked once more
            self._leave_out(choice, error)

    def ranking(self) -> list[Configuration]:
        """Other work only ever lowers a rate, so after a disturbance the highest sample is the truest."""
        figure = max if self.disturbed else statistics.median
        return sorted(self._rates, key=lambda choice: figure(self._rates[choice]), reverse=True)

    def try_once(self, choice: Configuration) -> None:
        stack = ExitStack()
        try:
            self._running[choice] = stack.enter_context(self._start(choice)), stack
        except ContestantError as error:  # MLServer's batcher, for one, cannot mix lengths
            self._leave_out(choice, error)
            return
        self._rates[choice] = [self._sample(choice)]
        leaders = self.ranking()[: self._most_leaders]
        least = CLOSE * self._rates[leaders[0]][0]
        for other in list(self._running):
            if other not in leaders or self._rates[other][0] < least:
                self._stop(other)

    def run_off(self) -> None:
        if len(self._running) > 1:
            sides = {str(choice): partial(self._sample, choice) for choice in self._running}
            further = take_turns(sides, RUN_OFF_ROUNDS)
            self._rates = {choice: self._rates[choice] + further[str(choice)] for choice in self._running}

    def close(self) -> None:
        with ExitStack() as stack:
            for choice in self._running:
                stack.callback(self._stop, choice)


def search(home: Path, contestant: Contestant, workload: Workload, connections: int) -> Winner:
    """One sample of each candidate, and then a run-off between the best few if they are close."""
    choices = contestant.candidates(workload, connections)
    if len(choices) == 1:
        return Winner(choices.pop(), disturbed=False)
    with closing(Search(home, contestant, workload, connections)) as trials:
        for choice in sorted(choices):
            trials.try_once(choice)
        for leader in trials.ranking()[:1]:
            for choice in sorted(contestant.variations(leader)):
                trials.try_once(choice)
        trials.run_off()
    if not (ranking := trials.ranking()):
        raise ContestantError(f"{contestant.title} cannot serve {workload.name} in any configuration.")
    return Winner(ranking[0], trials.disturbed)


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
