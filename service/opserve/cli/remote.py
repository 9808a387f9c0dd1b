"""Defines `opserve upload` and `opserve infer`, which run in the user's process and call a server."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from opserve.cli.options import (
    DEFAULT_URL,
    Atol,
    ChecksPath,
    Json,
    MinAgreement,
    Name,
    Rtol,
    Strict,
    Token,
    Url,
    Version,
    show_problems,
    show_result,
)
from opserve.cli.reports import describe_batching, describe_checks, describe_traffic
from opserve.client import Client
from opserve.codecs._compiled import write_json
from opserve.codecs.json_errors import explain_json_error
from opserve.errors import BadRequest
from opserve.models.admission import ATOL, RTOL

Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        help="NAME=JSON or NAME=@FILE.npy for each input; or an /infer body, as text or a file. "
        "Without any, the body is read from standard input.",
        show_default=False,
    ),
]


def upload(
    name: Name,
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="An .onnx file or a .json spec.")],
    activate: Annotated[bool, typer.Option(help="Make it the default version.")] = True,
    note: Annotated[str | None, typer.Option(help="Kept with the version, such as a commit.")] = None,
    strict: Strict = False,
    force: Annotated[
        bool,
        typer.Option("--force", help="Store it if it loads, whatever the example, checks or strict say."),
    ] = False,
    checks: ChecksPath = None,
    rtol: Rtol = RTOL,
    atol: Atol = ATOL,
    min_agreement: MinAgreement = 1,
    as_json: Json = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Upload a model with its external data, or a spec, and serve it."""
    with Client(url, token) as client, upload_bar() as advance:
        served = client.upload(
            name,
            file,
            activate=activate,
            progress=advance,
            note=note,
            strict=strict,
            force=force,
            checks=checks,
            rtol=rtol,
            atol=atol,
            min_agreement=min_agreement,
        )
    show_problems(served["problems"], err=True)
    lines = [f"Checks: {describe_checks(served['checks'])}."] if checks else []
    show_result(as_json, served, [*describe_upload(served, activate), *lines])


@contextlib.contextmanager
def upload_bar() -> Iterator[Callable[[int, int], None]]:
    """Gives an upload's `progress`, which shows only on a terminal."""
    columns = TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TransferSpeedColumn()
    console = Console(stderr=True)
    bar = Progress(*columns, console=console, transient=True)
    with bar if console.is_terminal else contextlib.nullcontext():
        task = bar.add_task("Uploading", total=None)
        yield lambda sent, total: bar.update(
            task, completed=sent, total=total, description="Uploading" if sent < total else "Validating"
        )


def describe_upload(served: dict[str, Any], activate: bool) -> list[str]:
    default = "the default" if served["version"] == served["default_version"] else "not the default"
    if activate and default != "the default" and served["settings"].get("pinned"):
        default += ", because the model is pinned"
    return [
        f"{served['name']} version {served['version']} is serving, and is {default}.",
        f"Batching is {describe_batching(served)[1]}",
        *describe_traffic(served),
    ]


def infer(
    name: Name,
    inputs: Inputs = None,
    output: Annotated[
        list[str] | None, typer.Option(help="An output to give. Repeatable; all by default.")
    ] = None,
    version: Version = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print an error as JSON too.")] = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Run a model, and print its outputs as JSON."""
    request = read_request(inputs)
    with Client(url, token) as client:
        outputs = client.infer(
            name, request["inputs"], outputs=output or request.get("outputs"), version=version
        )
    members = (f"{json.dumps(key)}: {write_json(value).decode()}" for key, value in outputs.items())
    typer.echo(f'{{"outputs": {{{", ".join(members)}}}}}')


def as_request(body: Any) -> dict[str, Any]:
    """An /infer body, which may also be the inputs alone."""
    if not isinstance(body, dict):
        raise BadRequest('The body must be a JSON object such as {"inputs": {"x": [[1, 2]]}}.')
    if not isinstance(body.get("inputs"), dict):
        return {"inputs": body}
    if not isinstance(body.get("outputs"), list | str | None):
        raise BadRequest('"outputs" must be a list of names.')
    return body


def read_request(arguments: list[str] | None) -> dict[str, Any]:
    if not arguments and sys.stdin.isatty():
        raise BadRequest("Give the inputs, as in 'x=[[1, 2]]', or - to type a body.")
    arguments = arguments or ["-"]
    first = arguments[0]
    if first.lstrip().startswith("[") and first.rstrip().endswith("]") and "=" not in first:
        raise BadRequest("The input has no name; give it as in 'x=[[1, 2]]'.")
    if len(arguments) == 1 and (first.lstrip().startswith("{") or "=" not in first):
        return as_request(_read_value(first if first.lstrip().startswith(("{", "@")) else f"@{first}"))
    pairs = [argument.partition("=") for argument in arguments]
    if not all(equals for _, equals, _ in pairs):
        raise BadRequest("Give each input as NAME=JSON or NAME=@FILE, or one whole body.")
    if len({name for name, _, _ in pairs}) < len(pairs):
        raise BadRequest("An input is given twice; give each once.")
    return {"inputs": {name: _read_value(value) for name, _, value in pairs}}


def _read_value(text: str) -> Any:
    """JSON, or after @ a file of JSON or a .npy file."""
    try:
        if text == "@-":
            return json.loads(sys.stdin.buffer.read())
        if text.startswith("@"):
            path = Path(text[1:])
            return _read_array(path) if path.suffix.lower() == ".npy" else json.loads(path.read_bytes())
        return json.loads(text)
    except OSError as error:
        raise BadRequest(f"{error.filename} cannot be read ({error.strerror}); check the path.") from None
    except (ValueError, RecursionError) as error:
        source = "Standard input" if text == "@-" else text.removeprefix("@")[:80]
        if text.startswith("@") or text.lstrip().startswith(("{", "[")):
            raise BadRequest(explain_json_error(source, error)) from None
        fault = f"{source} is not JSON" if text.strip() else "An input's value is empty"
        raise BadRequest(f"""{fault}; write it as in 'x=[[1, 2]]' or 'text=["a cat"]'.""") from None


def _read_array(path: Path) -> Any:
    try:
        return np.load(path)
    except EOFError:
        raise BadRequest(f"{path} is empty; save the array again with numpy.save.") from None
    except ValueError as error:
        raise BadRequest(f"{path} is not valid .npy data: {error}") from None
