"""Lays out a server's timings as tables for a terminal, in the user's process."""

import math
import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from rich.bar import Bar
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from opserve.system.logs import printable

_WIDTH_IN_A_PIPE = 160
_WIDE = 120  # a narrower terminal gets fewer figures, which leaves room for the names

Report = dict[str, Any]
Row = dict[str, Any]


class Grouping(StrEnum):
    node = "node"
    op = "op"
    group = "group"
    size = "size"

    @property
    def key(self) -> str:
        """The field that tells its rows apart."""
        return {Grouping.node: "name", Grouping.size: "id"}.get(self, self.value)


@dataclass(frozen=True)
class View:
    by: Grouping
    top: int
    wide: bool

    def table(self, figures: list[str], rows: int) -> Table:
        op = Column("op", no_wrap=True, max_width=32 if self.wide or self.by is Grouping.op else 12)
        labels = {
            Grouping.node: [Column("node", overflow="fold"), op],
            Grouping.op: [op],
            Grouping.group: [Column("group", overflow="fold")],
            Grouping.size: [Column("input such as", overflow="fold"), Column("size", justify="right")],
        }
        return Table(
            *labels[self.by],
            *(Column(header, justify="right", no_wrap=True) for header in figures),
            Column(width=16 if self.wide else 8),
            box=None,
            caption=f"and {rows - self.top} more: raise --top to see them" if rows > self.top else None,
            caption_justify="left",
        )

    def labels(self, row: Row) -> list[Text]:
        if self.by is Grouping.size:
            return [Text(printable(_largest_input(row))), Text(decimal(row["bytes"]))]
        if self.by is Grouping.group:
            return [Text(printable(row["group"])) if row["group"] else Text("(no prefix)", "dim")]
        op = Text(printable(row["op"]))
        if self.by is Grouping.op:
            return [op]
        fused = f" [{len(row['sources'])} fused]" if len(row["sources"]) > 1 else ""
        return [Text.assemble(printable(row["name"]), (fused, "dim")), op]

    def shown(self, ranked: list[Row]) -> list[Row]:
        """The first rows. Sizes and layers are then put back in their own order."""
        rows = ranked[: self.top]
        if self.by is Grouping.size:
            return sorted(rows, key=lambda row: row["bytes"])
        if self.by is Grouping.group:
            return sorted(rows, key=lambda row: re.sub(r"\d+", lambda n: n[0].zfill(12), row["group"]))
        return rows


def terminal() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_PIPE
    return console


def view_for(console: Console, by: Grouping, top: int) -> View:
    return View(by, top, console.width >= _WIDE)


def shares(view: View, rows: list[Row]) -> Table:
    headers = ["count", "mean", "p50", "p99", "share"] if view.wide else ["mean", "p99", "share"]
    headers = {
        Grouping.group: ["nodes", "a run", "share"],
        Grouping.size: ["runs", "a run", "share"],
    }.get(view.by, headers)
    ranked = sorted(rows, key=lambda row: -row["share"])
    table = view.table(headers, len(rows))
    for row in view.shown(ranked):
        bar = Bar(ranked[0]["share"] or 1, 0, row["share"], color="cyan")
        table.add_row(*view.labels(row), *(_cell(row, header) for header in headers), bar)
    return table


def changes(view: View, versions: list[int], before: list[Row], after: list[Row]) -> Table:
    """Time per run, with the largest changes first. Bars grow left for less time and right for more."""
    key = view.by.key
    old, new = ({row[key]: row["run_us"] for row in side} for side in (before, after))
    rows = {row[key]: row for row in (*before, *after)}
    change = {name: new.get(name, 0) - old.get(name, 0) for name in rows}
    largest = max(map(abs, change.values()), default=0) or 1
    table = view.table([*(f"version {number}" for number in versions), "change"], len(rows))
    for row in view.shown(sorted(rows.values(), key=lambda row: -abs(change[row[key]]))):
        times = (duration(side[row[key]]) if row[key] in side else "-" for side in (old, new))
        more = change[row[key]]
        bar = Bar(2 * largest, *sorted((largest, largest + more)), color="red" if more > 0 else "green")
        table.add_row(*view.labels(row), *times, f"{'+' if more >= 0 else '-'}{duration(abs(more))}", bar)
    return table


def stages(reports: list[Report]) -> Table:
    columns = [(report, figure) for report in reports for figure in ("mean", "p50", "p99")]
    headers = [f"v{report['version']} {figure}" if len(reports) > 1 else figure for report, figure in columns]
    table = Table("stage", *(Column(header, justify="right") for header in headers), box=None)
    for stage in reports[0]["stages"]:
        times = (duration(report["stages"][stage][f"{figure}_us"]) for report, figure in columns)
        table.add_row(stage, *times)
    table.add_row("rows in a run", *(f"{report['batch_rows'][figure]:g}" for report, figure in columns))
    return table


def duration(microseconds: float) -> str:
    if microseconds < 1000:
        return f"{microseconds:.0f} us"
    return f"{microseconds / 1e3:.2f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:.2f} s"


def _cell(row: Row, header: str) -> str:
    if header == "share":
        return f"{row['share']:.1%}"
    field = "run_us" if header == "a run" else f"{header}_us"
    return duration(row[field]) if field in row else str(row[header])


def _largest_input(size: Row) -> str:
    if not size["shapes"]:
        return "no tensor"
    name, shape = max(size["shapes"].items(), key=lambda item: math.prod(item[1]))
    return f"{name} {shape}"
