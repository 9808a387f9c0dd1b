"""Has the server's routes for Triton's model repository extension: index, load and unload."""

import asyncio
import base64
import json
from pathlib import Path
from typing import Any

from fastapi import Request
from starlette.responses import Response

from opserve.codecs.json_errors import explain_json_error
from opserve.errors import BadRequest, InvalidModel
from opserve.http.bodies import read_object
from opserve.http.descriptions import SERVING_STATES, error_of, state_of
from opserve.http.replies import JsonResponse
from opserve.http.routes.common import Admin, Server, admin_routes, json_body
from opserve.models.admission import Terms
from opserve.models.version import Version
from opserve.store.names import check_file_name
from opserve.supervisor.supervisor import MODEL_FILE
from opserve.system.threads import in_thread

_INDEX_STATES = {"ready": "READY", "idle": "READY", "loading": "LOADING"}
_OPTIONAL_OBJECT = json_body({"type": "object"}, required=False)
_WHAT_WE_RUN = {"backend": "onnxruntime", "platform": "onnxruntime_onnx"}

admin = admin_routes("Model repository")


@admin.post("/v2/repository/index", openapi_extra=_OPTIONAL_OBJECT)
async def repository_index(server: Server, who: Admin, request: Request) -> Response:
    only_ready = (await read_object(request, '{"ready": true}')).get("ready")
    entries = []
    for name, model in who.visible(server.registry.models).items():
        versions: list[Version | None] = [model.versions[number] for number in sorted(model.versions)]
        for version in versions or [None]:
            state = state_of(model, version)
            reason = (
                "" if state in _INDEX_STATES else "unloaded" if model.unloaded else error_of(model, version)
            )
            entry = {"name": name, "version": str(version.number) if version else "", "reason": reason}
            if state in SERVING_STATES or not only_ready:
                entries.append(entry | {"state": _INDEX_STATES.get(state, "UNAVAILABLE")})
    return JsonResponse(entries)


@admin.post("/v2/repository/models/{name}/load", openapi_extra=_OPTIONAL_OBJECT)
async def load_model(server: Server, who: Admin, request: Request, name: str) -> Response:
    """Reads the model's folder again and serves it on this server; or uploads the `file:` parameters."""
    limit = server.inference.max_body
    parameters = (await read_object(request, "{}", limit)).get("parameters")
    parameters = parameters if isinstance(parameters, dict) else {}
    files = {key.removeprefix("file:"): value for key, value in parameters.items() if key.startswith("file:")}
    _check_config(parameters.get("config"))
    try:
        if files:
            server.changes.check_name(name)
            async with in_thread(server.registry.store.staging) as folder:
                await asyncio.to_thread(_write_files, files, folder)
                await server.changes.publish(name, folder, Terms(), who.name, activate=True)
        else:
            await server.changes.load(name)
    except InvalidModel as error:
        raise BadRequest(error.message, code=error.code, problems=error.problems) from None
    return JsonResponse({"name": name, "load": True})


@admin.post("/v2/repository/models/{name}/unload", openapi_extra=_OPTIONAL_OBJECT)
async def unload_model(server: Server, name: str) -> Response:
    """Stops serving the model on this server, until it is loaded again."""
    await server.changes.unload(name)
    return JsonResponse({"name": name, "unload": True})


def _check_config(config: Any) -> None:
    """Triton's client must send one with files, so one that asks for nothing passes."""
    try:
        fields = json.loads(config or "{}").items()
    except (ValueError, RecursionError) as error:
        raise BadRequest(explain_json_error("The config parameter", error)) from None
    except (AttributeError, TypeError):
        raise BadRequest("The config parameter must be a JSON object in a string.") from None
    if asked := [key for key, value in fields if key != "name" and _WHAT_WE_RUN.get(key) != value]:
        raise BadRequest(
            f"A config parameter with {asked[0][:80]!r} is not supported; "
            "use PATCH /models/{name}/settings, or a config.pbtxt in a model folder.",
            code="unsupported",
        )


def _write_files(files: dict[str, Any], folder: Path) -> None:
    versions = {path.partition("/")[0] for path in files}
    if len(versions) != 1 or f"{versions.pop()}/{MODEL_FILE}" not in files:
        raise BadRequest("Send one version's files: file:1/model.onnx, and any external data beside it.")
    for path, encoded in files.items():
        check_file_name(relative := path.partition("/")[2])
        try:
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / relative).write_bytes(base64.b64decode(encoded, validate=True))
        except (FileExistsError, IsADirectoryError, NotADirectoryError, TypeError, ValueError):
            raise BadRequest(f"The file {path!r} must be base64, and not collide with another.") from None
