"""Answers gRPC's standard health service, which Kubernetes and load balancers ask."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer

from opserve.grpc.calls import Context
from opserve.grpc.definition import SERVICE
from opserve.http.routes.common import Parts

_LIVENESS = "liveness"
_WATCH_SECONDS = 0.25


class Health(HealthServicer):  # type: ignore[misc]
    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    async def Check(self, request: Any, context: Context) -> Any:
        if (status := self._status(request.service)) == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"Ask for '', {SERVICE!r} or {_LIVENESS!r}.")
        return HealthCheckResponse(status=status)

    async def Watch(self, request: Any, context: Context) -> AsyncIterator[Any]:
        """It ends when the server stops, which would otherwise wait for it."""
        known, is_last = None, False
        while not is_last:
            is_last = self._parts.is_stopping()
            if (status := self._status(request.service)) != known:
                yield HealthCheckResponse(status=(known := status))
            await asyncio.sleep(0 if is_last else _WATCH_SECONDS)

    def _status(self, service: str) -> Any:
        if service not in ("", SERVICE, _LIVENESS):
            return HealthCheckResponse.SERVICE_UNKNOWN
        is_ready = self._parts.registry.ready and not self._parts.is_stopping()
        return (
            HealthCheckResponse.SERVING
            if is_ready or service == _LIVENESS
            else HealthCheckResponse.NOT_SERVING
        )
