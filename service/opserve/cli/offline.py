"""Defines `opserve validate`, `build` and `ops`, which run in the user's process and need no server.

They start the same workers that a server does, so their results are the same as a server's.
"""

import asyncio
import json
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from opserve.cli.options import show_problems
from opserve.cli.serve import read_settings
from opserve.errors import BadRequest, InvalidModel, NotFound
from opserve.graph.problems import suggest
from opserve.models.changes import Changes, refusal_report
from opserve.models.registry import Registry
from opserve.settings import ModelSettings
from opserve.supervisor.fork_client import ForkClient
from opserve.supervisor.supervisor import Supervisor
from opserve.system.logs import configure_logging, printable

T = TypeVar("T")

File = Annotated[Path, typer.Argument(exists=True, dir_okay=False, show_default=False)]
Ops = Annotated[list[str] | None, typer.Option("--ops", help="A file, module or library of custom ops.")]
Models = Annotated[list[Path] | None, typer.Option(help="A folder of models that a spec inlines.")]
Store = Annotated[str | None, typer.Option(help="A store with models that a spec inlines.")]
Kernels = Annotated[bool | None, typer.Option("--allow-kernels", help="Accept OpenCL kernels.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def validate(
    file: File,
    as_json: Json = False,
    ops: Ops = None,
    allow_kernels: Kernels = None,
    models: Models = None,
    store: Store = None,
) -> None:
    """Check a model, or a .json spec, as an upload would. The exit status is 1 if it is not valid."""

    async def check(registry: Registry) -> dict[str, Any]:
        folder = registry.supervisor.scratch / "model"
        folder.mkdir()
        try:
            if file.suffix.lower() == ".json":
                path = await _build(registry, file, folder, portable=False)
            else:
                path = await registry.supervisor.copy(file.absolute(), folder)
        except InvalidModel as error:
            return refusal_report(error)
        return await Changes(registry).validate(path, ModelSettings())

    report = _with_workers(check, ops=ops, allow_kernels=allow_kernels, models=models, store=store)
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    else:
        _show_report(file, report)
    raise typer.Exit(0 if report["valid"] else 1)


def build(
    spec: File,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The .onnx file to write.")],
    portable: Annotated[
        bool, typer.Option("--portable", help="Expand compiled ops into standard ones.")
    ] = False,
    ops: Ops = None,
    allow_kernels: Kernels = None,
    models: Models = None,
    store: Store = None,
) -> None:
    """Build an .onnx file from a JSON spec."""
    if output.exists() and output.samefile(spec):
        raise BadRequest(f"{output} is the spec itself; give another name after -o.")

    async def write(registry: Registry) -> None:
        built = await _build(registry, spec, registry.supervisor.scratch, portable=portable)
        try:
            shutil.copyfile(built, output)
        except OSError as error:
            raise BadRequest(
                f"{output} cannot be written ({error.strerror}); give another path after -o."
            ) from None

    _with_workers(write, ops=ops, allow_kernels=allow_kernels, models=models, store=store)
    typer.echo(f"Wrote {output}.")


def ops(
    name: Annotated[
        str | None, typer.Argument(help="An op to show in full, or part of a name or domain.")
    ] = None,
    as_json: Json = False,
    ops: Ops = None,
) -> None:
    """List the operators that can be run."""
    known = json.loads(_with_workers(lambda registry: registry.supervisor.catalogue(), ops=ops))
    exact = [op for op in known if op["name"] == name]
    chosen = exact or [op for op in known if (name or "").lower() in f"{op['domain']}.{op['name']}".lower()]
    if not chosen:
        hint = suggest(name or "", [op["name"] for op in known], "`opserve ops` lists them.")
        raise NotFound(f"No op matches {name!r}: {hint}")
    if as_json:
        typer.echo(json.dumps(chosen, indent=2))
        return
    for op in chosen:
        summary = "" if exact else _one_line(op["doc"])[:60]
        typer.echo(
            printable(f"{op['name']:34} {op['domain']:14} {','.join(op['backends']):11} {summary}").rstrip()
        )
        if exact:
            _show_op(op)


def _with_workers(work: Callable[[Registry], Awaitable[T]], **flags: Any) -> T:
    settings = read_settings(**flags, log_level="warning", sample_timings=False)
    configure_logging(settings.log_format, settings.log_level)
    supervisor = Supervisor(settings, ForkClient())

    async def run() -> T:
        await supervisor.open()
        return await work(Registry(settings, supervisor))

    try:
        return asyncio.run(run())
    finally:
        supervisor.close()


async def _build(registry: Registry, spec: Path, folder: Path, *, portable: bool) -> Path:
    await registry.watcher.scan_folders()
    return await Changes(registry).build(spec.absolute(), folder, portable=portable)


def _show_report(file: Path, report: dict[str, Any]) -> None:
    typer.echo(printable(f"{file} is {'valid' if report['valid'] else 'not valid'}."))
    if report["valid"]:
        lines = [
            f"{side[:-1]:9}{p['name']}  {p['datatype']} {p['shape']}"
            for side in ("inputs", "outputs")
            for p in report[side]
        ]
        lines += [
            "opsets   " + ", ".join(f"{domain} {version}" for domain, version in report["opsets"].items()),
            "ops      " + ", ".join(f"{count} {op}" for op, count in report["op_counts"].items()),
            f"size     {report['size_bytes']:,} bytes",
            f"batching {'on' if report['batching']['enabled'] else 'off'}: {report['batching']['reason']}",
        ]
        typer.echo("\n".join(map(printable, lines)))
    show_problems(report["problems"])


def _show_op(op: dict[str, Any]) -> None:
    lines = ["", *op["doc"].strip().splitlines(), ""]
    if "opsets" in op:
        lines.append(
            f"{'opsets':10}{op['opsets']['first']} to {op['opsets']['last']}; this is version {op['since']}"
        )
    for side in ("inputs", "outputs", "attributes"):
        for entry in op[side]:
            notes = [
                entry["type"],
                *(flag for flag in ("optional", "variadic", "required") if entry.get(flag)),
            ]
            notes += [f"default {json.dumps(entry['default'])}"] if "default" in entry else []
            lines.append(
                f"{side[:-1]:10}{entry['name']} ({', '.join(notes)})  {_one_line(entry['doc'])}".rstrip()
            )
    lines += [f"{'type':10}{name}: {', '.join(types)}" for name, types in op["types"].items()]
    typer.echo("\n".join(map(printable, [*lines, ""])))


def _one_line(text: str) -> str:
    return " ".join(text.split())
