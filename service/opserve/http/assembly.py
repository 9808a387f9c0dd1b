"""Puts the parts of the server together, for `opserve serve` and for Ray alike."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from opserve.errors import BadRequest
from opserve.http.access import Access
from opserve.http.inference import InferenceRoutes
from opserve.http.routes.common import Parts
from opserve.inference.entry import Inference
from opserve.models.changes import Changes
from opserve.models.registry import Registry
from opserve.settings import ServerSettings
from opserve.supervisor.supervisor import Supervisor
from opserve.tracing.tracer import start_tracer

_BLOCKING_THREADS = 32  # for the store and the disk; a slow upload or an outage must not hold them all
_TOKEN_POLL_SECONDS = 0.25
_GIL_SECONDS = 2e-4  # how long another thread may keep the event loop waiting; the default is 5 ms


@contextlib.asynccontextmanager
async def assembled(
    settings: ServerSettings, supervisor: Supervisor, bound_address: str
) -> AsyncIterator[tuple[Parts, InferenceRoutes]]:
    for folder in settings.models:
        if not folder.is_dir():
            raise BadRequest(f"--models {folder} is not a folder; give the folder that holds the models.")
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_BLOCKING_THREADS))
    sys.setswitchinterval(_GIL_SECONDS)
    access, registry = Access(settings, bound_address), Registry(settings, supervisor)
    await supervisor.open()
    await registry.open()
    try:
        if access.token_file:
            registry.background.repeat(_TOKEN_POLL_SECONDS, access.token_file.poll)
        inference = Inference(registry, tracer := start_tracer(settings.replica))
        parts = Parts(registry, Changes(registry), inference, access)
        try:
            yield parts, InferenceRoutes(inference, access)
        finally:
            parts.pulling.cancel()
            await asyncio.wait([parts.pulling])
            if tracer:
                await asyncio.to_thread(tracer.close)
    finally:
        await registry.close()
