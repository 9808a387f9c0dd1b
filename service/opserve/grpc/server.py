"""Listens for gRPC on the server's event loop, beside REST."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from opserve.errors import OpserveError
from opserve.grpc.calls import Context, sending_seconds
from opserve.grpc.definition import POOL, SERVICE, STREAM
from opserve.grpc.health import Health
from opserve.grpc.inference import InferenceCalls
from opserve.grpc.management import ROUTES, ManagementCalls
from opserve.http.app import Gate
from opserve.http.routes.common import Parts
from opserve.http.timeouts import KEEP_ALIVE_SECONDS
from opserve.settings import ServerSettings

_LARGEST_OPTION = 2**31 - 1
_CALLS_A_CONNECTION = 1024
_NOT_SUPPORTED = {
    **{
        f"{kind}SharedMemory{action}": "Shared memory is not supported; send tensors in the message."
        for kind in ("System", "Cuda")
        for action in ("Status", "Register", "Unregister")
    },
    "TraceSetting": "Tracing is configured by the server's OTEL_* variables.",
    "LogSettings": "Logging is configured by the server's --log-level.",
}

log = logging.getLogger(__name__)


class _ModelInfer(grpc.GenericRpcHandler):  # type: ignore[misc]
    _PATH = f"/{SERVICE}/ModelInfer"

    def __init__(self, calls: InferenceCalls) -> None:
        self._calls = calls

    def service(self, details: Any) -> Any:
        return self._calls.admit(details.invocation_metadata) if details.method == self._PATH else None


async def serve_grpc(parts: Parts, gate: Gate, address: str) -> Callable[[], Awaitable[None]]:
    """Gives the function that stops it, once it has answered what it accepted."""
    settings = parts.registry.settings
    server, inference = grpc.aio.server(options=_options(settings)), InferenceCalls(parts)
    management = ManagementCalls(parts, gate)
    # To gRPC these take streams, so that a call's token is checked before its message is read.
    calls = {
        **{name: partial(management.answer, name) for name in ROUTES},
        **{name: partial(_refuse, remedy) for name, remedy in _NOT_SUPPORTED.items()},
    }
    handlers = {name: grpc.stream_unary_rpc_method_handler(call) for name, call in calls.items()}
    handlers[STREAM] = grpc.stream_stream_rpc_method_handler(inference.stream)
    server.add_generic_rpc_handlers(
        [_ModelInfer(inference), grpc.method_handlers_generic_handler(SERVICE, handlers)]
    )
    health_pb2_grpc.add_HealthServicer_to_server(Health(parts), server)
    _add_reflection(server)
    host = f"[{address}]" if ":" in address else address
    try:
        port = server.add_insecure_port(f"{host}:{settings.grpc_port}")
    except RuntimeError:
        raise OpserveError(f"Cannot listen on {host}:{settings.grpc_port}; change --grpc-port.") from None
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_no_hang_up)
    await server.start()
    log.info("Serving gRPC on %s:%d", host, port)

    async def stop() -> None:
        inference.stop_reading()
        longest = max((each.settings.timeout_ms for each in parts.registry.all_versions()), default=0)
        await server.stop(longest / 1000 + sending_seconds(settings))

    return stop


def _options(settings: ServerSettings) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", min(settings.max_body_mb << 20, _LARGEST_OPTION)),
        ("grpc.so_reuseport", 0),  # or a second server would silently share the port
        ("grpc.max_allowed_incoming_connections", settings.max_connections),
        # Beyond the first a client waits. Beyond the others gRPC would cancel calls without a word.
        ("grpc.max_concurrent_streams", _CALLS_A_CONNECTION),
        ("grpc.server.max_pending_requests", _LARGEST_OPTION),
        ("grpc.server.max_pending_requests_hard_limit", _LARGEST_OPTION),
        ("grpc.server_handshake_timeout_ms", round(settings.client_timeout_s * 1000)),
        # Pings find a client that has vanished. A client's own pings are never held against it.
        ("grpc.keepalive_time_ms", KEEP_ALIVE_SECONDS * 1000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def _is_no_hang_up(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when a client leaves before its reply has been written."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def _add_reflection(server: grpc.aio.Server) -> None:
    files = (health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR)
    for file in files:
        POOL.AddSerializedFile(file.serialized_pb)
    names = [SERVICE, *(service.full_name for file in files for service in file.services_by_name.values())]
    reflection.enable_server_reflection(names, server, POOL)


async def _refuse(remedy: str, _: object, context: Context) -> None:
    await context.abort(grpc.StatusCode.UNIMPLEMENTED, remedy)
