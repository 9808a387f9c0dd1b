"""Defines `opserve verify`, which reads a store in the user's process and needs no server."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from opserve.cli.options import Json, show_problems, show_result
from opserve.store.verification import verify_store


def verify(
    store: Annotated[
        str, typer.Argument(envvar="OPSERVE_STORE", help="A folder, or s3://bucket/prefix.")
    ] = "opserve-store",
    as_json: Json = False,
) -> None:
    """Check every log entry and file of a store or its backup. The exit status is 1 if any is damaged."""
    with tempfile.TemporaryDirectory(prefix="opserve-") as cache:
        found = verify_store(store, Path(cache))
    problems = [problem.to_json() for problem in found.problems]
    counts = f"Models: {found.models}. Versions: {found.versions}. Log entries: {found.entries}."
    summary = f"{store} is {'damaged' if problems else 'whole'}. {counts}"
    show_result(as_json, {"valid": not problems, **asdict(found), "problems": problems}, [summary])
    if not as_json:
        show_problems(problems)
    raise typer.Exit(1 if problems else 0)
