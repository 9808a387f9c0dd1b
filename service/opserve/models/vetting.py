"""Tries a new model in the server's workers, and gathers the findings that decide whether it may serve."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opserve.codecs.signature import Signature
from opserve.errors import InvalidModel, OpserveError, Problem, Unavailable
from opserve.ipc.messages import ValidationReport
from opserve.models import admission
from opserve.models.admission import Checked, Terms
from opserve.models.op_code import unloaded_edits
from opserve.models.signatures import input_changes
from opserve.models.version import Version
from opserve.settings import ModelSettings
from opserve.supervisor.supervisor import Loaded, Supervisor

_OF_OPS = {"unknown_op", "custom_op_refused", "unknown_attribute", "session_refused"}


@dataclass
class Findings:
    report: ValidationReport
    checked: Checked | None = None
    # They are about the moment of the upload, so no later load finds them again.
    of_upload: list[Problem] = field(default_factory=list)
    breaks_example: bool = False

    def judged(self, terms: Terms) -> list[Problem]:
        also = ["example_failed"] if self.breaks_example else []
        return admission.judge([*self.report.problems, *self.of_upload], terms, self.checked, also)

    def to_json(self, terms: Terms) -> dict[str, Any]:
        problems = {"problems": [problem.to_json() for problem in self.judged(terms)]}
        return self.report.to_json() | problems | ({"checks": self.checked} if self.checked else {})

    def to_store(self) -> dict[str, Any]:
        return self.report.to_json() | {"upload_warnings": [problem.to_json() for problem in self.of_upload]}


async def try_model(
    supervisor: Supervisor, path: Path, settings: ModelSettings, terms: Terms
) -> tuple[Loaded, Findings]:
    """The checks get a worker of their own, so that the one that serves keeps nothing of their memory."""
    checked, warnings = None, []
    if terms.checks:
        try:
            checked = await supervisor.run_checks(path, settings, terms.checks)
            warnings = admission.checks_warnings(checked)
        except InvalidModel as error:  # if it is the model that does not load, the next step says so
            warnings = [Problem("warning", "checks_failed", f"The checks could not be run. {error.message}")]
    async with naming_edited_ops(supervisor):
        loaded = await supervisor.load(path, settings)
    with discarded_on_error(loaded):
        warnings += await asyncio.to_thread(unloaded_edits, loaded.report.custom_ops)
    return loaded, Findings(loaded.report, checked, warnings)


async def compare_with(default: Version, findings: Findings, settings: ModelSettings) -> None:
    if not default.info:
        return
    old, report = default.signature, findings.report
    findings.of_upload += admission.signature_warnings(default.number, old, report.signature)
    if _fails_example(report) and not input_changes(old, report.signature):
        findings.breaks_example = await _passes_example(default, settings)
    if findings.breaks_example:
        cause = f" Version {default.number} has the same inputs and passes it, so the fault is in this model."
        problems = (
            replace(p, message=p.message + cause * (p.code == "example_failed")) for p in report.problems
        )
        findings.report = replace(report, problems=tuple(problems))


@contextlib.asynccontextmanager
async def naming_edited_ops(supervisor: Supervisor) -> AsyncIterator[None]:
    """A model is often refused because its op was added to the file after the server had loaded that."""
    try:
        yield
    except InvalidModel as error:
        if any(problem.code in _OF_OPS for problem in error.problems):
            error.problems += await asyncio.to_thread(unloaded_edits, supervisor.ops)
        raise


@contextlib.contextmanager
def discarded_on_error(loaded: Loaded | None) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if loaded:
            loaded.worker.discard()
        raise


def refusal_report(error: OpserveError) -> dict[str, Any]:
    problems = error.problems or [Problem("error", error.code, error.message)]
    batching = {"enabled": False, "reason": "The model is not valid."}
    return {
        "valid": False,
        "problems": [p.to_json() for p in problems],
        **Signature().to_json(),
        "batching": batching,
    }


def _fails_example(report: ValidationReport) -> bool:
    return any(problem.code == "example_failed" for problem in report.problems)


async def _passes_example(version: Version, settings: ModelSettings) -> bool:
    if version.runner and version.runner.worker_settings.example == settings.example:
        return not _fails_example(version.runner.report)
    try:
        loaded = await version.launch(settings)
    except Unavailable:  # which says nothing of the version
        raise
    except OpserveError:
        return False
    loaded.worker.discard()
    return not _fails_example(loaded.report)
