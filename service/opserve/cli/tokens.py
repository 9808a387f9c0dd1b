"""Defines `opserve token`, which makes a token in the user's process."""

import hashlib
import json
import secrets
from enum import StrEnum
from typing import Annotated

import typer

from opserve.cli.options import Json
from opserve.errors import BadRequest


class Role(StrEnum):
    infer = "infer"
    admin = "admin"


def token(
    name: Annotated[
        str, typer.Argument(help="Who holds it, for the history and the log.", show_default=False)
    ],
    role: Annotated[Role, typer.Option(help="infer calls and describes; admin also changes.")] = Role.infer,
    models: Annotated[
        list[str] | None,
        typer.Option(help="A pattern of names, such as 'search-*'. Repeatable; all by default."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a token. It goes to standard error, and its entry for the --tokens file to standard output."""
    patterns = [part.strip() for given in models or () for part in given.split(",")]
    if not all(text.strip() and text.isprintable() and len(text) <= 128 for text in (name, *patterns)):
        raise BadRequest(
            "A token's name, and each pattern of its models, needs 1 to 128 printable characters."
        )
    secret = f"ops_{secrets.token_urlsafe(32)}"
    fields = {"name": name, "sha256": hashlib.sha256(secret.encode()).hexdigest(), "role": role.value}
    entry = fields | ({"models": patterns} if patterns else {})
    # Printable text, and lists of it, are written alike in JSON and TOML.
    lines = "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in entry.items())
    if as_json:
        typer.echo(json.dumps({"token": secret, **entry, "entry": f"[[token]]\n{lines}"}, indent=2))
    else:
        typer.echo(f"The token, which is not stored anywhere: {secret}", err=True)
        typer.echo(f"\n[[token]]\n{lines}", nl=False)
