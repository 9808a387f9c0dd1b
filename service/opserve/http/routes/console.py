"""Has the server's routes for the console at /ui, the API's reference at /docs, and a model's drawing.

Pages and their files hold nothing of the server's, so they need no token.
"""

import functools
from importlib import resources
from pathlib import Path

from fastapi import APIRouter, Request
from starlette.responses import RedirectResponse, Response
from starlette.staticfiles import StaticFiles

from opserve.errors import NotFound
from opserve.http.replies import JsonResponse
from opserve.http.routes.common import Number, Server, user_routes, versioned

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_NO_MARKUP_FROM_STRINGS = "; require-trusted-types-for 'script'"  # Swagger UI cannot keep to this
_HEADERS = {
    "x-frame-options": "DENY",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # revalidated, so that an upgrade never mixes old modules with new
}

public = APIRouter(include_in_schema=False)
user = user_routes("Models")


@versioned(user, "GET", "/models/{name}/graph")
async def get_graph(server: Server, name: str, number: Number) -> Response:
    """Its nodes and edges, laid out, under the names that timings use. No weights and no attributes."""
    drawing = await server.drawings.of(
        await server.registry.version(name, number), server.registry.supervisor
    )
    return Response(drawing, media_type=JsonResponse.media_type)


@public.get("/ui/")
async def drop_slash() -> Response:
    """The page's URLs are relative, so that it works under a proxy's prefix, and they start from /ui."""
    return RedirectResponse("../ui")


@public.get("/ui")
async def get_console(request: Request) -> Response:
    return await get_file(request, "index.html")


@public.get("/docs")
async def get_reference(request: Request) -> Response:
    return _send(request, "reference.html", _POLICY)


@public.get("/ui/{name:path}")
async def get_file(request: Request, name: str) -> Response:
    return _send(request, name, _POLICY + _NO_MARKUP_FROM_STRINGS)


def _send(request: Request, name: str, policy: str) -> Response:
    if (path := _files().get(name)) is None:
        raise NotFound("The console has no such file; open /ui.", code="unknown_file")
    response = StaticFiles().file_response(path, path.stat(), request.scope)
    response.headers.update({**_HEADERS, "content-security-policy": policy})
    return response


@functools.cache
def _files() -> dict[str, Path]:
    own = Path(str(resources.files("opserve") / "console"))
    swagger = Path(str(resources.files("fastapi_offline") / "static"))
    return {
        **{path.relative_to(own).as_posix(): path for path in own.rglob("*.*")},
        **{name: swagger / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")},
    }
