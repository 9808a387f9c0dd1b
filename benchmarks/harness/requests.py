"""Inference requests, each with an id of its own, and the file from which a load generator sends them."""

import functools
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import IO

import httpx
import numpy as np
import orjson

DATATYPES = {"float32": "FP32", "int64": "INT64"}
TIMEOUT_SECONDS = 60
JSON = {"Content-Type": "application/json"}
# In a shorter request the load generators write a new id each time. A longer one would cost them a copy.
RENAMED_BYTES = 65536


def new_id() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes
    headers: Mapping[str, str]
    id: str
    method: str = "POST"

    def with_query(self, query: str) -> "Request":
        return replace(self, path=f"{self.path}?{query}")

    def send(self, client: httpx.Client) -> httpx.Response:
        headers = {**self.headers, "X-Request-Id": self.id}
        reply = client.request(
            self.method, self.path, content=self.body, headers=headers, timeout=TIMEOUT_SECONDS
        )
        return reply.raise_for_status()

    def on_the_wire(self) -> bytes:
        headers = {"Host": "127.0.0.1", "Content-Length": len(self.body), "X-Request-Id": self.id}
        fields = (f"{name}: {value}" for name, value in {**headers, **self.headers}.items())
        return "\r\n".join([f"{self.method} {self.path} HTTP/1.1", *fields, "", ""]).encode() + self.body


def inference(
    model: str, feed: Mapping[str, np.ndarray], *, binary: bool = False, **extra: object
) -> Request:
    """An Open Inference Protocol request. `extra` goes into its JSON as it is."""
    tensors = [
        {"name": name, "shape": array.shape, "datatype": DATATYPES[array.dtype.name]}
        | ({"parameters": {"binary_data_size": array.nbytes}} if binary else {"data": array.ravel().tolist()})
        for name, array in feed.items()
    ]
    path, request_id = f"/v2/models/{model}/infer", new_id()
    text = orjson.dumps({"id": request_id, "inputs": tensors, **extra})
    if not binary:
        return Request(path, text, JSON, request_id)
    headers = {"Content-Type": "application/octet-stream", "Inference-Header-Content-Length": str(len(text))}
    return Request(path, b"".join([text, *(array.tobytes() for array in feed.values())]), headers, request_id)


def nested_lists(model: str, feed: Mapping[str, np.ndarray]) -> Request:
    """A request to opserve's own route, whose body has no id."""
    body = orjson.dumps({"inputs": {name: array.tolist() for name, array in feed.items()}})
    return Request(f"/models/{model}/infer", body, JSON, new_id())


class Traffic:
    """Requests that a load generator sends in turn, and from the first again when it runs out."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self.requests = list(requests)

    @property
    def path(self) -> str:
        return self._file.name

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        """Before each request is a line with its size, and the id that is to be replaced or else a dash."""
        file = tempfile.NamedTemporaryFile(prefix="traffic-")  # noqa: SIM115 (it lives as long as this object)
        for request in self.requests:
            message = request.on_the_wire()
            replaced = request.id if len(message) <= RENAMED_BYTES else "-"
            file.write(f"{len(message)} {replaced}\n".encode() + message)
        file.flush()
        return file
