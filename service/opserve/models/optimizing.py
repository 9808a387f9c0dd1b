"""Derives a faster version from a model's version, in the server. A worker does the work."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from opserve.errors import BadRequest, Conflict
from opserve.ipc.messages import Optimize
from opserve.models.admission import Terms
from opserve.models.changes import Changes, Published
from opserve.models.registry import Registry
from opserve.models.version import Version
from opserve.settings import ModelSettings
from opserve.system.threads import in_thread

MAX_ERROR, MIN_AGREEMENT = 0.1, 0.99

_INHERITED = ("padding_mask", "example")  # with the labels: the settings that describe the model itself


class Options(BaseModel):
    """The request, but for its examples."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    precision: Literal["exact", "int8"] = "exact"
    max_error: float = Field(default=MAX_ERROR, ge=0, description="Bounds every output's mean error.")
    min_agreement: float = Field(
        default=MIN_AGREEMENT, ge=0, le=1, description="The share of labels to keep."
    )
    into: str | None = Field(default=None, description="The result's name; by default the same.")
    activate: bool = Field(default=False, description="Make the result the default version.")

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        try:
            return cls.model_validate({key: value for key, value in given.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
        if (field := str(*fault["loc"][:1])) in cls.model_fields:
            raise BadRequest(f"The field {field!r} is not valid: {fault['msg']}.")
        raise BadRequest(
            f"The field {field[:80]!r} is unknown; the fields are {', '.join(cls.model_fields)} and examples."
        )


class Optimized(NamedTuple):
    published: Published | None
    provenance: dict[str, Any]  # `derived_from` and `optimization`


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
        supervisor, name = self._registry.supervisor, options.into or version.name
        labels = version.settings.labels or {}
        if self._turn.locked():
            report("Waiting for another optimisation")
        async with self._turn, in_thread(self._registry.store.staging) as folder:
            model = supervisor.load_job(await version.files.path(), version.settings)
            bounds = options.max_error, options.min_agreement
            job = Optimize(model, folder, examples, options.precision, *bounds, tuple(labels))
            found = await supervisor.optimize(job, version.settings, report)
            provenance = {
                "derived_from": {"name": version.name, "version": version.number},
                "optimization": found,
            }
            if found["reason"]:
                return Optimized(None, provenance)
            report("Validating the result")
            is_new = name not in self._registry.models
            # A freed batch axis is a changed signature, but one that every caller of the old one fits.
            terms = Terms(allowed=("signature_changed",) if name == version.name else ())
            published = await self._changes.publish(
                name, folder, terms, caller, activate=options.activate, facts=provenance
            )
        if is_new:
            await self._inherit(
                name,
                version.settings.model_dump(include=set(_INHERITED)) | {"labels": labels or None},
                caller,
            )
        return Optimized(published, provenance)

    async def _inherit(self, name: str, settings: dict[str, Any], caller: str) -> None:
        own = await self._changes.settings_for(name)
        if lacking := {key: v for key, v in settings.items() if v is not None and getattr(own, key) is None}:
            await self._changes.change_settings(name, lacking, caller)
