"""Pulls the repositories of `--pull` as the server starts. A process of its own downloads and builds each."""

import asyncio
import contextlib
import json
import logging
import sys
from pathlib import Path
from typing import Any

from opserve.errors import Conflict, OpserveError
from opserve.hub.names import default_name, origin_of
from opserve.models.admission import Terms
from opserve.models.changes import Changes
from opserve.models.registry import Registry
from opserve.models.version import origin_in
from opserve.system.threads import in_thread

_CALLER = "--pull"

log = logging.getLogger(__name__)


async def pull_all(registry: Registry, changes: Changes) -> None:
    for given in registry.settings.pull:
        name = default_name(given)
        record = await asyncio.to_thread(registry.store.read, name)
        if record and record.versions:
            origins = (origin_in(each.info) or {} for each in record.versions.values())
            if not any(origin_of(given).items() <= origin.items() for origin in origins):
                raise Conflict(
                    f"The store's model {name!r} is not from {given}; delete it, "
                    f"or use `opserve pull {given} --name NAME`."
                )
            log.info("The store has %s already; `opserve pull` would update it.", given)
            continue
        changes.check_name(name)
        log.info("Pulling %s.", given)
        async with in_thread(registry.store.staging) as folder:
            built = await _build(given, folder)
            await changes.publish(name, folder, Terms(), _CALLER, activate=True)
        for note in built["notes"]:
            log.info("%s", note)
    registry.watcher.has_pulled.set()


async def _build(given: str, folder: Path) -> dict[str, Any]:
    # -P keeps the working directory, which may be a repository, from supplying modules.
    command = [sys.executable, "-P", "-m", "opserve.hub", given, str(folder)]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        output, _ = await process.communicate()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if process.returncode:
        raise OpserveError(
            f"Pulling {given} ended with status {process.returncode}; try `opserve pull {given}`."
        )
    built: dict[str, Any] = json.loads(output)
    if "error" in built:
        raise OpserveError(built["error"])
    return built
