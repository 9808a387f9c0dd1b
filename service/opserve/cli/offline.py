"""Defines `opserve build` and `ops`, which run in the user's process and need no server.

They start the same workers that a server does, so their results are the same as a server's.
"""

import asyncio
import json
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from opserve.cli.options import Json, show_result
from opserve.cli.serve import read_settings
from opserve.errors import BadRequest, NotFound
from opserve.graph.problems import suggest
from opserve.models.changes import Changes
from opserve.models.registry import Registry
from opserve.supervisor.fork_client import ForkClient
from opserve.supervisor.supervisor import Supervisor
from opserve.system.logs import configure_logging, printable

T = TypeVar("T")

File = Annotated[Path, typer.Argument(exists=True, dir_okay=False, show_default=False)]
Ops = Annotated[list[str] | None, typer.Option("--ops", help="A file, module or library of custom ops.")]
Models = Annotated[list[Path] | None, typer.Option(help="A folder of models that a spec inlines.")]
Store = Annotated[str | None, typer.Option(help="A store with models that a spec inlines.")]
Kernels = Annotated[bool | None, typer.Option("--allow-kernels", help="Accept OpenCL kernels.")]


def build(
    spec: File,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The .onnx file to write.")],
    portable: Annotated[
        bool, typer.Option("--portable", help="Expand compiled ops into standard ones.")
    ] = False,
    as_json: Json = False,
    ops: Ops = None,
    allow_kernels: Kernels = None,
    models: Models = None,
    store: Store = None,
) -> None:
    """Build an .onnx file from a JSON spec."""
    if output.exists() and output.samefile(spec):
        raise BadRequest(f"{output} is the spec itself; give another name after -o.")

    async def write(registry: Registry) -> None:
        built = await build_in(registry, spec, registry.supervisor.scratch, portable=portable)
        try:
            shutil.copyfile(built, output)
        except OSError as error:
            raise BadRequest(
                f"{output} cannot be written ({error.strerror}); give another path after -o."
            ) from None

    with_workers(write, ops=ops, allow_kernels=allow_kernels, models=models, store=store)
    show_result(as_json, {"path": str(output)}, [f"Wrote {output}."])


def ops(
    name: Annotated[
        str | None, typer.Argument(help="An op to show in full, or part of a name or domain.")
    ] = None,
    as_json: Json = False,
    ops: Ops = None,
) -> None:
    """List the operators that can be run."""
    known = json.loads(with_workers(lambda registry: registry.supervisor.catalogue(), ops=ops))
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


def with_workers(work: Callable[[Registry], Awaitable[T]], **flags: Any) -> T:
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


async def build_in(registry: Registry, spec: Path, folder: Path, *, portable: bool) -> Path:
    await registry.watcher.scan_folders()
    return await Changes(registry).build(spec.absolute(), folder, lambda _: True, portable=portable)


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
            notes += [" or ".join(entry["values"])] if "values" in entry else []
            lines.append(
                f"{side[:-1]:10}{entry['name']} ({', '.join(notes)})  {_one_line(entry['doc'])}".rstrip()
            )
    lines += [f"{'type':10}{name}: {', '.join(types)}" for name, types in op["types"].items()]
    typer.echo("\n".join(map(printable, [*lines, ""])))


def _one_line(text: str) -> str:
    return " ".join(text.split())
