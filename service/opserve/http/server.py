"""Runs the server on its port until it is told to stop."""

import asyncio
import ctypes
import gc
import logging
import resource
import socket
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from types import FrameType

import uvicorn
import uvloop

from opserve.errors import OpserveError
from opserve.http.app import Gate
from opserve.http.assembly import assembled
from opserve.http.connection import Connection
from opserve.http.dates import keep_date
from opserve.http.routes.common import Parts
from opserve.http.timeouts import KEEP_ALIVE_SECONDS, Limits, TimeoutProtocol
from opserve.settings import ServerSettings
from opserve.supervisor.fork_client import ForkClient
from opserve.supervisor.supervisor import Supervisor

_BACKLOG = 4096
_CONNECTIONS_SHARE = 0.75  # of the open files; the rest are for workers, the store and probes
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# Starts another transport on an address, and gives the function that stops it gracefully.
Stop = Callable[[], Awaitable[None]]
Transport = Callable[[Parts, Gate, str], Awaitable[Stop]]

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    _inspected = 0.0
    others: Sequence[Stop] = ()

    async def on_tick(self, counter: int) -> bool:
        self._inspect_connections()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Waits for accepted requests, but not for a client that has stalled."""
        log.info("Finishing the accepted requests.")
        finishing = asyncio.gather(super().shutdown(sockets), *(stop() for stop in self.others))
        while not ((await asyncio.wait([finishing], timeout=1))[0] or self.force_exit):
            self._inspect_connections()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._captured_signals.clear()  # uvicorn would raise it again, though a clean stop is a success

    def _inspect_connections(self) -> None:
        now = monotonic()
        if now - self._inspected >= 1:
            self._inspected = now
            for connection in list(self.server_state.connections):
                if isinstance(connection, TimeoutProtocol):
                    connection.inspect(now, 1)


def run(settings: ServerSettings, fork_client: ForkClient, others: Sequence[Transport] = ()) -> None:
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    _reuse_large_buffers()
    supervisor = Supervisor(settings, fork_client)
    try:
        uvloop.run(_serve(settings, supervisor, others))
    finally:
        supervisor.close()


def _reuse_large_buffers() -> None:
    """glibc would map and unmap each large body, and its page faults cost as much as parsing it."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 32 << 20)
        set_option(_M_TRIM_THRESHOLD, 64 << 20)


async def _serve(settings: ServerSettings, supervisor: Supervisor, others: Sequence[Transport]) -> None:
    listener = _listen(settings)
    address, port = listener.getsockname()[:2]
    async with assembled(settings, supervisor, address) as (parts, routes):
        Connection.limits = Limits(
            _most_connections(settings), settings.client_timeout_s, parts.inference.budget
        )
        Connection.routes, Connection.is_direct = routes, settings.direct_inference
        server = _Server(_configure(gate := Gate(parts, routes), settings))
        parts.is_stopping = lambda: server.should_exit
        server.others = [await start(parts, gate, address) for start in others]
        log.info("Serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
        if not parts.access.can_be_changed:
            log.warning(
                "Uploads and changes are refused on this address without OPSERVE_ADMIN_TOKEN or --tokens."
            )
        gc.freeze()  # a full collection would otherwise walk every imported module, in some request's time
        gc.set_threshold(20_000)  # requests in flight would set it off, and they make no cycles
        keep_date()

        def stop_unless_pulled(_: object) -> None:
            server.should_exit |= not parts.registry.watcher.has_pulled.is_set()

        parts.pulling.add_done_callback(stop_unless_pulled)
        await server.serve([listener])
        if parts.pulling.done():
            await parts.pulling  # which raises if it failed


def _most_connections(settings: ServerSettings) -> int:
    """A server that has run out of files cannot even accept its liveness probe."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    most = min(settings.max_connections, int(files * _CONNECTIONS_SHARE))
    if most < settings.max_connections:
        log.warning("Only %d connections fit in the limit of %d open files; raise `ulimit -Hn`.", most, files)
    return most


def _listen(settings: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server(
            (settings.host, settings.port),
            family=family,
            backlog=_BACKLOG,
            dualstack_ipv6=settings.host == "::",
        )
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise OpserveError(
            f"Cannot listen on {settings.host}:{settings.port} ({reason}); change --host or --port."
        ) from None


def _configure(gate: Gate, settings: ServerSettings) -> uvicorn.Config:
    return uvicorn.Config(
        gate,
        http=Connection,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level=logging.ERROR,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,  # uvicorn's gives the time of the request, and stands still during a shutdown
        backlog=_BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_lame_duck=settings.shutdown_delay_s,  # type: ignore[arg-type]
    )
