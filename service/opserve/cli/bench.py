"""Defines `opserve bench`, which sends the same examples to one or two versions from the user's process."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.table import Column, Table

from opserve.cli.examples import Example, find_examples
from opserve.cli.options import DEFAULT_URL, Name, Token, Url, Version
from opserve.cli.timing_tables import Grouping, Report, duration, terminal
from opserve.cli.timings import By, Compare, Top, show
from opserve.client import Client
from opserve.errors import BadRequest, OpserveError
from opserve.system.logs import printable

_REQUESTS = 100
_SAMPLE_SECONDS = 10  # to wait for one; a large graph is profiled only once the requests have stopped
_FIGURES = ("mean", "p50", "p99")


def bench(
    name: Name,
    version: Version = None,
    compare: Compare = None,
    examples: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="JSON Lines of /infer bodies, or plain lines for a text model. "
            "Without it: the model's example setting, or else made-up input.",
        ),
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(
            min=1, help=f"How many each version gets; by default {_REQUESTS}, or every example once."
        ),
    ] = None,
    by: By = Grouping.node,
    top: Top = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Send the same examples to one or two versions, and show their timings."""
    with Client(url, token) as client:
        models = [client.model(name, each) for each in ([version] if compare is None else [compare, version])]
        numbers = [model["version"] for model in models]
        if len(set(numbers)) < len(numbers):
            raise BadRequest(
                f"Version {compare} would be compared with itself; name the other with --version."
            )
        source, found = find_examples(examples, models[-1])
        count = requests or max(_REQUESTS, len(found))
        times = _send_in_turn(client, name, numbers, found[:count], count)
        reports = [_sampled_timings(client, name, number) for number in numbers]
        results = [
            {"version": number, "requests": count, **_figures(times[number]), "timings": report}
            for number, report in zip(numbers, reports, strict=True)
        ]
        if as_json:
            typer.echo(json.dumps({"model": name, "examples": source, "versions": results}, indent=2))
            return
        console = terminal()
        console.print(printable(f"Requests from {source}, one at a time, as this client timed them:"))
        console.print(_round_trips(results), "")
        show(client, reports, by, top, "Other traffic is in their timings too; reset those, and try again.")


def _send_in_turn(
    client: Client, name: str, numbers: list[int], examples: list[Example], count: int
) -> dict[int, list[float]]:
    """Each version's times in microseconds. They take turns, so that a busy machine slows both alike."""
    ready = [each._replace(inputs={key: _as_array(x) for key, x in each.inputs.items()}) for each in examples]
    for number in numbers:
        _send(client, name, number, ready[0])  # not timed, since it may load the version
    times: dict[int, list[float]] = {number: [] for number in numbers}
    for turn in range(count):
        for number in numbers[:: -1 if turn % 2 else 1]:
            times[number].append(_send(client, name, number, ready[turn % len(ready)]))
    return times


def _send(client: Client, name: str, number: int, example: Example) -> float:
    begun = time.perf_counter()
    try:
        client.infer(name, example.inputs, outputs=example.outputs, version=number)
    except OpserveError as error:
        raise OpserveError(f"{example.origin} failed on version {number}: {error.message}") from None
    return (time.perf_counter() - begun) * 1e6


def _as_array(value: Any) -> Any:
    """Numbers are converted once, or a large example's time would be mostly the client's."""
    try:
        array = np.asarray(value)
    except ValueError:  # it is ragged, as a sequence may be
        return value
    return array if array.size and array.dtype.kind in "iuf" else value


def _sampled_timings(client: Client, name: str, number: int) -> Report:
    give_up = time.monotonic() + _SAMPLE_SECONDS
    while True:
        report = client.timings(name, number)
        if report["runs"] or report.get("unavailable") or time.monotonic() > give_up:
            return report
        time.sleep(0.1)


def _figures(times: list[float]) -> dict[str, float]:
    values = np.mean(times), *np.percentile(times, (50, 99), method="inverted_cdf")
    return {f"{figure}_us": round(float(value), 2) for figure, value in zip(_FIGURES, values, strict=True)}


def _round_trips(results: list[dict[str, Any]]) -> Table:
    table = Table(
        *(Column(header, justify="right") for header in ("version", "requests", *_FIGURES)), box=None
    )
    for result in results:
        times = (duration(result[f"{figure}_us"]) for figure in _FIGURES)
        table.add_row(str(result["version"]), str(result["requests"]), *times)
    return table
