"""Holds what the server's routes share: its parts, the levels of access, and paths with a version."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from starlette.responses import StreamingResponse

from opserve.errors import Conflict, Forbidden, unknown_model
from opserve.http.access import Access
from opserve.http.identity import Identity
from opserve.http.inference import version_number
from opserve.inference.entry import Inference
from opserve.models.changes import Changes
from opserve.models.drawings import Drawings
from opserve.models.inspecting import Inspector
from opserve.models.optimizing import Optimizer
from opserve.models.pulling import pull_all
from opserve.models.registry import Registry
from opserve.system.threads import in_thread


@dataclass
class Parts:
    registry: Registry
    changes: Changes
    inference: Inference
    access: Access
    is_stopping: Callable[[], bool] = lambda: False
    drawings: Drawings = field(default_factory=Drawings)

    def __post_init__(self) -> None:
        self.inspector = Inspector(self.registry)
        self.optimizer = Optimizer(self.registry, self.changes)
        self.pulling = asyncio.create_task(pull_all(self.registry, self.changes))  # it must be awaited


async def _parts(request: Request) -> Parts:
    return request.app.state.parts  # type: ignore[no-any-return]


Server = Annotated[Parts, Depends(_parts)]


async def _number(request: Request) -> int | None:
    return version_number(request.path_params["name"], request.path_params.get("version"))


async def _scratch(server: Server) -> AsyncIterator[Path]:
    async with in_thread(server.registry.supervisor.temporary_folder) as folder:
        yield Path(folder)


async def _check_user(request: Request, server: Server) -> Identity:
    who = server.access.check_user(dict(request.headers.raw))
    _check_model(request, who)
    return who


async def _check_admin(request: Request, server: Server) -> Identity:
    who = server.access.check_admin(dict(request.headers.raw))
    _check_model(request, who)
    if not who.sees_all and request.method != "GET" and (name := request.path_params.get("name")):
        check_target(server.registry, who, name)
    return who


async def _identify(request: Request, server: Server) -> Identity | None:
    if who := server.access.identify(dict(request.headers.raw)):
        _check_model(request, who)
    return who


def _check_model(request: Request, who: Identity) -> None:
    """Every route's `name` is a model's. The answer is the same whether or not that model exists."""
    name = request.path_params.get("name")
    if name is None or who.sees(name) or request.scope["path"].startswith("/ops/"):
        return
    if request.method == "GET":
        raise unknown_model(name)
    raise _not_covered(who, name)


def _not_covered(who: Identity, name: str) -> Forbidden:
    message = f"The token {who.name!r} does not cover the name {name[:200]!r}; add it to the token's models."
    return Forbidden(message, code="other_models")


def check_target(registry: Registry, who: Identity, name: str) -> None:
    """Whether the caller may store something under this name."""
    if not who.sees(name):
        raise _not_covered(who, name)
    # The store's own refusal would give the name of the model that this one collides with.
    if name not in registry.models and any(
        other.lower() == name.lower() and not who.sees(other) for other in registry.models
    ):
        raise Conflict(f"The name {name!r} is taken; use another.", code="name_collision")


User = Annotated[Identity, Depends(_check_user)]
Admin = Annotated[Identity, Depends(_check_admin)]
MaybeUser = Annotated[Identity | None, Depends(_identify)]  # for a public route, which tells a user more
Number = Annotated[int | None, Depends(_number)]
Scratch = Annotated[Path, Depends(_scratch)]


def public_routes(tag: str) -> APIRouter:
    return APIRouter(tags=[tag])


def user_routes(tag: str) -> APIRouter:
    return APIRouter(tags=[tag], dependencies=[Depends(_check_user)])


def admin_routes(tag: str) -> APIRouter:
    return APIRouter(tags=[tag], dependencies=[Depends(_check_admin)])


Handler = Callable[..., Any]
_VERSION = {"name": "version", "in": "path", "required": True, "schema": {"type": "integer", "minimum": 0}}


def versioned(router: APIRouter, method: str, path: str, **extra: Any) -> Callable[[Handler], Handler]:
    """Adds the route, and its twin with /versions/{version} after the name. `extra` goes into OpenAPI."""

    def add(handler: Handler) -> Handler:
        router.add_api_route(path, handler, methods=[method], response_model=None, openapi_extra=extra)
        twin = path.replace("{name}", "{name}/versions/{version}")
        documented = {**extra, "parameters": [*extra.get("parameters", ()), _VERSION]}
        router.add_api_route(twin, handler, methods=[method], response_model=None, openapi_extra=documented)
        return handler

    return add


def json_body(schema: dict[str, Any], *, required: bool = True) -> dict[str, Any]:
    """OpenAPI for a body that the route reads itself, whatever its Content-Type."""
    return {"requestBody": {"required": required, "content": {"application/json": {"schema": schema}}}}


async def download(path: Path, media_type: str = "application/octet-stream") -> StreamingResponse:
    """Opens the file at once, so that it may be deleted while it is being sent."""
    size, file = await asyncio.to_thread(lambda: (path.stat().st_size, path.open("rb")))

    def chunks() -> Iterator[bytes]:
        with file:
            yield from iter(lambda: file.read(1 << 20), b"")

    return StreamingResponse(chunks(), media_type=media_type, headers={"content-length": str(size)})
