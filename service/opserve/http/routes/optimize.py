"""Has the server's route that derives a faster version of a model."""

import asyncio
from collections.abc import Callable
from typing import Any

from fastapi import Request
from starlette.responses import Response

from opserve.errors import Unavailable
from opserve.http.bodies import save_body
from opserve.http.descriptions import describe_model
from opserve.http.progress import LINES, LongResponse
from opserve.http.routes.common import (
    Admin,
    Number,
    Scratch,
    Server,
    admin_routes,
    check_target,
    json_body,
    versioned,
)
from opserve.models.optimizing import Options
from opserve.settings import validated

admin = admin_routes("Changes")

_SCHEMA: dict[str, Any] = Options.model_json_schema() | {
    "examples": [{"precision": "exact", "into": "example"}]
}
_SCHEMA["properties"]["examples"] = {
    "type": "array",
    "items": {"type": "object"},
    "description": "/infer bodies.",
}


@versioned(admin, "POST", "/models/{name}/optimize", **json_body(_SCHEMA, required=False))
async def optimize_model(
    server: Server, who: Admin, request: Request, name: str, number: Number, scratch: Scratch
) -> Response:
    """201 with a new version that is faster and agrees with this one; 200 and the reason if there is none.

    With `Accept: application/x-ndjson`, lines of progress come first.
    """
    await server.registry.version(name, number)
    body, examples = scratch / "body", scratch / "examples"
    await save_body(
        request,
        body,
        server.registry.settings.max_body_mb << 20,
        "give fewer examples, or raise --max-body-mb",
    )
    options = validated(Options, await server.registry.supervisor.split_examples(body, examples))
    has_examples = await asyncio.to_thread(examples.exists)
    if options.into is not None:
        check_target(server.registry, who, options.into)
    version = await server.registry.version(name, number)
    server.optimizer.check(version, options, has_examples)

    async def work(report: Callable[[str], None]) -> tuple[int, Any]:
        def report_or_stop(doing: str) -> None:
            if server.is_stopping():  # which would otherwise wait for minutes
                raise Unavailable("The server is stopping; optimise again when it is back.", code="not_ready")
            report(doing)

        published, provenance = await server.optimizer.run(
            version, options, examples if has_examples else None, who.name, report_or_stop
        )
        if published is None:
            return 200, {"name": options.into or name, "version": None, **provenance}
        model, stored, created, findings = published
        return 201 if created else 200, describe_model(model, model.find(stored)) | findings | provenance

    return LongResponse(work, in_lines=LINES in request.headers.get("accept", ""))
