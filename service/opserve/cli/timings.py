"""Defines `opserve timings`, which runs in the user's process and prints a server's timings as tables."""

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.bar import Bar
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from opserve.cli.options import DEFAULT_URL, Token, Url
from opserve.client import Client
from opserve.system.logs import printable

_WIDTH_IN_A_PIPE = 160
_WIDE = 120  # a narrower terminal gets fewer figures, which leaves room for the names

TimingsReport = dict[str, Any]


class Grouping(StrEnum):
    node = "node"
    op = "op"


@dataclass(frozen=True)
class _View:
    by: Grouping
    top: int
    wide: bool

    def table(self, figures: list[str], rows: int) -> Table:
        return Table(
            *([Column("node", overflow="fold")] if self.by is Grouping.node else []),
            Column("op", no_wrap=True, max_width=32 if self.wide or self.by is Grouping.op else 12),
            *(Column(header, justify="right", no_wrap=True) for header in figures),
            Column(width=16 if self.wide else 8),
            box=None,
            caption=f"and {rows - self.top} more: raise --top to see them" if rows > self.top else None,
            caption_justify="left",
        )

    def labels(self, row: TimingsReport) -> list[Text]:
        op = Text(printable(row["op"]))
        if self.by is Grouping.op:
            return [op]
        fused = f" [{len(row['sources'])} fused]" if len(row["sources"]) > 1 else ""
        return [Text.assemble(printable(row["name"]), (fused, "dim")), op]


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
        view = _View(by, top, console.width >= _WIDE)
        table = _shares(view, *reports) if compare is None else _changes(view, *reports)
        console.line()
        console.print(table)
    if all(report["batch_rows"]["count"] for report in reports):
        console.line()
        console.print(_stages(reports))


def _headline(name: str, report: TimingsReport) -> str:
    title = f"{name} version {report['version']}"
    if report.get("unavailable"):
        return f"{title}: {report['unavailable']}"
    if not report["runs"]:
        return f"{title}: no run has been sampled yet. Send it a request first."
    return f"{title}: {_time(report['run_us'])} a run in nodes, over {report['runs']} sampled runs"


def _shares(view: _View, report: TimingsReport) -> Table:
    rows = report[f"{view.by}s"]
    headers = ["count", "mean", "p50", "p99", "share"] if view.wide else ["mean", "p99", "share"]
    table = view.table(headers, len(rows))
    for row in rows[: view.top]:
        cells = {figure: _time(row[f"{figure}_us"]) for figure in ("mean", "p50", "p99")}
        cells |= {"count": str(row["count"]), "share": f"{row['share']:.1%}"}
        bar = Bar(rows[0]["share"] or 1, 0, row["share"], color="cyan")
        table.add_row(*view.labels(row), *(cells[header] for header in headers), bar)
    return table


def _changes(view: _View, before: TimingsReport, after: TimingsReport) -> Table:
    """Time per run, with the largest changes first. Bars grow left for less time and right for more."""
    key = "name" if view.by is Grouping.node else "op"
    old, new = ({row[key]: row for row in report[f"{view.by}s"]} for report in (before, after))
    rows = old | new
    changes = {name: _run_us(new, name) - _run_us(old, name) for name in rows}
    largest = max(map(abs, changes.values()), default=0) or 1
    headers = [f"version {before['version']}", f"version {after['version']}", "change"]
    table = view.table(headers, len(rows))
    for name, change in sorted(changes.items(), key=lambda item: -abs(item[1]))[: view.top]:
        times = (_time(side[name]["run_us"]) if name in side else "-" for side in (old, new))
        begin, end = sorted((largest, largest + change))
        bar = Bar(2 * largest, begin, end, color="red" if change > 0 else "green")
        table.add_row(
            *view.labels(rows[name]), *times, f"{'+' if change >= 0 else '-'}{_time(abs(change))}", bar
        )
    return table


def _run_us(rows: dict[str, TimingsReport], name: str) -> float:
    return rows[name]["run_us"] if name in rows else 0.0


def _stages(reports: list[TimingsReport]) -> Table:
    """Runs of different sizes are not comparable, so the rows in a run are shown too."""
    columns = [(report, figure) for report in reports for figure in ("mean", "p50", "p99")]
    headers = [f"v{report['version']} {figure}" if len(reports) > 1 else figure for report, figure in columns]
    table = Table("stage", *(Column(header, justify="right") for header in headers), box=None)
    for stage in reports[0]["stages"]:
        table.add_row(stage, *(_time(report["stages"][stage][f"{figure}_us"]) for report, figure in columns))
    table.add_row("rows in a run", *(f"{report['batch_rows'][figure]:g}" for report, figure in columns))
    return table


def _time(microseconds: float) -> str:
    if microseconds < 1000:
        return f"{microseconds:.0f} us"
    return f"{microseconds / 1e3:.2f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:.2f} s"
