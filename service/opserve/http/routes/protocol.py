"""Has the server's Open Inference Protocol routes for health, metadata, configuration and statistics."""

import contextlib
from importlib import metadata

from starlette.responses import Response

from opserve.errors import BadRequest, NotFound, Unavailable
from opserve.http.descriptions import (
    SERVING_STATES,
    error_of,
    oip_metadata,
    oip_statistics,
    openai_model,
    state_of,
)
from opserve.http.replies import JsonResponse, error_parts
from opserve.http.routes.common import (
    MaybeUser,
    Number,
    Parts,
    Server,
    User,
    public_routes,
    user_routes,
    versioned,
)
from opserve.http.triton_config import triton_config
from opserve.models.model import Model
from opserve.models.version import Version

EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "statistics",
)

public = public_routes("Health")
user = user_routes("Open Inference Protocol")


@public.get("/")
async def alive() -> Response:
    return JsonResponse({"status": "alive"})


@public.get("/v2/health/live")
async def server_live() -> Response:
    return JsonResponse({"live": True})


@public.get("/v2/health/ready")
async def server_ready(server: Server) -> Response:
    """Ready once the models found at the start have loaded or failed, unless no worker can start."""
    if server.registry.ready and not server.is_stopping():
        return JsonResponse({"live": True, "ready": True})
    reason = server.registry.fault or "The server is starting or stopping; try again shortly."
    return _not_ready(reason, live=True)


@user.get("/v2")
@user.get("/v2/", include_in_schema=False)
async def server_metadata() -> Response:
    return JsonResponse({"name": "opserve", "version": metadata.version("opserve"), "extensions": EXTENSIONS})


@user.get("/v2/models")
async def model_names(server: Server, who: User) -> Response:
    return JsonResponse({"models": list(who.visible(server.registry.models))})


@user.get("/v1/models")
async def model_list(server: Server, who: User) -> Response:
    """`models` is KServe's list, and `data` is OpenAI's."""
    models = who.visible(server.registry.models)
    return JsonResponse(
        {"models": list(models), "object": "list", "data": list(map(openai_model, models.values()))}
    )


@user.get("/v2/models/stats")
async def all_statistics(server: Server, who: User) -> Response:
    return _statistics(server, [each for each in server.registry.all_versions() if who.sees(each.name)])


@versioned(user, "GET", "/v2/models/{name}/stats")
async def model_statistics(server: Server, name: str, number: Number) -> Response:
    """Without a version, those of every version, the default first."""
    model = await server.registry.model(name, number)
    chosen = model.find(number)
    others = [version for version in model.versions.values() if version is not chosen and number is None]
    return _statistics(server, [chosen, *others])


@versioned(user, "GET", "/v2/models/{name}")
async def model_metadata(server: Server, name: str, number: Number) -> Response:
    return JsonResponse(oip_metadata(*await _described(server, name, number)))


@versioned(user, "GET", "/v2/models/{name}/config")
async def model_config(server: Server, name: str, number: Number) -> Response:
    _, version = await _described(server, name, number)
    return JsonResponse(triton_config(version))


@public.get("/v1/models/{name}")
@versioned(public, "GET", "/v2/models/{name}/ready")
async def model_ready(server: Server, name: str, number: Number, who: MaybeUser) -> Response:
    """Needs no token, since a pod's probe has none. Only a caller with one is told why it is not ready."""
    if who:
        return await _readiness(server, name, number)
    model = server.registry.models.get(name)  # a name that is made up must not cost a call to the store
    if model is None or (number is not None and model.get(number) is None):
        code = "unknown_version" if model else "unknown_model"
        raise NotFound("There is no such model or version; a token gets the details.", code=code)
    with contextlib.suppress(NotFound, Unavailable):
        if (reply := await _readiness(server, name, number)).status_code == 200:
            return reply
    return _not_ready(f"Model {name!r} is not ready; a token gets the reason.", name=name)


async def _readiness(server: Parts, name: str, number: int | None) -> Response:
    model = await server.registry.model(name, number)
    version = model.default if number is None else model.find(number)
    state = state_of(model, version)
    if version and state == "idle" and not version.info:  # only loading tells whether its file is sound
        await server.registry.acquire(name, number)
    if state in SERVING_STATES or (version and version.is_returning):
        return JsonResponse({"name": name, "ready": True})
    return _not_ready(f"Model {name!r} is {state}. {error_of(model, version) or ''}".strip(), name=name)


@user.api_route("/v2/systemsharedmemory/{rest:path}", methods=["GET", "POST"], include_in_schema=False)
@user.api_route("/v2/cudasharedmemory/{rest:path}", methods=["GET", "POST"], include_in_schema=False)
async def shared_memory() -> Response:
    raise BadRequest("Shared memory is not supported; send binary tensors in the body.", code="unsupported")


async def _described(server: Parts, name: str, number: int | None) -> tuple[Model, Version]:
    model = await server.registry.model(name, number)
    version = model.find(number)
    known = version.info and not model.unloaded
    return model, version if known else await server.registry.acquire(name, number)


def _statistics(server: Parts, versions: list[Version]) -> Response:
    replica = server.registry.settings.replica
    return JsonResponse({"model_stats": [oip_statistics(version, replica) for version in versions]})


def _not_ready(message: str, **fields: object) -> Response:
    error = Unavailable(message, code="not_ready")
    status, headers, _ = error_parts(error)
    return JsonResponse({**fields, "ready": False, **error.to_json()}, status, headers)
