"""Builds the server's ASGI application, which hands a request either to inference or to FastAPI."""

import contextlib
import functools
import json
import logging
import re
from importlib import metadata
from time import monotonic
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from opserve.errors import BadRequest, NotFound, OpserveError, file_fault
from opserve.http import openapi
from opserve.http.inference import InferenceRoutes, is_inference
from opserve.http.replies import JsonResponse, error_response, log_request, request_id_of
from opserve.http.routes import (
    catalogue,
    changes,
    console,
    diagnosis,
    metrics,
    models,
    optimize,
    protocol,
    repository,
    tasks,
    uploads,
)
from opserve.http.routes.common import Parts

ROUTERS = (
    models.user,
    models.admin,
    uploads.admin,
    changes.admin,
    optimize.admin,
    diagnosis.user,
    diagnosis.admin,
    catalogue.user,
    catalogue.admin,
    tasks.user,
    protocol.public,
    protocol.user,
    repository.admin,
    metrics.user,
    console.user,
    console.public,
)
_MODEL_IN_PATH = re.compile(
    r"(/v1|/v2|/v2/repository)?/models/(?P<model>[^/:]+)(/versions/(?P<version>[0-9]{1,18}))?"
)
_NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}

log = logging.getLogger(__name__)


class Gate:
    def __init__(self, parts: Parts, routes: InferenceRoutes) -> None:
        self.api = create_api(parts)
        self._access = parts.access
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path, headers = scope["method"], scope["path"], dict(scope["headers"])
        request_id, began, status, code = request_id_of(headers), monotonic(), 0, None
        address = client[0] if (client := scope.get("client")) else None
        added = [(b"x-request-id", request_id), (b"x-content-type-options", b"nosniff")]

        async def send_marked(message: Message) -> None:
            nonlocal status, code
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message["headers"], *added]
            elif status >= 400:
                code = code or _code_in(message.get("body", b""))
            if method != "HEAD":
                await send(message)
            elif message["type"] == "http.response.start":
                await send(message)
                await send({"type": "http.response.body"})  # which also stops a download that is being read

        try:
            query = scope["query_string"].decode("latin-1")
            if method == "POST" and await self._routes.serve(path, query, headers, address, receive, send):
                return None
            self._access.check_site(headers)
            await self.api({**scope, "method": "GET"} if method == "HEAD" else scope, receive, send_marked)
        except OpserveError as error:
            if is_inference(path):
                added.append((b"server-timing", b"decode;dur=%.3f" % (1e3 * (monotonic() - began))))
            await error_response(error)(scope, receive, send_marked)
        except Exception:  # FastAPI has answered through `_unexpected`
            log.exception("A request failed.", extra={"request_id": request_id.decode()})
        named, who = _MODEL_IN_PATH.match(path), self._access.identify(headers)
        return log_request(
            *(method, path, status, request_id, monotonic() - began),
            changes=method in ("PUT", "PATCH", "DELETE")
            or (method == "POST" and path.endswith(("load", "/optimize"))),
            code=code,
            model=named and named["model"],
            version=named and named["version"] and int(named["version"]),
            caller=who and who.name,
            address=address,
        )


def _code_in(body: bytes) -> str | None:
    """From the reply itself, since several handlers and routes write errors."""
    with contextlib.suppress(ValueError, KeyError):
        return str(json.loads(body)["code"])
    return None


def create_api(parts: Parts) -> FastAPI:
    api = FastAPI(docs_url=None, redoc_url=None, redirect_slashes=False, telemetry=_NO_TELEMETRY)
    api.state.parts = parts
    for router in ROUTERS:
        api.include_router(router)
    api.exception_handler(OpserveError)(_expected)
    api.exception_handler(RequestValidationError)(_bad_parameter)
    api.exception_handler(HTTPException)(_no_route)
    api.exception_handler(OSError)(_failed_disk)
    api.exception_handler(Exception)(_unexpected)

    @functools.cache
    def document() -> dict[str, Any]:
        return openapi.complete(
            get_openapi(title="opserve", version=metadata.version("opserve"), routes=api.routes)
        )

    api.openapi = document  # type: ignore[method-assign]
    return api


async def _expected(request: Request, error: OpserveError) -> Response:
    return error_response(error, as_openai=request.scope["path"] == "/v1/embeddings")


async def _failed_disk(_: Request, error: OSError) -> Response:
    log.error("A file could not be read or written: %s", error)
    return error_response(file_fault(error))


async def _bad_parameter(_: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    return error_response(BadRequest(f"The parameter {first['loc'][-1]} is not valid: {first['msg']}."))


async def _no_route(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"]
    if error.status_code == 404 and not is_inference(path):
        return error_response(NotFound("There is no such route; /docs lists them.", code="unknown_route"))
    refusal = OpserveError(
        f"This route does not take {request.method}; /docs lists what does.", code="wrong_method"
    )
    return JsonResponse(refusal.to_json(), 405, {"allow": ", ".join(sorted(_methods_of(path)))})


def _methods_of(path: str) -> set[str]:
    """Starlette would name only those of the first route that has this path."""
    if is_inference(path):
        return {"POST"}
    routes = (route for router in ROUTERS for route in router.routes if isinstance(route, APIRoute))
    methods = {method for route in routes if route.path_regex.match(path) for method in route.methods or ()}
    methods = methods or {"GET"}  # of FastAPI's own /openapi.json
    return methods | {"HEAD"} if "GET" in methods else methods


async def _unexpected(_: Request, error: Exception) -> Response:
    return error_response(
        OpserveError("The server failed on this request; its log has the cause, under the request's id.")
    )
