"""Builds the server's JSON replies and errors, and the request ids and log lines that go with them."""

import itertools
import json
import logging
import secrets
from typing import Any

import orjson
from starlette.responses import Response

from opserve.codecs._compiled import is_safe_id
from opserve.errors import OpserveError, status_of

Headers = dict[bytes, bytes]  # by lowercase name

_EXTRA_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}, 504: {"retry-after": "1"}}
_UNDER_OVERLOAD = ("overloaded", "queue_full")
_ID_PATTERN = secrets.token_hex(4).encode() + b"-%d"
_numbers = itertools.count(1)

log = logging.getLogger("opserve.requests")


class JsonResponse(Response):
    media_type = "application/json"  # KServe's client drops an error's text if there is a charset

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content)


def error_parts(error: OpserveError) -> tuple[int, dict[str, str], bytes]:
    status = status_of(error)
    # Unlike orjson, this takes a message that quotes a name with a lone surrogate.
    return status, _EXTRA_HEADERS.get(status, {}), json.dumps(error.to_json()).encode()


def error_response(error: OpserveError, *, as_openai: bool = False) -> Response:
    """In OpenAI's format, `error` is an object and not a sentence."""
    status, headers, body = error_parts(error)
    if as_openai:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        inner = {"message": error.message, "type": kind, "param": None, "code": error.code}
        body = json.dumps(error.to_json() | {"error": inner}).encode()
    return Response(body, status, headers, JsonResponse.media_type)


def request_id_of(headers: Headers) -> bytes:
    """The caller's, if it is safe in a header and a log line, or else a new one."""
    given = headers.get(b"x-request-id")
    return given if given and is_safe_id(given) else _ID_PATTERN % next(_numbers)


def log_request(
    method: str,
    path: str,
    status: int,
    request_id: bytes,
    seconds: float,
    *,
    changes: bool = False,
    **details: object,
) -> None:
    """Never an error's message, which may quote a tensor. Under overload there is no time to log refusals."""
    notable = changes or (status >= 400 and details.get("code") not in _UNDER_OVERLOAD)
    level = logging.WARNING if status == 500 else logging.INFO if notable else logging.DEBUG
    if log.isEnabledFor(level):
        fields = {"method": method, "path": path, "status": status, "ms": round(seconds * 1000, 2), **details}
        known = {
            key: value[:300] if isinstance(value, str) else value
            for key, value in fields.items()
            if value is not None
        }
        log.log(level, "Request", extra=known | {"request_id": request_id.decode()})
