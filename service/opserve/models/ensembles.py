"""Builds a Triton ensemble into one model file, from the versions that its steps name. Runs in the server."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import orjson

from opserve.errors import InvalidModel, OpserveError, Unavailable
from opserve.repository.ensemble_spec import Member, ensemble_spec
from opserve.repository.ensemble_steps import Step, ensemble_fault
from opserve.repository.tensors import complete_tensors
from opserve.repository.triton import TritonConfig
from opserve.supervisor.supervisor import Supervisor
from opserve.system.threads import in_thread

if TYPE_CHECKING:
    from opserve.models.version import Version

Find = Callable[[str, int | None], Awaitable["Version"]]


async def build_ensemble(
    supervisor: Supervisor, config: TritonConfig, find: Find, folder: Path
) -> tuple[int, ...]:
    """Gives the GPUs of the first member that asks for any, since an ensemble's config names none."""
    paths: dict[tuple[str, int | None], Path] = {}
    members: dict[tuple[str, int | None], Member] = {}
    gpus: tuple[int, ...] = ()
    for step in config.steps:
        if (key := (step.model, step.version)) in members:
            continue
        try:
            version = await find(*key)
            paths[key] = await version.files.path()
            members[key] = await _member(supervisor, version, paths[key])
        except OpserveError as error:
            raise _in_step(step, error) from None
        gpus = gpus or version.gpus_with(version.settings)

    async def path_of(name: str, number: int | None) -> Path:
        return paths[name, number]

    spec, steps = ensemble_spec(config, [members[step.model, step.version] for step in config.steps])
    async with in_thread(supervisor.temporary_folder) as scratch:
        await asyncio.to_thread((file := Path(scratch, "spec.json")).write_bytes, orjson.dumps(spec))
        try:
            await supervisor.build(file, folder, path_of, checks_sizes=False)
        except InvalidModel as error:
            raise _in_its_step(steps, error) from None
    return gpus


async def _member(supervisor: Supervisor, version: "Version", path: Path) -> Member:
    ports = await supervisor.read_ports(path)
    if version.triton and (problems := version.triton.check(ports.signature)):
        raise InvalidModel(problems[0].message)
    tensors = complete_tensors(ports.signature, version.triton, merges=True)
    return Member(tensors, ports.opset, {**ports.labels, **(version.settings.labels or {})}, ports.defaults)


def passed_on(version: "Version") -> object:
    """What an ensemble takes from a member's settings."""
    return version.settings.labels, version.settings.names_providers


def _in_step(step: Step, error: OpserveError) -> OpserveError:
    if isinstance(error, Unavailable) and error.code != "not_ready":
        return error  # the machine or the store is at fault, so it is tried again
    return ensemble_fault(f"The ensemble cannot use its {step}. {error.message.rstrip('.')}")


def _in_its_step(steps: Sequence[Step], error: InvalidModel) -> OpserveError:
    """The user has never seen the spec, so a place in it would say nothing."""
    place = re.match(r"/nodes/(\d+)", error.problems[0].path or "") if error.problems else None
    if place is None:
        return error
    message = re.sub(r': set "opset": \d+', ": export the members with one opset", error.problems[0].message)
    return _in_step(steps[int(place[1])], InvalidModel(message))
