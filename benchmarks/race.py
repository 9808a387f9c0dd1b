"""Races opserve against Triton, mosec, MLServer and the bare runtime. Exits with 1 if a target is missed.

    python benchmarks/race.py [--contestants opserve mosec] [--workloads mlp]

docs/performance.md has the method.
"""

import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from harness.load import medians
from harness.models import add_home_option
from harness.targets import make_parser, show
from racing.answers import ContestantError
from racing.chart import svg
from racing.contestants import CONTESTANTS, Peer
from racing.launch import install
from racing.results import Heat, all_figures, markdown
from racing.search import best
from racing.workloads import CONNECTIONS, WORKLOADS, Configuration, Workload


def run_heat(
    workload: Workload, connections: int, configurations: Mapping[str, Configuration], options: Namespace
) -> Heat:
    with ExitStack() as stack:
        sides = {}
        for name, configuration in configurations.items():
            sampler = stack.enter_context(CONTESTANTS[name].running(options.home, workload, configuration))
            sampler(connections, 1)  # warms up
            sides[name] = partial(sampler, connections, options.seconds)
        heat = Heat(workload.name, connections, medians(sides, options.rounds), configurations)
    for name, sample in heat.samples.items():
        print(f"{heat}: {CONTESTANTS[name].title}: {sample}", file=sys.stderr)
    return heat


def race(options: Namespace) -> Iterator[Heat]:
    contestants = [contestant for name, contestant in CONTESTANTS.items() if name in options.contestants]
    for contestant in contestants:
        if isinstance(contestant, Peer):
            install(options.home, contestant.name, contestant.requirements)
    for workload in (WORKLOADS[name] for name in options.workloads):
        found = {
            contestant.name: best(options.home, contestant, workload, afresh=options.search)
            for contestant in contestants
            if contestant.enters(workload)
        }
        if found:
            for connections in CONNECTIONS:
                yield run_heat(
                    workload, connections, {name: found[name][connections] for name in found}, options
                )


def main() -> int:
    parser = make_parser(__doc__, rounds=3, seconds=3)
    add_home_option(parser)
    for flag, choices in (("--contestants", CONTESTANTS), ("--workloads", WORKLOADS)):
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices), help="default: all")
    parser.add_argument("--search", action="store_true", help="search again for the best configurations")
    parser.add_argument("--output", type=Path, help="the folder for race.md and race.svg (default: --home)")
    options = parser.parse_args()
    output = options.output or options.home
    for folder in (options.home, output):
        folder.mkdir(parents=True, exist_ok=True)

    try:
        heats = list(race(options))
    except ContestantError as error:
        sys.exit(str(error))
    (output / "race.md").write_text(markdown(heats, options.rounds, options.seconds))
    (output / "race.svg").write_text(svg(heats))
    print(f"Wrote race.md and race.svg in {output}", file=sys.stderr)
    return show(all_figures(heats))


if __name__ == "__main__":
    sys.exit(main())
