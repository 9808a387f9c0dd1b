"""Has a worker inspect one input, in the server, with only the memory that serving does not need."""

import asyncio
from pathlib import Path

from opserve.errors import DeadlineExceeded, InvalidModel, OpserveError, Unavailable, WorkerDied
from opserve.ipc.messages import Inspect
from opserve.models.registry import Registry
from opserve.models.version import Version

_MEMORY_CODES = ("out_of_memory", "not_enough_memory")


class Inspector:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._turn = asyncio.Lock()  # so that all of them together take one core at most

    async def run(self, version: Version, body: Path, reply: Path) -> None:
        supervisor, settings = self._registry.supervisor, version.settings
        async with self._turn:
            model = supervisor.load_job(await version.files.path(), settings)
            job = Inspect(model, version.name, version.number, body, reply, settings.timeout_ms / 1000)
            if not self._registry.has_room_for(version):
                message = "Inspecting would unload a model that serves; try later, or raise --max-memory-mb."
                raise Unavailable(message, code="overloaded")
            try:
                await supervisor.inspect(job, settings, self._registry.spare_bytes)
            except InvalidModel as error:
                raise _as_for_a_run(error) from None


def _as_for_a_run(error: InvalidModel) -> OpserveError:
    """The supervisor speaks of loading, and here the input is the likelier cause."""
    code = error.problems[0].code if error.problems else None
    if code in _MEMORY_CODES:
        message = (
            "All the tensors together need more memory than is free for this model; use a smaller input."
        )
        return OpserveError(message, code="out_of_memory")
    if code == "load_crashed":
        return WorkerDied("The inspecting worker ended on this input; look for an integer division by zero.")
    if code == "load_timeout":
        return DeadlineExceeded("Inspecting did not end within --load-timeout-s; use a smaller input.")
    return error
