"""Turns a model, in any form that the client accepts, into an upload's body, in the user's process."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from opserve.client.values import to_json
from opserve.errors import BadRequest, OpserveError

_CHUNK_BYTES = 1 << 20


class Body(NamedTuple):
    chunks: Iterable[bytes]
    headers: dict[str, str]
    is_spec: bool


@contextlib.contextmanager
def model_body(model: Any, progress: Callable[[int, int], None] | None = None) -> Iterator[Body]:
    with contextlib.ExitStack() as files:
        if isinstance(model, str | os.PathLike):
            try:
                body = _from_file(Path(model), files)
            except OSError as error:
                raise BadRequest(
                    f"{error.filename} cannot be read ({error.strerror}); check the path."
                ) from None
        else:
            content = _serialised(model)
            chunks = (content[at : at + _CHUNK_BYTES] for at in range(0, len(content), _CHUNK_BYTES))
            body = Body(chunks, {"content-length": str(len(content))}, isinstance(model, Mapping))
        yield body._replace(chunks=_counted(body, progress)) if progress else body


def _serialised(model: Any) -> bytes:
    if isinstance(model, Mapping):
        return to_json(dict(model), "The spec")
    proto = model.to_onnx() if hasattr(model, "to_onnx") else model
    if isinstance(proto, bytes | bytearray | memoryview):
        return bytes(proto)
    if not hasattr(proto, "SerializeToString"):
        raise BadRequest(
            f"A {type(model).__name__} is no model; give a Graph, a ModelProto, bytes, a spec or a path."
        )
    return bytes(proto.SerializeToString())


def _from_file(path: Path, files: contextlib.ExitStack) -> Body:
    if path.exists() and not path.is_file():  # a pipe has no length to announce
        raise BadRequest(f"{path} is not a regular file; give the path of an .onnx or .json file.")
    file, is_spec = files.enter_context(path.open("rb")), path.suffix.lower() == ".json"
    locations = [] if is_spec else _external_data(path)
    if not locations:
        chunks = iter(lambda: file.read(_CHUNK_BYTES), b"")
        return Body(chunks, {"content-length": str(path.stat().st_size)}, is_spec)
    data = [("data", (name, files.enter_context((path.parent / name).open("rb")))) for name in locations]
    request = httpx.Request("PUT", "/", files=[("model", ("model.onnx", file)), *data])
    assert isinstance(request.stream, Iterable)
    return Body(
        request.stream, {name: request.headers[name] for name in ("content-type", "content-length")}, False
    )


def _external_data(path: Path) -> list[str]:
    """The data files that the model names. A faulty model gives none, and the server reports its faults."""
    from opserve.graph.model_files import find_external_data, read_model  # onnx is slow to import

    try:
        return [
            name
            for name in find_external_data(read_model(path), path.parent).extents
            if (path.parent / name).is_file()
        ]
    except OpserveError:
        return []


def _counted(body: Body, progress: Callable[[int, int], None]) -> Iterator[bytes]:
    sent, total = 0, int(body.headers["content-length"])
    for chunk in body.chunks:
        yield chunk
        progress(sent := sent + len(chunk), total)
