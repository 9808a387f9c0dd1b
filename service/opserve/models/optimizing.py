"""Derives a faster version from a model's version, in the server. A worker does the work."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from opserve.errors import BadRequest, Conflict, NotFound, OpserveError
from opserve.ipc.messages import Optimize
from opserve.models.admission import Terms
from opserve.models.changes import Changes, Published
from opserve.models.registry import Registry
from opserve.models.signatures import signature_changes
from opserve.models.version import Version
from opserve.models.vetting import Findings
from opserve.settings import ModelSettings
from opserve.system.threads import in_thread

_INHERITED = {"batching", "example", "labels", "padding_mask"}  # the settings that describe the model itself


class Options(BaseModel):
    """The request, but for its examples."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    precision: Literal["exact", "int8"] = "exact"
    max_error: float = Field(default=0.1, ge=0, description="Bounds every output's mean error.")
    min_agreement: float = Field(default=0.99, ge=0, le=1, description="The share of labels to keep.")
    into: str | None = Field(default=None, description="The result's name; by default the same.")
    activate: bool = Field(default=False, description="Make the result the default version.")


class Optimized(NamedTuple):
    published: Published | None
    provenance: dict[str, Any]  # `derived_from` and `optimization`


class _BatchingLost(Exception):
    """Its argument is the verdict's reason."""


class Optimizer:
    def __init__(self, registry: Registry, changes: Changes) -> None:
        self._registry, self._changes = registry, changes
        self._turn = asyncio.Lock()  # two at once would spoil each other's timings

    def check(self, version: Version, options: Options, has_examples: bool) -> None:
        """Raises what can be known before any work is done."""
        if options.into is None and self._registry.models[version.name].in_folder:
            raise Conflict(
                f"Model {version.name!r} belongs to a model folder, which is never written; "
                'give the result another name with "into", or --into NAME.'
            )
        self._changes.check_name(version.name if options.into is None else options.into)
        if version.settings.providers != ModelSettings().providers:
            raise BadRequest(
                "Optimising is for the CPU, and this model has other providers; reset that setting."
            )
        if options.precision == "int8" and not has_examples and version.settings.example is None:
            raise BadRequest(
                "INT8 needs real inputs to choose its scales and to judge the result; give /infer bodies in "
                '"examples", as in [{"inputs": {"x": [[1, 2]]}}], or a file of them with --examples FILE.',
                code="examples_needed",
            )

    async def run(
        self,
        version: Version,
        options: Options,
        examples: Path | None,
        caller: str,
        report: Callable[[str], None],
    ) -> Optimized:
        """Cancelling it ends the worker, and stores nothing."""
        name = options.into or version.name
        if self._turn.locked():
            report("Waiting for another optimisation")
        async with self._turn, in_thread(self._registry.store.staging) as folder:
            found = await self._derive(version, options, examples, folder, report)
            provenance = {
                "derived_from": {"name": version.name, "version": version.number},
                "optimization": found,
            }
            if found["reason"]:
                return Optimized(None, provenance)
            report("Validating the result")
            is_new, review = name not in self._registry.models, partial(self._review, version, name)
            try:
                published = await self._changes.publish(
                    name, folder, Terms(), caller, activate=options.activate, facts=provenance, review=review
                )
            except _BatchingLost as lost:
                found["reason"] = f"The result would not batch. {lost}"
                return Optimized(None, provenance)
        if is_new:
            await self._inherit(name, version.settings, caller)
        return Optimized(published, provenance)

    async def _derive(
        self,
        version: Version,
        options: Options,
        examples: Path | None,
        folder: Path,
        report: Callable[[str], None],
    ) -> dict[str, Any]:
        supervisor, bounds = self._registry.supervisor, (options.max_error, options.min_agreement)
        try:
            model = supervisor.load_job(await version.files.path(), version.settings)
            job = Optimize(model, folder, examples, options.precision, *bounds, tuple(version.labels))
            return await supervisor.optimize(job, version.settings, report)
        except OpserveError:
            self._check_present(version)
            raise

    def _review(self, source: Version, name: str, findings: Findings) -> None:
        self._check_present(source)
        # Made-up input, and several threads, can show what the examples did not.
        verdict = findings.report.plan.verdict
        batched = source.info.get("batching", {}).get("enabled") and source.settings.batching == "auto"
        if batched and not (verdict.enabled or verdict.pending):
            raise _BatchingLost(verdict.reason)
        # The result's signature is the source's, but for a freed batch axis, which every caller fits.
        target = self._registry.models.get(name)
        if target and target.default and not signature_changes(target.default.signature, source.signature):
            findings.of_upload = [each for each in findings.of_upload if each.code != "signature_changed"]

    def _check_present(self, version: Version) -> None:
        model = self._registry.models.get(version.name)
        if model is None or model.get(version.number) is not version:
            raise NotFound(
                f"Version {version.number} of model {version.name!r} was removed while it was being "
                "optimised; "
                "start again from one that is there.",
                code="unknown_version",
            )

    async def _inherit(self, name: str, settings: ModelSettings, caller: str) -> None:
        own = (await self._changes.settings_for(name)).model_dump(exclude_defaults=True)
        if lacking := settings.model_dump(include=_INHERITED - own.keys(), exclude_defaults=True):
            await self._changes.change_settings(name, lacking, caller)
