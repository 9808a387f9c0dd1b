"""Defines `opserve timings`, which runs in the user's process and prints a server's timings."""

import json
from typing import Annotated

import typer
from rich.console import Console, RenderableType

from opserve.cli import comparison, timing_tables
from opserve.cli.options import DEFAULT_URL, Token, Url, Version
from opserve.cli.timing_tables import Grouping, Report, View, duration
from opserve.client import Client

Compare = Annotated[int | None, typer.Option(help="Another version, as the baseline.")]
By = Annotated[
    Grouping,
    typer.Option(help="A row for each node, op type, group of nodes (such as a layer) or input size."),
]
Top = Annotated[int, typer.Option(min=1, help="The most rows to show.")]


def timings(
    name: Annotated[str, typer.Argument(help="The model.")],
    version: Version = None,
    compare: Compare = None,
    by: By = Grouping.node,
    top: Top = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print the server's figures as JSON.")] = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Show where a model's time goes, on its recent traffic."""
    numbers = [version] if compare is None else [compare, version]
    with Client(url, token) as client:
        reports = [client.timings(name, number) for number in numbers]
        if as_json:
            typer.echo(json.dumps(reports[0] if compare is None else reports, indent=2))
            return
        chosen = f"--version {reports[-1]['version']}" + ("" if compare is None else f" --compare {compare}")
        show(client, reports, by, top, f"`opserve bench {name} {chosen}` sends examples.")


def show(client: Client, reports: list[Report], by: Grouping, top: int, remedy: str) -> None:
    """Of one version, or of a baseline and another. `remedy` is for runs that are missing."""
    console = timing_tables.terminal()
    view = timing_tables.view_for(console, by, top)
    if len(reports) == 1:
        _show_one(console, view, reports[0], remedy)
    else:
        _show_two(console, view, client, reports, remedy)


def _show_one(console: Console, view: View, report: Report, remedy: str) -> None:
    sampled = f"{duration(report['run_us'])} a run in nodes, over {report['runs']} sampled runs"
    if report["all_runs"] > report["runs"]:
        sampled += f" that stand for {report['all_runs']}"
    console.print(f"{_title(report)}: {_why_no_nodes(report, remedy) or sampled}")
    if rows := report[f"{view.by}s"]:
        _section(console, timing_tables.shares(view, rows))
    if view.by is not Grouping.size and len(report["sizes"]) > 1:
        _section(console, timing_tables.shares(View(Grouping.size, view.top, view.wide), report["sizes"]))
    if report["batch_rows"]["count"]:
        _section(console, timing_tables.stages([report]))


def _show_two(console: Console, view: View, client: Client, reports: list[Report], remedy: str) -> None:
    by_size, numbers = View(Grouping.size, view.top, view.wide), [report["version"] for report in reports]
    pairs = comparison.common_sizes(*reports)
    if reason := _why_not_comparable(client, reports, pairs, remedy):
        console.print(
            f"{reports[0]['model']} versions {numbers[0]} and {numbers[1]} cannot be compared: {reason}"
        )
        for report in reports:
            if report["sizes"]:
                _section(console, f"Version {report['version']} has run:")
                console.print(timing_tables.shares(by_size, report["sizes"]))
        return
    for side, report in enumerate(reports):
        runs = sum(pair[side]["runs"] for pair in pairs)
        console.print(
            f"{_title(report)}: {duration(comparison.mean_run_us(pairs, side))} a run on the input sizes "
            f"that both have run ({runs} of its {report['all_runs']} runs)"
        )
    if view.by is not Grouping.size:
        if missing := [f"{_title(each)}: {why}" for each in reports if (why := _why_no_nodes(each, remedy))]:
            _section(console, "\n".join(missing))
        else:
            rows = (comparison.mixed_rows(client, report, pairs, view.by) for report in reports)
            _section(console, timing_tables.changes(view, numbers, *rows))
    if view.by is Grouping.size or len(pairs) > 1:
        sizes = [pair.before for pair in pairs], [pair.after for pair in pairs]
        _section(console, timing_tables.changes(by_size, numbers, *sizes))
    if comparison.have_the_same_traffic(reports, pairs):
        _section(console, timing_tables.stages(reports))


def _why_not_comparable(
    client: Client, reports: list[Report], pairs: list[comparison.Pair], remedy: str
) -> str:
    for report in reports:
        if not report["sizes"]:
            return f"version {report['version']} has had no request. {remedy}"
    if not comparison.take_the_same_inputs(client, reports):
        return "their inputs differ in number or datatype, so their runs cannot be matched by size."
    return "" if pairs else f"they have run inputs of different sizes. {remedy}"


def _why_no_nodes(report: Report, remedy: str) -> str:
    if report.get("unavailable") or report["runs"]:
        return str(report.get("unavailable", ""))
    if report["all_runs"]:
        return (
            "no run has been sampled yet. Profiling would slow its requests, so it waits for a pause in them."
        )
    return f"no run has been sampled yet. Send it a request first; {remedy}"


def _title(report: Report) -> str:
    return f"{report['model']} version {report['version']}"


def _section(console: Console, content: RenderableType) -> None:
    console.line()
    console.print(content)
