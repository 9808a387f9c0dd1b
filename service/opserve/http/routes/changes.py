"""Has the server's routes that change, download and delete models."""

import asyncio
from pathlib import Path
from typing import Any

from fastapi import Request
from starlette.responses import Response

from opserve.errors import NotFound
from opserve.http.bodies import read_object
from opserve.http.descriptions import describe_model
from opserve.http.replies import JsonResponse
from opserve.http.routes.common import (
    Admin,
    Number,
    Scratch,
    Server,
    admin_routes,
    download,
    json_body,
    versioned,
)
from opserve.settings import ModelSettings

admin = admin_routes("Changes")


_SETTINGS: dict[str, Any] = ModelSettings.model_json_schema() | {"examples": [{"max_batch_rows": 32}]}
_SETTINGS["properties"]["shadow"]["anyOf"][0] = _SETTINGS.pop("$defs")["Shadow"]  # OpenAPI would not find it


@admin.patch("/models/{name}/settings", openapi_extra=json_body(_SETTINGS))
async def change_settings(
    server: Server, who: Admin, request: Request, name: str, before_upload: bool = False
) -> Response:
    """Changes the settings that the body names; null restores a default. `before_upload` takes a new name."""
    changes = await read_object(request, '{"max_batch_rows": 32}')
    if model := await server.changes.change_settings(name, changes, who.name, before_upload=before_upload):
        return JsonResponse(describe_model(model, model.default))
    settings = await server.changes.settings_for(name)
    return JsonResponse({"name": name, "versions": [], "settings": settings.model_dump()})


@versioned(admin, "DELETE", "/models/{name}")
async def delete_model(server: Server, who: Admin, name: str, number: Number) -> Response:
    """Deletes one version or all. A version's number is never used again."""
    model = await server.changes.delete(name, number, who.name)
    versions, default = (
        (sorted(model.versions), model.default and model.default.number) if model else ([], None)
    )
    return JsonResponse({"name": name, "versions": versions, "default_version": default})


@versioned(admin, "GET", "/models/{name}/onnx")
async def download_model(server: Server, name: str, number: Number) -> Response:
    return await download(await (await server.registry.version(name, number)).files.path())


@versioned(admin, "GET", "/models/{name}/files/{path:path}")
async def download_file(server: Server, name: str, number: Number, path: str) -> Response:
    """One of the `files` in the model's description: the model, or its external data."""
    folder = (await (await server.registry.version(name, number)).files.path()).parent
    files = await asyncio.to_thread(_files_in, folder)
    if path not in files:
        raise NotFound(
            f"Model {name!r} has no file {path[:200]!r}; its description lists them.", code="unknown_file"
        )
    return await download(folder / path)


@versioned(admin, "GET", "/models/{name}/spec")
async def export_spec(server: Server, name: str, number: Number, scratch: Scratch) -> Response:
    """Any model as a spec that builds it again."""
    await server.changes.export(await server.registry.version(name, number), scratch / "spec.json")
    return await download(scratch / "spec.json", JsonResponse.media_type)


def _files_in(folder: Path) -> set[str]:
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
