"""Defines `opserve score`, which runs in the user's process and sends a file's rows to a server."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.progress import Progress

from opserve.cli.options import DEFAULT_URL, Json, Name, Token, Url, Version, show_result
from opserve.client import Client
from opserve.client.tables import format_of
from opserve.codecs.fields import listed
from opserve.errors import BadRequest
from opserve.extras import need


def score(
    name: Name,
    file: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="A .csv, .parquet or .jsonl file.")
    ],
    out: Annotated[
        Path, typer.Option("--out", "-o", dir_okay=False, help="The file to write, in any of those formats.")
    ],
    on_error: Annotated[
        Literal["stop", "keep"], typer.Option(help="With keep, a bad row gets a message in an error column.")
    ] = "stop",
    output: Annotated[
        list[str] | None, typer.Option(help="An output to add. Repeatable; all by default.")
    ] = None,
    encoding: Annotated[str, typer.Option(help="The encoding of FILE, such as cp1252.")] = "utf-8",
    decimal: Annotated[Literal[".", ","], typer.Option(help="The decimal mark in a CSV file.")] = ".",
    version: Version = None,
    as_json: Json = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Add a model's outputs to each row of a file."""
    need("pyarrow", "tables", "Scoring a file")
    from opserve.client.tables.files import score_file
    from opserve.client.tables.readers import open_table

    format_of(out)
    if not file.is_file():
        raise BadRequest(f"{file} is not a regular file; save the rows first.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to remove the partial file
    console = Console(stderr=True)
    try:
        with (
            Client(url, token) as client,
            Progress(console=console, transient=True, disable=not console.is_terminal) as bar,
        ):
            task = bar.add_task("Scoring", total=1)
            scorer, reader = client._scorer(name, version, output), open_table(file, encoding, decimal)
            tally = score_file(
                *(scorer, reader, out, on_error == "keep"),
                lambda so_far: bar.update(task, completed=so_far.share, description=f"{so_far.rows:,} rows"),
            )
    except OSError as error:
        cause = error.strerror or str(error)
        raise BadRequest(
            f"{file} cannot be scored into {out} ({cause}); check both paths and the disk."
        ) from None
    filled = scorer.fields.only_filled(reader.schema.names)
    lines = [
        f"Wrote {tally.rows:,} row{'s' * (tally.rows != 1)} to {out}, scored by {name} version "
        f"{scorer.version}."
    ]
    lines += [f"Rows with an error instead: {tally.failed:,}."] * bool(tally.failed)
    lines += [f"Empty rows left out: {reader.empty_rows:,}."] * bool(reader.empty_rows)
    lines += [f"Columns that the file lacks, taken from the fill setting: {listed(filled)}."] * bool(filled)
    result = {"model": name, "version": scorer.version, "rows": tally.rows, "failed": tally.failed}
    show_result(as_json, result | {"empty": reader.empty_rows, "filled": filled}, lines)
