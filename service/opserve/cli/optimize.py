"""Defines `opserve optimize`, which runs in the user's process and calls a server."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.markup import escape

from opserve.cli.examples import Example, find_examples
from opserve.cli.options import DEFAULT_URL, Json, Name, Token, Url, Version, show_problems, show_result
from opserve.cli.reports import describe_batching, in_columns
from opserve.client import Client
from opserve.errors import BadRequest
from opserve.ipc.messages import NOT_FOUND

_FEW_EXAMPLES = 50


def optimize(
    name: Name,
    int8: Annotated[bool, typer.Option("--int8", help="Quantise too. This needs --examples.")] = False,
    examples: Annotated[
        Path | None, typer.Option(help="Real inputs: /infer bodies as JSON Lines, or lines of text.")
    ] = None,
    into: Annotated[str | None, typer.Option(help="Store the result under this name.")] = None,
    activate: Annotated[
        bool, typer.Option("--activate", help="Make the result the default version.")
    ] = False,
    max_error: Annotated[
        float | None, typer.Option(min=0, help="The mean error that an output may have.  [default: 0.1]")
    ] = None,
    min_agreement: Annotated[
        float | None, typer.Option(min=0, max=1, help="The share of labels that must stay.  [default: 0.99]")
    ] = None,
    version: Version = None,
    as_json: Json = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Derive a faster version of a model, and check that it agrees. Exits with 1 if nothing is stored."""
    with Client(url, token) as client, _progress() as show:
        given = find_examples(examples, client.model(name, version))[1] if examples else []
        with _naming_lines(given):
            reply = client.optimize(
                name,
                version=version,
                precision="int8" if int8 else "exact",
                examples=[{"inputs": example.inputs} for example in given] or None,
                max_error=max_error,
                min_agreement=min_agreement,
                into=into,
                activate=activate,
                progress=show,
            )
    show_problems(reply.get("problems", ()), err=True)
    show_result(as_json, reply, [*_describe(reply["optimization"]), *_outcome(reply)])
    if reply["version"] is None:
        raise typer.Exit(1)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A spinner in a terminal, and elsewhere a line for each stage."""
    console, shown = Console(stderr=True), {""}
    if console.is_terminal:
        with console.status("Sending the examples") as status:
            yield lambda doing: status.update(escape(doing))
        return

    def show(doing: str) -> None:
        if doing not in shown:
            shown.add(doing)
            typer.echo(doing, err=True)

    yield show


@contextlib.contextmanager
def _naming_lines(examples: list[Example]) -> Iterator[None]:
    """The server knows an example by its index, and the user by its line."""
    try:
        yield
    except BadRequest as error:
        if not (examples and error.code == "invalid_examples" and error.problems and error.problems[0].path):
            raise
        index = int(error.problems[0].path.rpartition("/")[2])
        message = error.message.replace(f"Example {index}", f"{examples[index].origin} (example {index})", 1)
        raise BadRequest(message, code=error.code) from None


def _describe(report: Mapping[str, Any]) -> Iterator[str]:
    steps = (
        (
            step["name"],
            "kept" if step["kept"] else "dropped",
            _show(step["speedup"], "{:.2f}x"),
            step["reason"] or "",
        )
        for step in report["steps"]
        if step["kept"] or step["reason"] != NOT_FOUND
    )
    yield from in_columns([("step", "result", "speed-up", ""), *steps])
    if absent := [step["name"] for step in report["steps"] if step["reason"] == NOT_FOUND]:
        yield f"The graph has nothing for: {'; '.join(absent)}."
    outputs = [
        (
            each["name"],
            *(_show(each[key], "{:.3g}") for key in ("mean_error", "max_error")),
            _show(each["agreement"], "{:.1%}"),
        )
        for each in report["outputs"]
    ]
    if outputs:
        yield from ("", *in_columns([("output", "mean error", "worst error", "same label"), *outputs]))
    yield from ("", *in_columns(_facts(report)), "")


def _facts(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if speedup := report["speedup"]:
        yield "speed-up", f"{speedup['one_row']:.2f}x for one row, {speedup['batch']:.2f}x for a batch"
    if report["size_ratio"]:
        yield "size", f"{report['size_ratio']:.0%} of the original"
    if layers := report.get("layers"):
        yield "layers", f"{layers['int8']} in INT8, {len(layers['fp32'])} left in FP32"
    examples = report["examples"]
    remark = " (made up; --examples FILE gives real ones)" if examples["source"] == "made up" else ""
    if report["precision"] == "int8" and examples["judging"] < _FEW_EXAMPLES:
        remark = " (few; more would make the figures surer)"
    yield "examples", f"{examples['choosing']:,} chose, {examples['judging']:,} judged{remark}"


def _outcome(reply: Mapping[str, Any]) -> Iterator[str]:
    name, number = reply["name"], reply["version"]
    if number is None:
        yield f"Nothing was stored. {reply['optimization']['reason']}"
        return
    yield f"Batching is {describe_batching(reply)[1]}"
    if number == reply["default_version"]:
        yield f"{name} version {number} is serving, and is the default."
    else:
        yield f"{name} version {number} is serving. `opserve activate {name} {number}` makes it the default."


def _show(value: float | None, form: str) -> str | None:
    return None if value is None else form.format(value)
