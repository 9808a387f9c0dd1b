"""Races opserve against Triton, mosec and the bare runtime. Exits with 1 if a target is missed.

    python benchmarks/race.py [--triton-backend FOLDER]
    python benchmarks/race.py --contestants opserve mosec --workloads mlp --connections 64

docs/performance.md has the method.
"""

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from harness.models import add_home_option
from harness.samples import worst
from harness.targets import make_parser, show
from racing.answers import ContestantError
from racing.chart import svg
from racing.contestants import CONTESTANTS, NATIVE, TITLES, Peer, line_up
from racing.heats import Heat, run_heats
from racing.launch import install
from racing.native import add_backend_option, fault_in
from racing.search import best
from racing.tables import NATIVE_ABSENT, markdown
from racing.targets import all_figures
from racing.workloads import CONNECTIONS, WORKLOADS

BACKEND_HINT = "Give its folder in --triton-backend or RACE_TRITON_BACKEND."


def race(options: Namespace) -> Iterator[Heat]:
    home, contestants = options.home, line_up(options.contestants, options.triton_backend)
    for contestant in contestants:
        if isinstance(contestant, Peer):
            install(home, contestant.program, contestant.requirements)
    for workload in (WORKLOADS[name] for name in options.workloads):
        for connections in sorted(set(options.connections)):
            entries = {
                contestant: best(home, contestant, workload, connections, again=options.search)
                for contestant in contestants
                if contestant.enters(workload)
            }
            if entries and not options.search_only:
                yield from run_heats(
                    home,
                    workload,
                    connections,
                    entries,
                    rounds=options.rounds,
                    seconds=options.seconds,
                    fixed_rate=options.fixed_rate and connections > 1,
                )


def report(heat: Heat) -> Heat:
    for name, samples in heat.samples.items():
        poorest = f"at worst {worst(samples).rate:,.0f}/s, p99 {worst(samples).p99_ms:.2f} ms"
        print(f"{heat}: {TITLES[name]}: {heat.median(name)}; {poorest}{heat.remark}", file=sys.stderr)
    return heat


def parse_options() -> Namespace:
    parser = make_parser(__doc__, rounds=3, seconds=2)
    add_home_option(parser)
    add_backend_option(parser)
    add = parser.add_argument
    add("--contestants", nargs="+", choices=CONTESTANTS, help="default: opserve, a Triton, mosec and bare")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--connections", nargs="+", type=int, choices=CONNECTIONS, default=CONNECTIONS, help="default: both")
    add("--no-fixed-rate", dest="fixed_rate", action="store_false", help="measure only top rates")
    add(
        "--search",
        nargs="?",
        const="all",
        choices=("all", "disturbed"),
        help="search again for the best configurations, or only where other work disturbed the last search",
    )
    add("--search-only", action="store_true", help="find the configurations, and do not race")
    add("--output", type=Path, help="the folder for race.md and race.svg (default: --home)")
    options = parser.parse_args()
    if options.triton_backend and (fault := fault_in(options.triton_backend)):
        parser.error(fault)
    if NATIVE in (options.contestants or ()) and not options.triton_backend:
        parser.error(f"{NATIVE} needs Triton's native ONNX back end. {BACKEND_HINT}")
    return options


def main() -> int:
    options = parse_options()
    output = options.output or options.home
    for folder in (options.home, output):
        folder.mkdir(parents=True, exist_ok=True)
    if not options.triton_backend:
        print(f"Triton's native ONNX back end is absent. {BACKEND_HINT}", file=sys.stderr)

    try:
        heats = [report(heat) for heat in race(options)]
    except ContestantError as error:
        sys.exit(str(error))
    if options.search_only:
        return 0
    (output / "race.md").write_text(markdown(heats, options.rounds, options.seconds))
    (output / "race.svg").write_text(svg(heats))
    print(f"Wrote race.md and race.svg in {output}", file=sys.stderr)
    if not any(NATIVE in heat.samples for heat in heats):
        print(NATIVE_ABSENT)
    return show(all_figures(heats))


if __name__ == "__main__":
    sys.exit(main())
