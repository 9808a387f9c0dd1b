"""Defines the options that several commands share, and prints their errors, in the user's process."""

from collections.abc import Iterable, Mapping
from importlib import metadata
from typing import Annotated

import typer

from opserve.errors import OpserveError
from opserve.system.logs import printable

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Option(envvar="OPSERVE_URL", help="The server.")]
Token = Annotated[
    str | None,
    typer.Option(
        envvar=["OPSERVE_ADMIN_TOKEN", "OPSERVE_API_TOKEN"],
        help="A bearer token; safer given by its variable.",
    ),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"opserve {metadata.version('opserve')}")
        raise typer.Exit


def show_version(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """An ONNX inference server with custom ops, safe batching and per-op timings."""


def show_problems(problems: Iterable[Mapping[str, str]], *, err: bool = False) -> None:
    for problem in problems:
        place = f" at {problem['path']}" if problem.get("path") else ""
        typer.echo(
            printable(f"{problem['severity']}{place}: {problem['message']} [{problem['code']}]"), err=err
        )


def show_error(error: OpserveError) -> None:
    if not any(problem.message in error.message for problem in error.problems):
        typer.echo(printable(f"error: {error.message}"), err=True)
    show_problems((problem.to_json() for problem in error.problems), err=True)
