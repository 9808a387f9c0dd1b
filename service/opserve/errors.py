"""Defines every failure that opserve reports, named for whose fault it is. All processes use it.

OpserveError
    BadRequest          a malformed request, or input that the model rejects
    Unauthorized        a missing or wrong token
    Forbidden           an action that this server does not allow
    NotFound            an unknown model, version or op
    Conflict            a name that belongs to a model folder or to another model
    TooLarge            over a size limit
    InvalidModel        a model or spec that is not valid
    WorkerDied          the worker process ended on this request
    Unavailable         a full queue, a model that is not ready, an unreachable store or server
    DeadlineExceeded    the deadline passed
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Problem:
    """One finding about a model or a spec. `path` is a JSON pointer into the spec."""

    severity: Literal["error", "warning"]
    code: str
    message: str
    node: str | None = None
    op: str | None = None
    path: str | None = None

    def to_json(self) -> dict[str, str]:
        return {key: value for key, value in asdict(self).items() if value is not None}


class OpserveError(Exception):
    """`message` is one sentence with the remedy; `code` is a stable name for programs."""

    code = "internal_error"

    def __init__(self, message: str, *, code: str | None = None, problems: Iterable[Problem] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code
        self.problems = list(problems)

    def to_json(self) -> dict[str, Any]:
        return {"error": self.message, "code": self.code, "problems": [p.to_json() for p in self.problems]}


class BadRequest(OpserveError):
    code = "bad_request"


class Unauthorized(OpserveError):
    code = "unauthorized"


class Forbidden(OpserveError):
    code = "forbidden"


class NotFound(OpserveError):
    code = "not_found"


class Conflict(OpserveError):
    code = "conflict"


class TooLarge(OpserveError):
    code = "too_large"


class InvalidModel(OpserveError):
    code = "invalid_model"


class WorkerDied(OpserveError):
    code = "worker_died"


class Unavailable(OpserveError):
    code = "unavailable"


class DeadlineExceeded(OpserveError):
    code = "deadline_exceeded"


def file_fault(error: OSError) -> Unavailable:
    """Without the file's path, which is the server's."""
    return Unavailable(f"A file could not be read or written ({error.strerror}); check the server's disk.")


def unknown_model(name: str, remedy: str = "GET /models lists them") -> NotFound:
    """Also for a model that the caller's token does not cover, so that the two cannot be told apart."""
    return NotFound(f"There is no model {name[:200]!r}; {remedy}.", code="unknown_model")


def invalid_model(problems: Iterable[Problem], code: str | None = None) -> InvalidModel:
    """The error for a list of findings, headed by the first one that is not a warning."""
    problems = list(problems)
    first, *others = (p for p in problems if p.severity == "error")
    more = f" (and {len(others)} more: see the problems)" if others else ""
    return InvalidModel(first.message + more, code=code, problems=problems)


# For the server to send and the client to read.
STATUSES: dict[type[OpserveError], int] = {
    BadRequest: 400,
    Unauthorized: 401,
    Forbidden: 403,
    NotFound: 404,
    Conflict: 409,
    TooLarge: 413,
    InvalidModel: 422,
    WorkerDied: 500,
    Unavailable: 503,
    DeadlineExceeded: 504,
}


def status_of(error: OpserveError) -> int:
    return next((STATUSES[kind] for kind in type(error).__mro__ if kind in STATUSES), 500)
