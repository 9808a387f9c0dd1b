"""Defines `opserve validate`, which runs in the user's process and starts the workers that a server would."""

from pathlib import Path
from typing import Annotated, Any

import typer

from opserve.cli.offline import Kernels, Models, Ops, Store, build_in, with_workers
from opserve.cli.options import Atol, ChecksPath, Json, MinAgreement, Rtol, Strict, show_problems, show_result
from opserve.cli.reports import describe_batching, describe_checks, describe_ports
from opserve.client.checks import check_files
from opserve.errors import BadRequest, Forbidden, InvalidModel, TooLarge
from opserve.ipc.messages import Checks
from opserve.models.admission import ATOL, RTOL, Terms
from opserve.models.changes import Changes
from opserve.models.registry import Registry
from opserve.models.vetting import refusal_report
from opserve.repository.snapshot import Snapshot
from opserve.repository.spec_files import has_spec_name, is_other_json

_DEEPEST = 6  # folders down, which also ends a loop of links

Paths = Annotated[
    list[Path], typer.Argument(exists=True, show_default=False, help="Models, specs, or folders of them.")
]


def validate(
    file: Paths,
    strict: Strict = False,
    checks: ChecksPath = None,
    rtol: Rtol = RTOL,
    atol: Atol = ATOL,
    min_agreement: MinAgreement = 1,
    as_json: Json = False,
    ops: Ops = None,
    allow_kernels: Kernels = None,
    models: Models = None,
    store: Store = None,
) -> None:
    """Check models, or .json specs, as an upload would. The exit status is 1 if any is not valid."""
    files = list(dict.fromkeys(found for path in file for found in _files_at(path)))
    is_single = len(file) == 1 and not file[0].is_dir()

    async def check_all(registry: Registry) -> list[dict[str, Any]]:
        folder = registry.supervisor.scratch / "checks"
        for name, source in (check_files(checks) if checks else {}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(source, bytes):
                (folder / name).write_bytes(source)
            else:
                (folder / name).symlink_to(source.absolute())
        terms = Terms(strict, checks=Checks(folder, rtol, atol, min_agreement) if checks else None)
        reports = []
        for each in files:
            reports.append(report := await _check(registry, each, terms))
            if not as_json:
                _show_report(each, report, in_full=is_single)
        return reports

    # The specs in a folder may inline their neighbours, as they could on a server.
    models = models or [path for path in file if path.is_dir()]
    reports = with_workers(check_all, ops=ops, allow_kernels=allow_kernels, models=models, store=store)
    valid = sum(report["valid"] for report in reports)
    if is_single:
        show_result(as_json, reports[0], [])
    else:
        listed = [{"file": str(each), **report} for each, report in zip(files, reports, strict=True)]
        show_result(
            as_json, {"valid": valid == len(files), "files": listed}, [f"Valid: {valid} of {len(files)}."]
        )
    raise typer.Exit(0 if valid == len(files) else 1)


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    snapshot = Snapshot()
    found = [
        file
        for file in snapshot.files_under(path, _DEEPEST)
        if file.suffix.lower() == ".onnx" or (has_spec_name(file) and not is_other_json(snapshot, file))
    ]
    if not found:
        raise BadRequest(f"{path} holds no .onnx file and no spec; give the folder that does.")
    return found


async def _check(registry: Registry, file: Path, terms: Terms) -> dict[str, Any]:
    with registry.supervisor.temporary_folder() as folder:
        try:
            if file.suffix.lower() == ".json":
                path = await build_in(registry, file, Path(folder), portable=False)
            else:
                path = await registry.supervisor.copy(file.absolute(), Path(folder))
            return await Changes(registry).validate(path, terms)
        except (Forbidden, InvalidModel, TooLarge) as error:
            return refusal_report(error)


def _show_report(file: Path, report: dict[str, Any], *, in_full: bool) -> None:
    facts = []
    if report["valid"] and in_full:
        facts = [
            *describe_ports(report),
            ("opsets", ", ".join(f"{domain} {version}" for domain, version in report["opsets"].items())),
            ("ops", ", ".join(f"{count} {op}" for op, count in report["op_counts"].items())),
            ("size", f"{report['size_bytes']:,} bytes"),
            describe_batching(report),
        ]
    if report["valid"] and "checks" in report:
        facts.append(("checks", describe_checks(report["checks"])))
    verdict = f"{file} is {'valid' if report['valid'] else 'not valid'}."
    show_result(False, None, [verdict, *(f"{label:9}{text}" for label, text in facts)])
    show_problems(report["problems"])
