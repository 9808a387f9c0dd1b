"""Holds what all gRPC calls share: their metadata, their message, and the status of an error."""

import asyncio
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import grpc
from google.protobuf.message import DecodeError

from opserve.errors import BadRequest, DeadlineExceeded, OpserveError, status_of
from opserve.http.replies import Headers
from opserve.settings import ServerSettings

Context = Any  # grpc.aio.ServicerContext
Metadata = Iterable[tuple[str, str | bytes]]

_STATUSES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.FAILED_PRECONDITION,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_MOST_DETAIL_BYTES = 2000  # each may take three on the wire, and clients drop trailers above 8 KiB


def headers_of(metadata: Metadata) -> Headers:
    return {key.encode(): value.encode() for key, value in metadata if type(value) is str}


def address_of(context: Context) -> str:
    """From a peer such as `ipv6:%5B::1%5D:5000`."""
    return str(context.peer().partition(":")[2].rpartition(":")[0].removeprefix("%5B").removesuffix("%5D"))


def sending_seconds(settings: ServerSettings) -> float:
    """gRPC tells nothing of a message until it is whole, so the largest gets a second for each MiB."""
    return settings.client_timeout_s + settings.max_body_mb


async def read_one(context: Context, seconds: float) -> bytes:
    try:
        async with asyncio.timeout(seconds):
            data = await context.read()
    except TimeoutError:
        raise DeadlineExceeded(f"The request did not arrive within {seconds:g} s; send it again.") from None
    if data is grpc.aio.EOF:  # also for one that is too large, which gRPC has refused itself
        raise BadRequest("The call ended without a message; send one.")
    return data  # type: ignore[no-any-return]


def parse(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        message = (
            f"The message is not a valid {kind.DESCRIPTOR.name}; check that its names are "
            f"UTF-8, and that the client uses the protocol's definition."
        )
        raise BadRequest(message) from None


class Failure(NamedTuple):
    """An error without its traceback, whose frames would keep the request's message in memory."""

    status: int  # that REST has
    error_code: str
    message: str

    @classmethod
    def of(cls, error: OpserveError) -> Self:
        return cls(status_of(error), error.code, error.message)

    @property
    def details(self) -> str:
        return self.message.encode(errors="replace")[:_MOST_DETAIL_BYTES].decode(errors="ignore")

    def end(self, context: Context, request_id: bytes) -> bytes:
        """Gives what the handler is to return. gRPC's own `abort` raises, and keeps the traceback."""
        context.set_code(_STATUSES.get(self.status, grpc.StatusCode.INTERNAL))
        context.set_details(self.details)
        context.set_trailing_metadata(
            (("x-error-code", self.error_code), ("x-request-id", request_id.decode()))
        )
        return b""
