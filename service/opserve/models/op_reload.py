"""Reads the user's ops again in the server, and switches to them if no model would suffer."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

from opserve.errors import InvalidModel, OpserveError, Problem, Unavailable, invalid_model
from opserve.ipc.user_ops import UserOp, code_for
from opserve.models.op_code import changed_ops, recorded_ops
from opserve.models.registry import Registry
from opserve.models.version import Version
from opserve.supervisor.supervisor import Supervisor

_FAILED_RUNS = {"cannot_run", "example_failed", "trial_failed"}

log = logging.getLogger(__name__)


class OpReloader:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._turn = asyncio.Lock()
        self._changes: set[asyncio.Event] = set()

    @contextlib.asynccontextmanager
    async def held_off(self) -> AsyncIterator[None]:
        """For a change to a model, which a reload must see either whole or not at all."""
        async with self._turn:
            self._changes.add(done := asyncio.Event())
        try:
            yield
        finally:
            self._changes.remove(done)
            done.set()

    async def reload(self) -> dict[str, Any]:
        """Returns once the versions that use the ops serve from new workers."""
        registry, supervisor = self._registry, self._registry.supervisor
        async with self._turn:
            for done in list(self._changes):
                await done.wait()
            before = supervisor.ops
            try:
                async with supervisor.forks.candidate(registry.settings.load_timeout_s) as candidate:
                    if problems := await self._try(supervisor.using(candidate)):
                        raise invalid_model(problems)
                    await supervisor.forks.switch_to(candidate)
            except Unavailable:
                raise
            except OpserveError as error:
                message = f"The ops were not reloaded, and the old ones keep serving. {error.message}"
                raise InvalidModel(message, code="reload_refused", problems=error.problems) from None
            log.info("The ops were reloaded.")
            users = {version: version.runner for version in registry.all_versions() if version.has_old_ops}
            for name in registry.reconciler.retry_all():
                await registry.reconciler.loaded(name)
            return _describe(before, supervisor.ops, users)

    async def _try(self, trial: Supervisor) -> list[Problem]:
        """Why the ops of `trial` must not be used."""
        problems = list(self._stopped_by_strict(trial.ops))
        if problems:
            return problems
        # One at a time, and none is kept, so that this needs room for only one more worker.
        for version in list(self._registry.all_versions()):
            model = self._registry.models.get(version.name)
            is_in_use = version.runner or (model and version is model.default and not version.failure)
            if is_in_use and version.info.get("custom_ops") and (fault := await _fault_of(version, trial)):
                message = (
                    f"Version {version.number} of model {version.name!r} fails with the new ops. {fault}"
                )
                problems.append(Problem("error", "op_broken", message))
        return problems

    def _stopped_by_strict(self, new: Sequence[UserOp]) -> Iterator[Problem]:
        for version in self._registry.all_versions():
            recorded = recorded_ops(version.source) if version.settings.strict else []
            if (changes := changed_ops(recorded, new)) and not changed_ops(
                recorded, self._registry.supervisor.ops
            ):
                message = (
                    f"Model {version.name!r} is strict, and its version {version.number} would not load, "
                    f"because the op {changes[0].op} has changed; turn strict off, reload, upload the model "
                    "again, and turn strict back on."
                )
                yield Problem("error", "op_changed", message, op=changes[0].op)


async def _fault_of(version: Version, trial: Supervisor) -> str | None:
    try:
        loaded = await version.launch(version.settings, supervisor=trial)
    except InvalidModel as error:
        return error.message
    except Unavailable:
        raise
    except OpserveError:  # its files are gone or damaged, which no op is to blame for
        return None
    loaded.worker.discard()
    # A trial that fails on made-up input as it did before says nothing against the new code.
    known = {problem["message"] for problem in version.info.get("problems", ())}
    failures = (each.message for each in loaded.report.problems if each.code in _FAILED_RUNS)
    return next((message for message in failures if message not in known), None)


def _describe(
    before: Sequence[UserOp], after: Sequence[UserOp], users: Mapping[Version, object]
) -> dict[str, Any]:
    def has_changed(op: UserOp) -> bool:
        return op not in (code_for(before, [(op.domain, op.name)]) if op.name else before)

    return {
        "ops": [op.to_json() | {"changed": has_changed(op)} for op in after],
        "models": [
            {"name": version.name, "version": version.number, "switched": version.runner is not old_runner}
            for version, old_runner in users.items()
        ],
    }
