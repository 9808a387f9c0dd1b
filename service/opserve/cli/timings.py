"""`opserve timings`: where a model's time goes, as a table with bars."""

import json
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.bar import Bar
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from opserve.cli.options import DEFAULT_URL, Token, Url
from opserve.client import Client
from opserve.logs import printable

_BAR_WIDTH = 16
_WIDTH_IN_A_PIPE = 160

Report = dict[str, Any]


class Grouping(StrEnum):
    node = "node"
    op = "op"


def timings(
    name: Annotated[str, typer.Argument(help="The model.")],
    version: Annotated[int | None, typer.Option(help="The version; the default one if left out.")] = None,
    compare: Annotated[int | None, typer.Option(help="Another version, as the baseline.")] = None,
    by: Annotated[Grouping, typer.Option(help="A row for each node, or for each op type.")] = Grouping.node,
    top: Annotated[int, typer.Option(min=1, help="The most rows to show.")] = 20,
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
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_PIPE
    for report in reports:
        console.print(_headline(name, report))
    if all(report["runs"] for report in reports):
        table = _shares(reports[0], by, top) if compare is None else _changes(*reports, by=by, top=top)
        console.line()
        console.print(table)
    if all(report["batch_rows"]["count"] for report in reports):
        console.line()
        console.print(_stages(reports))


def _headline(name: str, report: Report) -> str:
    title = f"{name} version {report['version']}"
    if report.get("unavailable"):
        return f"{title}: {report['unavailable']}"
    if not report["runs"]:
        return f"{title}: no run has been sampled yet. Send it a request first."
    return f"{title}: {_time(report['run_us'])} a run in nodes, over {report['runs']} sampled runs"


def _shares(report: Report, by: Grouping, top: int) -> Table:
    rows = report[f"{by}s"]
    table = _table(by, ["count", "mean", "p50", "p99", "share"], hidden=len(rows) - top)
    for row in rows[:top]:
        times = (_time(row[key]) for key in ("mean_us", "p50_us", "p99_us"))
        bar = Bar(rows[0]["share"] or 1, 0, row["share"], color="cyan")
        table.add_row(*_labels(row, by), str(row["count"]), *times, f"{row['share']:.1%}", bar)
    return table


def _changes(before: Report, after: Report, *, by: Grouping, top: int) -> Table:
    """Time per run, with the largest changes first. Bars grow left for less time and right for more."""
    key = "name" if by is Grouping.node else "op"
    old, new = ({row[key]: row for row in report[f"{by}s"]} for report in (before, after))
    rows = old | new
    changes = {name: _run_us(new, name) - _run_us(old, name) for name in rows}
    largest = max(map(abs, changes.values()), default=0) or 1
    headers = [f"version {before['version']}", f"version {after['version']}", "change"]
    table = _table(by, headers, hidden=len(rows) - top)
    for name, change in sorted(changes.items(), key=lambda item: -abs(item[1]))[:top]:
        times = (_time(side[name]["run_us"]) if name in side else "-" for side in (old, new))
        begin, end = sorted((largest, largest + change))
        bar = Bar(2 * largest, begin, end, color="red" if change > 0 else "green")
        table.add_row(
            *_labels(rows[name], by), *times, f"{'+' if change >= 0 else '-'}{_time(abs(change))}", bar
        )
    return table


def _run_us(rows: dict[str, Report], name: str) -> float:
    return rows[name]["run_us"] if name in rows else 0.0


def _stages(reports: list[Report]) -> Table:
    """Runs of different sizes are not comparable, so the rows in a run are shown too."""
    columns = [(report, figure) for report in reports for figure in ("mean", "p50", "p99")]
    headers = [f"v{report['version']} {figure}" if len(reports) > 1 else figure for report, figure in columns]
    table = Table("stage", *(Column(header, justify="right") for header in headers), box=None)
    for stage in reports[0]["stages"]:
        table.add_row(stage, *(_time(report["stages"][stage][f"{figure}_us"]) for report, figure in columns))
    table.add_row("rows in a run", *(f"{report['batch_rows'][figure]:g}" for report, figure in columns))
    return table


def _table(by: Grouping, figures: list[str], hidden: int) -> Table:
    labels = ["node", "op"] if by is Grouping.node else ["op"]
    return Table(
        *(Column(label, overflow="fold") for label in labels),
        *(Column(header, justify="right", no_wrap=True) for header in figures),
        Column(width=_BAR_WIDTH),
        box=None,
        padding=(0, 1),
        caption=f"and {hidden} more: raise --top to see them" if hidden > 0 else None,
        caption_justify="left",
    )


def _labels(row: Report, by: Grouping) -> list[Text]:
    if by is Grouping.op:
        return [Text(printable(row["op"]))]
    name = Text(printable(row["name"]))
    if len(row["sources"]) > 1:
        name.append(f" [{len(row['sources'])} fused]", style="dim")
    return [name, Text(printable(row["op"]))]


def _time(microseconds: float) -> str:
    if microseconds < 1000:
        return f"{microseconds:.0f} us"
    return f"{microseconds / 1e3:.2f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:.2f} s"
