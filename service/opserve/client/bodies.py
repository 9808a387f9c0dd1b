"""Turns a model, in any form that the client accepts, into an upload's body, in the user's process."""

import contextlib
import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import httpx

from opserve.client.checks import check_files
from opserve.codecs.json_values import to_json
from opserve.errors import BadRequest, OpserveError

_CHUNK_BYTES = 1 << 20

Checks = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
_Part = tuple[str, tuple[str, IO[bytes]]]  # the field, the file's name and the file


class Body(NamedTuple):
    chunks: Iterable[bytes]
    headers: dict[str, str]
    is_spec: bool


def is_spec(model: Any) -> bool:
    is_path = isinstance(model, str | os.PathLike)
    return Path(model).suffix.lower() == ".json" if is_path else isinstance(model, Mapping)


@contextlib.contextmanager
def model_body(
    model: Any, progress: Callable[[int, int], None] | None = None, checks: Checks | None = None
) -> Iterator[Body]:
    with contextlib.ExitStack() as opened:
        try:
            main, *others = _parts(model, checks, opened)
        except OSError as error:
            raise BadRequest(f"{error.filename} cannot be read ({error.strerror}); check the path.") from None
        if others:
            request = httpx.Request("PUT", "/", files=[main, *others])
            assert isinstance(request.stream, Iterable)
            headers = {name: request.headers[name] for name in ("content-type", "content-length")}
            body = Body(request.stream, headers, is_spec(model))
        else:
            file = main[1][1]
            headers = {"content-length": str(file.seek(0, os.SEEK_END))}
            file.seek(0)
            body = Body(iter(lambda: file.read(_CHUNK_BYTES), b""), headers, is_spec(model))
        yield body._replace(chunks=_counted(body, progress)) if progress else body


def _parts(model: Any, checks: Checks | None, opened: contextlib.ExitStack) -> Iterator[_Part]:
    """The model comes first."""

    def part(field: str, name: str, path: Path) -> _Part:
        return field, (name, opened.enter_context(path.open("rb")))

    if not isinstance(model, str | os.PathLike):
        yield "model", ("model.onnx", io.BytesIO(_serialised(model)))
    elif (path := Path(model)).exists() and not path.is_file():  # a pipe has no length to announce
        raise BadRequest(f"{path} is not a regular file; give the path of an .onnx or .json file.")
    else:
        yield part("model", "model.onnx", path)
        yield from (
            part("data", name, path.parent / name) for name in ([] if is_spec(path) else _external_data(path))
        )
    if isinstance(checks, str | os.PathLike):
        # Data sets are many small files, and a process may have only so many open.
        for name, file in check_files(Path(checks)).items():
            if isinstance(file, Path) and "/" not in name:
                yield part("checks", name, file)
            else:
                yield "checks", (name, io.BytesIO(file if isinstance(file, bytes) else file.read_bytes()))
    elif checks is not None:
        lines = (to_json(check, "A check") for check in ([checks] if isinstance(checks, Mapping) else checks))
        yield "checks", ("checks", io.BytesIO(b"\n".join(lines)))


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
