"""Defines the options that commands share, and prints their results and errors, in the user's process."""

import json
import math
import sys
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from opserve.errors import BadRequest, OpserveError, Unauthorized
from opserve.system.logs import printable

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Option(envvar="OPSERVE_URL", help="The server.")]
Token = Annotated[
    str | None,
    typer.Option(
        envvar=["OPSERVE_TOKEN", "OPSERVE_ADMIN_TOKEN", "OPSERVE_API_TOKEN"],
        help="A bearer token; safer given by its variable.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, also for an error.")]
Name = Annotated[str, typer.Argument(help="The model's name.", show_default=False)]
Version = Annotated[int | None, typer.Option(help="The version; the default one if left out.")]


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise typer.BadParameter("It must be a finite number.")
    return number


Strict = Annotated[bool, typer.Option("--strict", help="Refuse for any warning that a caller would feel.")]
ChecksPath = Annotated[
    Path | None,
    typer.Option(
        exists=True, help="Expected answers: JSON Lines, a table, or a folder with test_data_set_* folders."
    ),
]
Rtol = Annotated[float, typer.Option(min=0, callback=_finite, help="The relative error that checks allow.")]
Atol = Annotated[float, typer.Option(min=0, callback=_finite, help="The absolute error that checks allow.")]
MinAgreement = Annotated[
    float, typer.Option(min=0, max=1, callback=_finite, help="The share of the checks' rows that must hold.")
]


class Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A script that asked for JSON gets it for a missing file too."""
        try:
            return super().invoke(ctx)
        except typer.BadParameter as error:
            show_result("--json" in sys.argv, BadRequest(error.format_message()).to_json(), [])
            raise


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


def show_result(as_json: bool, result: object, lines: Iterable[str]) -> None:
    for line in [json.dumps(result, indent=2)] if as_json else map(printable, lines):
        typer.echo(line)


def show_error(error: OpserveError, *, as_json: bool = False) -> None:
    show_result(as_json, error.to_json(), [])
    if not any(problem.message in error.message for problem in error.problems):
        typer.echo(printable(f"error: {error.message}"), err=True)
    show_problems((problem.to_json() for problem in error.problems), err=True)
    if isinstance(error, Unauthorized):
        typer.echo("This command sends the token in the variable OPSERVE_TOKEN.", err=True)
