"""Puts the application together, for `opserve serve` and for Ray alike."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from opserve.api.access import Access
from opserve.api.inference import Inference
from opserve.api.routes.common import Parts
from opserve.errors import BadRequest
from opserve.serving.changes import Changes
from opserve.serving.dataplane import DataPlane
from opserve.serving.registry import Registry
from opserve.serving.workshop import Workshop
from opserve.settings import ServerSettings

_BLOCKING_THREADS = 32  # for the store and the disk; a slow upload or an outage must not hold them all


@contextlib.asynccontextmanager
async def assembled(
    settings: ServerSettings, workshop: Workshop, bound_address: str
) -> AsyncIterator[tuple[Parts, Inference]]:
    for folder in settings.models:
        if not folder.is_dir():
            raise BadRequest(f"--models {folder} is not a folder; give the folder that holds the models.")
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_BLOCKING_THREADS))
    registry = Registry(settings, workshop)
    await workshop.open()
    await registry.open()
    try:
        plane, access = DataPlane(registry), Access(settings, bound_address)
        yield Parts(registry, Changes(registry), plane, access), Inference(plane, access)
    finally:
        await registry.close()
