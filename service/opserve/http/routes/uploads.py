"""Has the server's routes that upload, validate and build models."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

from fastapi import Depends, Query, Request
from starlette.responses import Response

from opserve.errors import InvalidModel, Problem, TooLarge, invalid_model
from opserve.http.bodies import save_model
from opserve.http.descriptions import describe_model
from opserve.http.progress import until_hang_up
from opserve.http.replies import JsonResponse
from opserve.http.routes.common import (
    Admin,
    Parts,
    Scratch,
    Server,
    admin_routes,
    check_target,
    download,
    json_body,
)
from opserve.ipc.messages import Checks
from opserve.models.admission import ATOL, FORCE_ADVICE, RTOL, Refused, Terms
from opserve.supervisor.supervisor import MODEL_FILE
from opserve.system.limits import MAX_SPEC_BYTES
from opserve.system.threads import in_thread

_FILE = {"type": "string", "format": "binary"}
_FILES = {"type": "array", "items": _FILE}
_PARTS = {
    "type": "object",
    "properties": {"model": _FILE, "data": _FILES, "checks": _FILES},
    "required": ["model"],
}
_MODEL_BODY = {
    "requestBody": {
        "required": True,
        "description": "The parts `model`, its external `data`, and `checks`; or the .onnx file alone.",
        "content": {"multipart/form-data": {"schema": _PARTS}, "application/octet-stream": {"schema": _FILE}},
    }
}
_SPEC_EXAMPLE = {
    "inputs": [{"name": name, "datatype": "FP32", "shape": ["N", 3]} for name in "ab"],
    "nodes": [{"op": "Add", "inputs": ["a", "b"], "outputs": ["c"]}],
    "outputs": ["c"],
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
_BROWSER_ADVICE = {"external_data_missing": "Choose the model and its data files together."}

_CHECKS = "checks"  # the folder for them, in a request's scratch folder
_LONGEST_NOTE = 1000
_SPEC_REMEDY = "upload large weights as an .onnx file"

admin = admin_routes("Changes")

_Bound = Annotated[float, Query(ge=0, allow_inf_nan=False, description="Bounds the floats of `checks`.")]
_Note = Annotated[str | None, Query(max_length=_LONGEST_NOTE, description="Kept with the version.")]


async def _terms(
    scratch: Scratch,
    strict: bool = False,
    rtol: _Bound = RTOL,
    atol: _Bound = ATOL,
    min_agreement: Annotated[float, Query(ge=0, le=1, description="The share of rows that must hold.")] = 1,
) -> Terms:
    return Terms(strict, checks=Checks(scratch / _CHECKS, rtol, atol, min_agreement))


_Terms = Annotated[Terms, Depends(_terms)]


class _Upload(NamedTuple):
    terms: Terms
    caller: str
    activate: bool
    note: str | None


async def _upload(
    who: Admin, terms: _Terms, activate: bool = True, force: bool = False, note: _Note = None
) -> _Upload:
    return _Upload(replace(terms, force=force), who.name, activate, note)


_Asked = Annotated[_Upload, Depends(_upload)]


@admin.put("/models/{name}", status_code=201, openapi_extra=_MODEL_BODY)
async def upload_model(
    server: Server, request: Request, name: str, scratch: Scratch, upload: _Asked
) -> Response:
    """201 once the new version is stored and serving; 200 if it equals the newest one."""
    server.changes.check_name(name)
    async with in_thread(server.registry.store.staging) as folder:
        await save_model(request, folder, scratch / _CHECKS, _upload_limit(server))
        return await _publish(server, request, name, folder, upload)


@admin.put("/models/{name}/spec", status_code=201, openapi_extra=_SPEC_BODY)
async def upload_spec(
    server: Server, who: Admin, request: Request, name: str, scratch: Scratch, upload: _Asked
) -> Response:
    """Builds a spec, and serves it like an upload. Beside `checks`, the spec is the part `model`."""
    server.changes.check_name(name)
    spec = await _save_spec(server, request, scratch)
    async with in_thread(server.registry.store.staging) as folder:
        await until_hang_up(request.receive, server.changes.build(spec, folder, who.sees))
        return await _publish(server, request, name, folder, upload)


@admin.post("/validate", openapi_extra=_MODEL_BODY)
async def validate_model(
    server: Server, who: Admin, request: Request, scratch: Scratch, terms: _Terms, name: str | None = None
) -> Response:
    """Tries a model as an upload would, and stores nothing. With `name`, as an upload to that name would."""
    if name is not None:
        check_target(server.registry, who, name)
        server.changes.check_name(name)
    async with in_thread(server.registry.store.staging) as folder:
        await save_model(request, folder, scratch / _CHECKS, _upload_limit(server))
        report = await until_hang_up(
            request.receive, server.changes.validate(folder / MODEL_FILE, await _as_sent(terms), name)
        )
    problems = [_with_advice(request, Problem(**problem)).to_json() for problem in report["problems"]]
    return JsonResponse(report | {"problems": problems})


@admin.post("/build", openapi_extra=_SPEC_BODY)
async def build_model(
    server: Server, who: Admin, request: Request, scratch: Scratch, portable: bool = False
) -> Response:
    """Gives the .onnx file of a spec. `portable` expands compiled ops into standard ones."""
    spec = await _save_spec(server, request, scratch)
    return await download(await server.changes.build(spec, scratch, who.sees, portable=portable))


def _upload_limit(server: Parts) -> int:
    return server.registry.settings.max_upload_mb << 20


async def _as_sent(terms: Terms) -> Terms:
    """Without checks, unless the body had some."""
    has_checks = terms.checks is not None and await asyncio.to_thread(terms.checks.folder.exists)
    return terms if has_checks else replace(terms, checks=None)


async def _save_spec(server: Parts, request: Request, scratch: Path) -> Path:
    await asyncio.to_thread((folder := scratch / "spec").mkdir)
    limit = _upload_limit(server)
    await save_model(request, folder, scratch / _CHECKS, limit, (min(MAX_SPEC_BYTES, limit), _SPEC_REMEDY))
    if (await asyncio.to_thread((folder / MODEL_FILE).stat)).st_size > MAX_SPEC_BYTES:
        raise TooLarge(f"The spec is larger than the limit of {MAX_SPEC_BYTES >> 20} MiB; {_SPEC_REMEDY}.")
    return folder / MODEL_FILE


def _is_from_a_page(request: Request) -> bool:
    return "origin" in request.headers


def _with_advice(request: Request, problem: Problem) -> Problem:
    advice = (_BROWSER_ADVICE if _is_from_a_page(request) else _UPLOAD_ADVICE).get(problem.code)
    return replace(problem, message=f"{problem.message} {advice}") if advice else problem


async def _publish(server: Parts, request: Request, name: str, folder: Path, upload: _Upload) -> Response:
    terms = await _as_sent(upload.terms)
    try:
        publishing = server.changes.publish(
            name, folder, terms, upload.caller, activate=upload.activate, facts={"note": upload.note}
        )
        model, number, created, report = await until_hang_up(request.receive, publishing)
    except InvalidModel as error:
        if error.problems and not isinstance(error, Refused):
            raise invalid_model(
                (_with_advice(request, each) for each in error.problems), error.code
            ) from None
        if _is_from_a_page(request):
            error.problems = [replace(p, message=p.message.replace(FORCE_ADVICE, "")) for p in error.problems]
        raise
    return JsonResponse(describe_model(model, model.find(number)) | report, 201 if created else 200)
