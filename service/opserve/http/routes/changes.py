"""Has the server's routes that upload, build, change, download and delete models."""

import asyncio
from dataclasses import replace
from pathlib import Path

from fastapi import Request
from starlette.responses import Response

from opserve.errors import InvalidModel, NotFound, Problem, invalid_model
from opserve.http.bodies import read_object, save_body, save_model
from opserve.http.descriptions import describe_model
from opserve.http.replies import JsonResponse
from opserve.http.routes.common import (
    Number,
    Parts,
    Scratch,
    Server,
    admin_routes,
    download,
    json_body,
    versioned,
)
from opserve.settings import ModelSettings
from opserve.supervisor.supervisor import MODEL_FILE
from opserve.system.limits import MAX_SPEC_BYTES
from opserve.system.threads import in_thread

_FILE = {"type": "string", "format": "binary"}
_PARTS = {"type": "object", "properties": {"model": _FILE}, "additionalProperties": _FILE}
_MODEL_BODY = {
    "requestBody": {
        "required": True,
        "description": "The .onnx file; or the part `model`, and each external data file by its filename.",
        "content": {"application/octet-stream": {"schema": _FILE}, "multipart/form-data": {"schema": _PARTS}},
    }
}
_SPEC_EXAMPLE = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": ["N", 2]}],
    "nodes": [{"op": "Mul", "inputs": ["x", 2], "outputs": ["y"]}],
    "outputs": ["y"],
}
_SPEC_BODY = json_body({"type": "object", "description": "See /spec/schema.", "examples": [_SPEC_EXAMPLE]})
# What a worker says of a file holds in a model folder too, so it says nothing of uploading.
_UPLOAD_ADVICE = {
    "not_onnx": "Send it as with `curl -T model.onnx`.",
    "truncated_model": "Send it with `curl -T`, not -d.",
    "external_data_missing": "Send both with `opserve upload`, or as parts of one multipart upload.",
    **dict.fromkeys(
        ("trial_crashed", "trial_timeout", "out_of_memory"),
        "A name with no version yet takes settings at PATCH /models/NAME/settings?before_upload=true.",
    ),
}

admin = admin_routes("Changes")


@admin.put("/models/{name}", status_code=201, openapi_extra=_MODEL_BODY)
async def upload_model(server: Server, request: Request, name: str, activate: bool = True) -> Response:
    """201 once the new version is stored and serving; 200 if it equals the newest one."""
    server.changes.check_name(name)
    async with in_thread(server.registry.store.staging) as folder:
        await save_model(request, folder, _upload_limit(server))
        return await _publish(server, name, folder, activate)


@admin.put("/models/{name}/spec", status_code=201, openapi_extra=_SPEC_BODY)
async def upload_spec(
    server: Server, request: Request, name: str, scratch: Scratch, activate: bool = True
) -> Response:
    """Builds a model from a spec, and serves it like an upload."""
    server.changes.check_name(name)
    spec = await _save_spec(server, request, scratch)
    async with in_thread(server.registry.store.staging) as folder:
        await server.changes.build(spec, folder)
        return await _publish(server, name, folder, activate)


@admin.post("/validate", openapi_extra=_MODEL_BODY)
async def validate_model(server: Server, request: Request) -> Response:
    """Tries a model as an upload would, and stores nothing."""
    async with in_thread(server.registry.store.staging) as folder:
        await save_model(request, folder, _upload_limit(server))
        report = await server.changes.validate(folder / MODEL_FILE, ModelSettings())
    problems = [_with_advice(Problem(**problem)).to_json() for problem in report["problems"]]
    return JsonResponse(report | {"problems": problems})


@admin.post("/build", openapi_extra=_SPEC_BODY)
async def build_model(server: Server, request: Request, scratch: Scratch, portable: bool = False) -> Response:
    """Gives the .onnx file of a spec. `portable` expands compiled ops into standard ones."""
    spec = await _save_spec(server, request, scratch)
    return await download(await server.changes.build(spec, scratch, portable=portable))


@admin.patch("/models/{name}/settings", openapi_extra=json_body(ModelSettings.model_json_schema()))
async def change_settings(
    server: Server, request: Request, name: str, before_upload: bool = False
) -> Response:
    """Changes the settings that the body names; null restores a default. `before_upload` takes a new name."""
    changes = await read_object(request, '{"max_batch_rows": 32}')
    if model := await server.changes.change_settings(name, changes, before_upload=before_upload):
        return JsonResponse(describe_model(model, model.default))
    settings = await server.changes.settings_for(name)
    return JsonResponse({"name": name, "versions": [], "settings": settings.model_dump()})


@versioned(admin, "DELETE", "/models/{name}")
async def delete_model(server: Server, name: str, number: Number) -> Response:
    """Deletes one version or all. A version's number is never used again."""
    model = await server.changes.delete(name, number)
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


def _upload_limit(server: Parts) -> int:
    return server.registry.settings.max_upload_mb << 20


def _files_in(folder: Path) -> set[str]:
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


async def _save_spec(server: Parts, request: Request, scratch: Path) -> Path:
    limit = min(MAX_SPEC_BYTES, _upload_limit(server))
    await save_body(request, scratch / "spec.json", limit, "upload large weights as an .onnx file")
    return scratch / "spec.json"


def _with_advice(problem: Problem) -> Problem:
    advice = _UPLOAD_ADVICE.get(problem.code)
    return replace(problem, message=f"{problem.message} {advice}") if advice else problem


async def _publish(server: Parts, name: str, folder: Path, activate: bool) -> Response:
    try:
        model, number, created, report = await server.changes.publish(name, folder, activate=activate)
    except InvalidModel as error:
        if error.problems:
            raise invalid_model(map(_with_advice, error.problems), error.code) from None
        raise
    described = describe_model(model, model.find(number)) | report.to_json()
    return JsonResponse(described, 201 if created else 200)
