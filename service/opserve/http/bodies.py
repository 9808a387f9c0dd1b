"""Reads the server's request bodies other than inference: small JSON into memory, and uploads to disk."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO, Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect, Request

from opserve.codecs.compression import Expander, request_encoding
from opserve.codecs.json_errors import explain_json_error
from opserve.errors import BadRequest, TooLarge
from opserve.inference.budget import SMALL_BYTES
from opserve.store.names import check_file_name
from opserve.supervisor.supervisor import MODEL_FILE
from opserve.system.threads import in_thread

MAX_JSON_BYTES = 16 << 20
MAX_FILES = 4096
_MODEL_PART = b"model"
_CHECKS_PART = b"checks"


async def read_object(request: Request, example: str, limit: int = MAX_JSON_BYTES) -> dict[str, Any]:
    """An empty body is an empty object."""
    body = b"".join([chunk async for chunk in _chunks(request, limit, "send less")])
    if not body.strip():
        return {}
    try:
        parsed = _parse(body) if len(body) <= SMALL_BYTES else await asyncio.to_thread(_parse, body)
    except (ValueError, RecursionError) as error:
        message = await asyncio.to_thread(explain_json_error, "The body", error)
        raise BadRequest(message, code="invalid_json") from None
    if not isinstance(parsed, dict):
        raise BadRequest(f"The body must be a JSON object such as {example}.", code="invalid_json")
    return parsed


def _parse(body: bytes) -> Any:
    parsed = json.loads(body, parse_constant=str)
    json.dumps(parsed, ensure_ascii=False).encode()  # a lone surrogate could not be stored
    return parsed


async def save_body(request: Request, path: Path, limit: int, remedy: str) -> None:
    async with in_thread(lambda: path.open("wb")) as file:
        async for chunk in _chunks(request, limit, remedy):
            await asyncio.to_thread(file.write, chunk)


async def save_model(
    request: Request, folder: Path, checks: Path, limit: int, alone: tuple[int, str] | None = None
) -> None:
    """Leaves the model in `folder` under its usual name, and external data where the model expects it.

    The folder `checks` is made only if there are any. `alone` is a lower limit, and its remedy, for a body
    that has no parts.
    """
    remedy = "raise --max-upload-mb"
    media_type, options = parse_options_header(request.headers.get("content-type"))
    if media_type != b"multipart/form-data":
        return await save_body(request, folder / MODEL_FILE, *(alone or (limit, remedy)))
    parts = _Parts(folder, checks)
    try:
        parser = MultipartParser(options.get(b"boundary", b""), parts.callbacks())
        async for chunk in _chunks(request, limit, remedy):
            await asyncio.to_thread(parser.write, chunk)
    except FormParserError as error:
        raise BadRequest(f"The multipart body is malformed ({error}); send it with curl -F.") from None
    finally:
        await asyncio.to_thread(parts.close_file)
    return await asyncio.to_thread(parts.finish)


async def _chunks(request: Request, limit: int, remedy: str) -> AsyncIterator[bytes]:
    too_large = TooLarge(f"The body is larger than the limit of {limit >> 20} MiB; {remedy}.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    chunks = _limited(request.stream(), limit, too_large)
    if encoding := request_encoding(request.headers.get("content-encoding", "").encode("latin-1")):
        chunks = _limited(_expanded(chunks, Expander(encoding)), limit, too_large)
    try:
        async for chunk in chunks:
            yield chunk
    except ClientDisconnect:
        raise BadRequest("The connection closed before the body was complete; send it again.") from None


async def _limited(chunks: AsyncIterator[bytes], limit: int, too_large: TooLarge) -> AsyncIterator[bytes]:
    received = 0
    async for chunk in chunks:
        if (received := received + len(chunk)) > limit:
            raise too_large
        yield chunk


async def _expanded(chunks: AsyncIterator[bytes], expander: Expander) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        pieces = expander.feed(chunk)
        while piece := await asyncio.to_thread(next, pieces, b""):
            yield piece
    expander.finish()


class _Parts:
    """Writes each part to its filename, which is its path from the model."""

    def __init__(self, folder: Path, checks: Path) -> None:
        self._folder, self._checks = folder, checks
        self._count = 0
        self._names: list[str] = []
        self._model: str | None = None
        self._header = bytearray()
        self._disposition = b""
        self._file: IO[bytes] | None = None
        self._complete = self._is_unnamed = False

    def callbacks(self) -> Any:
        return {
            "on_header_field": self._on_header,
            "on_header_value": self._on_header,
            "on_header_end": self._on_header_end,
            "on_headers_finished": self._open_file,
            "on_part_data": lambda data, start, end: self._file and self._file.write(data[start:end]),
            "on_part_end": self.close_file,
            "on_end": lambda: setattr(self, "_complete", True),
        }

    def close_file(self) -> None:
        if not self._file:
            return
        is_unused = not self._file.closed and not self._file.tell() and self._is_unnamed
        self._file.close()
        if is_unused:
            self._forget(Path(self._file.name))

    def _forget(self, path: Path) -> None:
        """A form sends its unused fields too, empty and without a file's name."""
        path.unlink()
        self._names = [name for name in self._names if self._folder / name != path]
        with contextlib.suppress(OSError):
            self._checks.rmdir()

    def finish(self) -> None:
        if not self._complete:
            raise BadRequest("The multipart body ends before its last boundary; send it again.")
        candidates = [name for name in self._names if name.lower().endswith(".onnx")] or self._names
        if self._model is None and len(candidates) != 1:
            raise BadRequest(
                "It is not clear which part is the model; name that one `model`, as in curl -F model=@m.onnx."
            )
        model = self._model or candidates[0]
        if model != MODEL_FILE and (self._folder / MODEL_FILE).exists():
            raise BadRequest(f"Only the model itself may be called {MODEL_FILE}; rename the other file.")
        (self._folder / model).rename(self._folder / MODEL_FILE)

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower().startswith(field := b"content-disposition"):
            self._disposition = bytes(self._header[len(field) :])
        self._header.clear()

    def _open_file(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        field = options.get(b"name", b"")
        self._is_unnamed = not options.get(b"filename") and field != _MODEL_PART
        name = (options.get(b"filename") or field).decode(errors="replace").removeprefix("./")
        check_file_name(name)
        if (count := self._count + 1) > MAX_FILES:
            raise TooLarge(
                f"An upload may have {MAX_FILES} files; save the model with all tensors in one file, "
                "and the checks as JSON Lines."
            )
        self._count, path = count, (self._checks if field == _CHECKS_PART else self._folder) / name
        if field != _CHECKS_PART:
            self._names.append(name)
        if field == _MODEL_PART and self._model is None:
            self._model = name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("xb")
        except (FileExistsError, NotADirectoryError):
            raise BadRequest(f"The file {name!r} collides with an earlier part; send each once.") from None
