"""Writes the lines that several commands print about a model, in the user's process."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opserve.models.admission import describe_error

Fact = tuple[str, str]


def in_columns(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def describe_ports(model: Mapping[str, Any]) -> list[Fact]:
    return [
        (side[:-1], f"{port['name']}  {port['datatype']} {port['shape']}")
        for side in ("inputs", "outputs")
        for port in model[side]
    ]


def describe_batching(model: Mapping[str, Any]) -> Fact:
    return "batching", f"{'on' if model['batching']['enabled'] else 'off'}: {model['batching']['reason']}"


def describe_checks(checked: Mapping[str, Any]) -> str:
    held = f"{checked['rows'] - checked['differing']:,} of {checked['rows']:,} rows hold"
    worst = checked["worst"]
    return f"{held}; the worst error is {describe_error(worst)}" if worst and worst["error"] else held


def describe_traffic(model: dict[str, Any]) -> list[str]:
    """For after a change of the default version, which such a model's callers would not notice."""
    traffic = model["settings"].get("traffic")
    return [f"Requests that name no version still follow the traffic setting, {traffic}."] if traffic else []
