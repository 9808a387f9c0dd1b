"""Has the server's routes that describe models, and give their history and timings."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import Query
from starlette.responses import Response

from opserve.http.descriptions import describe_model
from opserve.http.replies import JsonResponse
from opserve.http.routes.common import Number, Server, User, admin_routes, user_routes, versioned

user = user_routes("Models")
admin = admin_routes("Models")


@user.get("/models")
async def list_models(server: Server, who: User) -> Response:
    models = who.visible(server.registry.models).values()
    return JsonResponse({"models": [describe_model(model, model.default, brief=True) for model in models]})


@versioned(user, "GET", "/models/{name}")
async def get_model(server: Server, name: str, number: Number) -> Response:
    """Its versions, state, inputs, outputs, settings and batching verdict."""
    model = await server.registry.model(name, number)
    version = model.default if number is None else model.find(number)
    if version and not version.info and not model.unloaded:  # a folder's version that has never been loaded
        await server.registry.reconciler.request(version)
    if version:
        await version.files.find_hashes(version.info.get("files", ()))
    return JsonResponse(describe_model(model, version))


@user.get("/models/{name}/history")
async def get_history(
    server: Server, name: str, limit: Annotated[int | None, Query(ge=1)] = None
) -> Response:
    """Its uploads, activations, changes of settings and deletions, newest first, each with its caller."""
    events = await asyncio.to_thread(server.registry.store.events, name, limit)
    if not events:
        await server.registry.model(name)
    return JsonResponse({"events": events})


@versioned(user, "GET", "/models/{name}/timings")
async def get_timings(
    server: Server,
    name: str,
    number: Number,
    format: Literal["summary", "trace"] = "summary",
    size: str | None = None,
) -> Response:
    """Where recent requests spent their time, by node, op type, group, input size and stage.

    `trace` opens in Perfetto. `size` is the `id` of one of the `sizes`, and leaves out all other runs.
    """
    version = await server.registry.version(name, number)
    if format == "trace":
        return JsonResponse(await version.statistics.trace())
    about: dict[str, Any] = {
        "model": name,
        "version": version.number,
        "replica": server.registry.settings.replica,
    }
    if version.timings_unavailable:
        about["unavailable"] = version.timings_unavailable
    return JsonResponse(about | await version.statistics.timings(size))


@versioned(admin, "DELETE", "/models/{name}/timings")
async def reset_timings(server: Server, name: str, number: Number) -> Response:
    version = await server.registry.version(name, number)
    version.statistics.reset_timings()
    if version.runner:
        version.runner.restart_sampling()
    return JsonResponse({"model": name, "version": version.number})
