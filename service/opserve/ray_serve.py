"""Runs the server as replicas of a Ray Serve application: `serve run opserve.ray_serve:app store=...`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from pydantic import PositiveInt, ValidationError
from ray import serve
from starlette.applications import Starlette
from starlette.types import Receive, Scope, Send

from opserve.errors import BadRequest
from opserve.http.app import Gate
from opserve.http.assembly import assembled
from opserve.settings import ServerSettings
from opserve.supervisor.fork_client import ForkClient
from opserve.supervisor.supervisor import Supervisor
from opserve.system.logs import configure_logging

__all__ = ["app"]

# Ray's proxy holds the connections, and Ray names and stops the replicas.
_LEFT_TO_RAY = {
    "host",
    "port",
    "grpc_port",
    "max_connections",
    "client_timeout_s",
    "direct_inference",
    "replica",
    "shutdown_delay_s",
}
_SECRETS = {"admin_token", "api_token"}  # Ray shows an application's arguments
_ONGOING_REQUESTS = 1024  # Ray's default of 5 would leave nothing to batch
_STOP_SECONDS = 70  # an accepted request may take 60


class _Settings(ServerSettings):
    replicas: PositiveInt = 2
    threads: PositiveInt = 1


def app(arguments: Mapping[str, Any]) -> Any:
    """Takes `replicas`, and the flags of `opserve serve` with `_` for `-`. Each reserves `threads` CPUs."""
    settings = _check(arguments)
    flags = {"threads": settings.threads, **arguments}
    return serve.deployment(
        serve.ingress(lambda: _replica(flags))(),
        name="opserve",
        num_replicas=settings.replicas,
        ray_actor_options={"num_cpus": settings.threads},
        max_ongoing_requests=_ONGOING_REQUESTS,
        graceful_shutdown_timeout_s=_STOP_SECONDS,
        logging_config={"enable_access_log": False},
    ).bind()


def _check(arguments: Mapping[str, Any]) -> _Settings:
    known = _Settings.model_fields.keys() - _LEFT_TO_RAY - _SECRETS
    if unknown := arguments.keys() - known:
        raise BadRequest(
            f"The argument {min(unknown)!r} is unknown; the arguments are {', '.join(sorted(known))}."
        )
    if not str(arguments.get("store")).startswith(("s3://", "/")):
        raise BadRequest(
            "Give a store that all nodes share: store=s3://bucket/prefix or store=/shared/folder."
        )
    try:
        return _Settings(**arguments)
    except ValidationError as error:
        fault = error.errors()[0]
        raise BadRequest(f"The argument {fault['loc'][0]!r} is not valid: {fault['msg']}.") from None


def _replica(flags: Mapping[str, Any]) -> Starlette:
    """Runs on the replica's node, so the tokens and the store's keys come from the environment there."""
    settings = _Settings(**flags, replica=serve.get_replica_context().replica_id.unique_id)
    configure_logging(settings.log_format, settings.log_level)
    application = Starlette(lifespan=lambda _: _serving(settings))
    application.router.default = _enter_gate
    return application


@contextlib.asynccontextmanager
async def _serving(settings: ServerSettings) -> AsyncIterator[dict[str, Gate]]:
    with contextlib.closing(Supervisor(settings, ForkClient())) as supervisor:
        # Every request has come through a proxy, so none counts as local.
        async with assembled(settings, supervisor, bound_address="0.0.0.0") as (parts, routes):
            await parts.pulling
            while not parts.registry.ready:  # Ray sends requests as soon as this yields
                await asyncio.sleep(0.05)
            yield {"gate": Gate(parts, routes)}


async def _enter_gate(scope: Scope, receive: Receive, send: Send) -> None:
    path = scope["path"].removeprefix(scope["root_path"]) or "/"  # without the application's route prefix
    await scope["state"]["gate"]({**scope, "path": path, "root_path": ""}, receive, send)
