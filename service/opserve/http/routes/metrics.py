"""Answers GET /metrics in short slices, between which the server's event loop serves inference.

A thread would not help, since the work needs the GIL.
"""

import asyncio
from time import monotonic

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from opserve.http.metrics import server_series, version_series
from opserve.http.metrics_text import CONTENT_TYPE, Page
from opserve.http.routes.common import Server, User, user_routes
from opserve.models.version import Version

# An inference request takes several turns of the loop, and waits for a slice in each.
_SLICE_SECONDS = 50e-6
_CHUNK_BYTES = 64 * 1024

user = user_routes("Metrics")


@user.get("/metrics")
async def get_metrics(server: Server, who: User) -> Response:
    registry, page = server.registry, Page()
    if who.sees_all:  # these are sums over every model
        page.add(server_series(len(registry.models), server.inference.unknown_model_failures))
    cutoff = monotonic() - registry.settings.idle_unload_s
    pause_at = 0.0
    # Both are copied, because models and versions may come and go during a pause.
    for model in list(registry.models.values()):
        for version in list(model.versions.values()):
            if monotonic() >= pause_at:
                await asyncio.sleep(0)
                pause_at = monotonic() + _SLICE_SECONDS
            if who.sees(model.name) and _is_listed(version, cutoff):
                page.add(version_series(version))
    return _PageResponse(page)


def _is_listed(version: Version, cutoff: float) -> bool:
    """A stopped version stays for a while, so that its last requests are scraped too."""
    if version.runner:
        return True
    statistics = version.statistics
    recent = max(version.stopped_at, statistics.failed_at) >= cutoff
    return recent and bool(statistics.successes or statistics.failures)


class _PageResponse(Response):
    """StreamingResponse would import anyio's back end during the first scrape, with inference waiting."""

    def __init__(self, page: Page) -> None:
        super().__init__(headers={"content-length": str(page.size)}, media_type=CONTENT_TYPE)
        self._page = page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for chunk in self._page.drain(_CHUNK_BYTES):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await asyncio.sleep(0)  # `send` pauses only for a client that has fallen behind
        await send({"type": "http.response.body"})
