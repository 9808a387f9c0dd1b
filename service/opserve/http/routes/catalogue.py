"""Serves the list of this server's ops and the JSON Schema of a spec, and reloads the ops."""

import difflib
from typing import Annotated

import orjson
from fastapi import Query
from starlette.responses import Response

from opserve.errors import Forbidden, NotFound
from opserve.http.replies import JsonResponse
from opserve.http.routes.common import Admin, Server, admin_routes, user_routes

user = user_routes("Ops")
admin = admin_routes("Ops")


@user.get("/ops")
async def list_ops(
    server: Server, trees: Annotated[bool, Query(include_in_schema=False)] = False
) -> Response:
    """Every operator that this server can run, with its schema and back ends."""
    ops = await server.registry.supervisor.catalogue(with_trees=trees)  # which only the console asks for
    return Response(b'{"ops":%b}' % ops, media_type=JsonResponse.media_type)


@admin.post("/ops/reload")
async def reload_ops(server: Server, who: Admin) -> Response:
    """Reads the --ops files again on this server, and switches to them unless that would break a model."""
    if not who.sees_all:
        message = f"All models share the ops, and the token {who.name!r} covers only some; use one for all."
        raise Forbidden(message, code="other_models")
    return JsonResponse(await server.changes.ops.reload())


@user.get("/ops/{name}")
async def get_op(server: Server, name: str, domain: str | None = None) -> Response:
    """The op that this name means in a spec, or the one in `domain`."""
    ops = orjson.loads(await server.registry.supervisor.catalogue())
    for op in ops:
        if name in (op["name"], f"{op['domain']}.{op['name']}") and domain in (None, op["domain"]):
            return JsonResponse(op)
    nearest = difflib.get_close_matches(name[:100], {op["name"] for op in ops}, n=1)
    remedy = f"the nearest is {nearest[0]!r}" if nearest and domain is None else "GET /ops lists them"
    raise NotFound(f"There is no op {name[:100]!r}; {remedy}.", code="unknown_op")


@user.get("/spec/schema")
async def get_spec_schema(server: Server) -> Response:
    """The JSON Schema of a spec, for editors."""
    return Response(await server.registry.supervisor.spec_schema(), media_type=JsonResponse.media_type)
