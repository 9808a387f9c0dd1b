"""Defines `opserve inspect`, which runs in the user's process and calls a server."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from opserve.cli.options import DEFAULT_URL, Json, Name, Token, Url, Version, show_result
from opserve.cli.remote import Inputs, read_request
from opserve.cli.reports import in_columns
from opserve.client import Client
from opserve.codecs._compiled import write_json


def inspect(
    name: Name,
    inputs: Inputs = None,
    tensor: Annotated[
        list[str] | None, typer.Option(help="A tensor whose values to show. Repeatable.")
    ] = None,
    version: Version = None,
    as_json: Json = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Run one input, and show every tensor inside the model and where a NaN or a failure begins."""
    request = read_request(inputs)
    with Client(url, token) as client:
        report = client.inspect(
            name, request["inputs"], tensors=tensor or request.get("tensors"), version=version
        )
    if as_json:
        typer.echo(write_json(report))
    else:
        show_result(False, None, _lines(report))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    def row(tensor: dict[str, Any]) -> tuple[Any, ...]:
        figures = ("" if tensor[key] is None else f"{tensor[key]:.4g}" for key in ("min", "max", "mean"))
        return tensor["name"], tensor["node"], _type(tensor), *figures, tensor["non_finite"] or ""

    yield from in_columns(
        [("tensor", "node", "type", "min", "max", "mean", "non-finite"), *map(row, report["tensors"])]
    )
    for tensor in report["tensors"]:
        if "data" in tensor:
            yield f"{tensor['name']} = {write_json(tensor['data']).decode()}"
    if first := report["first_non_finite"]:
        yield f"The first NaN or infinity is in {first['tensor']!r}, from {first['node']!r} ({first['op']})."
    if failed := report["failed"]:
        yield failed["message"]
        yield (
            "It was given " + ", ".join(f"{each['name']} ({_type(each)})" for each in failed["inputs"]) + "."
        )


def _type(tensor: dict[str, Any]) -> str:
    return " ".join(str(tensor[key]) for key in ("kind", "datatype", "shape") if tensor.get(key) is not None)
