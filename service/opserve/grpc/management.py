"""Answers the calls other than inference by asking the server's own REST routes, without a socket.

So who may ask, what is logged and every reply's content are decided in one place.
"""

import asyncio
import base64
from collections.abc import Callable
from typing import Any, NamedTuple

import httpx
import orjson
from google.protobuf import json_format

from opserve.errors import OpserveError, status_of, unknown_model
from opserve.grpc.calls import Context, Failure, address_of, headers_of, parse, read_one, sending_seconds
from opserve.grpc.definition import message_class
from opserve.grpc.tensors import parameters_of
from opserve.http.app import Gate
from opserve.http.inference import version_number
from opserve.http.replies import Headers, request_id_of
from opserve.http.routes.common import Parts
from opserve.store.names import check_model_name, is_model_name

_PASSED_ON = (b"authorization", b"x-", b"forwarded", b"via")  # the last three show that there is a proxy


class _Route(NamedTuple):
    path: Callable[[Any], str]
    body: Callable[[Any], Any] | None = None  # for a POST
    field: str | None = None  # that the whole reply goes into


def _model(name: str, version: str = "") -> str:
    """Neither may add to the path."""
    if not is_model_name(name):
        raise unknown_model(name)
    return f"models/{name}" + (f"/versions/{version_number(name, version)}" if version else "")


def _load_body(asked: Any) -> dict[str, Any]:
    check_model_name(asked.model_name)
    given = parameters_of(asked).items()
    return {"parameters": {k: base64.b64encode(v).decode() if isinstance(v, bytes) else v for k, v in given}}


ROUTES = {
    "ServerLive": _Route(lambda _: "health/live"),
    "ServerReady": _Route(lambda _: "health/ready"),
    "ServerMetadata": _Route(lambda _: ""),
    "ModelReady": _Route(lambda asked: f"{_model(asked.name, asked.version)}/ready"),
    "ModelMetadata": _Route(lambda asked: _model(asked.name, asked.version)),
    "ModelConfig": _Route(lambda asked: f"{_model(asked.name, asked.version)}/config", field="config"),
    "ModelStatistics": _Route(
        lambda asked: f"{_model(asked.name, asked.version) if asked.name else 'models'}/stats"
    ),
    "RepositoryIndex": _Route(lambda _: "repository/index", lambda asked: {"ready": asked.ready}, "models"),
    "RepositoryModelLoad": _Route(lambda asked: f"repository/{_model(asked.model_name)}/load", _load_body),
    "RepositoryModelUnload": _Route(
        lambda asked: f"repository/{_model(asked.model_name)}/unload", lambda _: {}
    ),
}


class ManagementCalls:
    def __init__(self, parts: Parts, gate: Gate) -> None:
        self._gate, self._access = gate, parts.access
        self._sending_seconds = sending_seconds(parts.registry.settings)

    async def answer(self, call: str, _: object, context: Context) -> bytes:
        headers, reply, route = (
            headers_of(context.invocation_metadata()),
            message_class(f"{call}Response")(),
            ROUTES[call],
        )
        headers[b"x-request-id"] = request_id = request_id_of(headers)
        try:
            if route.body:  # before the message, which may hold a model
                self._access.check_admin(headers)
            asked = parse(message_class(f"{call}Request"), await read_one(context, self._sending_seconds))
            status, content = await self._ask(route, asked, headers, address_of(context))
        except OpserveError as error:
            status, content = status_of(error), error.to_json()
        if status < 400:
            fields = {route.field: content} if route.field else content
            return bytes(json_format.ParseDict(fields, reply, ignore_unknown_fields=True).SerializeToString())
        if call.endswith("Ready") and status in (404, 503):  # here "not ready" is an answer
            return b""
        return Failure(status, content["code"], content["error"]).end(context, request_id)

    async def _ask(self, route: _Route, asked: Any, headers: Headers, address: str) -> tuple[int, Any]:
        body = orjson.dumps(await asyncio.to_thread(route.body, asked)) if route.body else None
        passed = [(name, value) for name, value in headers.items() if name.startswith(_PASSED_ON)]
        url = f"http://localhost/v2/{route.path(asked)}"
        request = httpx.Request("POST" if body else "GET", url, headers=passed, content=body)
        transport = httpx.ASGITransport(self._gate, client=(address, 0))
        response = await transport.handle_async_request(request)
        return response.status_code, orjson.loads(await response.aread())
