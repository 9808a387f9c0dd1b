"""Compares two versions' timings in the user's process, on the input sizes that both have run."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from opserve.cli.timing_tables import Grouping, Report, Row
from opserve.client import Client

_ALIKE = 0.15  # how far the mean rows and bytes of two sizes may differ
_MOST_SIZES = 16  # whose nodes are asked for


class Pair(NamedTuple):
    """One size, as each version has run it."""

    before: Row
    after: Row

    @property
    def weight(self) -> int:
        """The same for both, so that neither version's own mix of sizes enters the comparison."""
        return int(self.before["runs"] + self.after["runs"])


def take_the_same_inputs(client: Client, reports: Sequence[Report]) -> bool:
    """Otherwise the same number of bytes is not the same request."""
    described = (client.model(report["model"], report["version"]) for report in reports)
    before, after = (sorted(port["datatype"] for port in each["inputs"]) for each in described)
    return before == after


def common_sizes(before: Report, after: Report) -> list[Pair]:
    """Those with the most time first."""
    others = {size["id"]: size for size in after["sizes"]}
    pairs = [Pair(size, others[size["id"]]) for size in before["sizes"] if size["id"] in others]
    alike = [
        pair for pair in pairs if all(_is_close(*(side[key] for side in pair)) for key in ("rows", "bytes"))
    ]
    return sorted(alike, key=lambda pair: -pair.weight * pair.before["run_us"])[:_MOST_SIZES]


def mean_run_us(pairs: Sequence[Pair], side: int) -> float:
    return float(sum(pair.weight * pair[side]["run_us"] for pair in pairs) / sum(p.weight for p in pairs))


def mixed_rows(client: Client, report: Report, pairs: Sequence[Pair], by: Grouping) -> list[Row]:
    """A version's rows, with their time in a mean run of these sizes."""
    rows: dict[str, Row] = {}
    whole = sum(pair.weight for pair in pairs)
    for pair in pairs:
        for row in client.timings(report["model"], report["version"], size=pair.before["id"])[f"{by}s"]:
            mixed = rows.setdefault(row[by.key], row | {"run_us": 0})
            mixed["run_us"] += row["run_us"] * pair.weight / whole
    return list(rows.values())


def have_the_same_traffic(reports: Sequence[Report], pairs: Sequence[Pair]) -> bool:
    """Whether each size has about the same share of both versions' runs."""
    before, after = (report["all_runs"] for report in reports)
    overlap = sum(min(pair.before["runs"] / before, pair.after["runs"] / after) for pair in pairs)
    return bool(overlap > 0.98)


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_ALIKE)
