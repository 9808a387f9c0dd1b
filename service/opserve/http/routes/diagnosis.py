"""Has the server's routes that look inside a run, and that compare a shadow with the default version."""

from fastapi import Request
from starlette.responses import Response

from opserve.errors import NotFound
from opserve.http.bodies import save_body
from opserve.http.openapi import EXAMPLE_INPUTS
from opserve.http.progress import until_hang_up
from opserve.http.replies import JsonResponse
from opserve.http.routes.common import (
    Number,
    Scratch,
    Server,
    admin_routes,
    download,
    json_body,
    user_routes,
    versioned,
)

user = user_routes("Models")
admin = admin_routes("Models")

_INSPECTION = {
    "type": "object",
    "properties": {"inputs": {"type": "object"}, "tensors": {"type": "array", "items": {"type": "string"}}},
    "examples": [{"inputs": EXAMPLE_INPUTS, "tensors": ["c"]}],
}


@versioned(admin, "POST", "/models/{name}/inspect", **json_body(_INSPECTION))
async def inspect_model(
    server: Server, request: Request, name: str, number: Number, scratch: Scratch
) -> Response:
    """Runs one input, and describes every tensor. Those in `tensors` come with their values."""
    await server.registry.version(name, number)
    body, reply = scratch / "body", scratch / "reply"
    await save_body(request, body, server.inference.max_body, "send a smaller input, or raise --max-body-mb")
    version = await server.registry.version(name, number)
    await until_hang_up(request.receive, server.inspector.run(version, body, reply))
    return await download(reply, JsonResponse.media_type)


@user.get("/models/{name}/comparison")
async def get_comparison(server: Server, name: str) -> Response:
    """How the `shadow` version's answers differ from the default version's, on this replica."""
    await server.registry.model(name)
    if (comparison := server.inference.shadows.comparison(name)) is None:
        remedy = "name a version other than the default in its shadow setting"
        raise NotFound(f"Model {name!r} has nothing to compare; {remedy}.", code="no_shadow")
    return JsonResponse({"model": name, "replica": server.registry.settings.replica} | comparison.to_json())
