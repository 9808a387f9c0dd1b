"""Finds example requests for a model, in the user's process: in a file, in its settings, or made up."""

from pathlib import Path
from typing import Any, NamedTuple

from opserve.cli.remote import as_request
from opserve.codecs.json_lines import decode_text, numbered_lines, read_bodies
from opserve.codecs.signature import Port, Signature
from opserve.errors import BadRequest
from opserve.worker.validation.samples import Sampler, Unsuitable

_JSON_ENDINGS = (".json", ".jsonl", ".ndjson")


class Example(NamedTuple):
    origin: str  # for messages
    inputs: dict[str, Any]
    outputs: list[str] | str | None = None


def find_examples(file: Path | None, model: dict[str, Any]) -> tuple[str, list[Example]]:
    """Where they come from, and at least one. `model` is the server's description."""
    signature = Signature.from_json(model)
    if file:
        return str(file), _read(file, signature)
    if body := model["settings"].get("example"):
        return "the example setting", [_example("The example setting", body)]
    try:
        inputs = Sampler(signature, frozenset(), {}).make_up()
    except Unsuitable as error:
        raise BadRequest(f"No input can be made up, since {error}; give --examples FILE.") from None
    return "made-up input", [Example("Made-up input, which --examples FILE would replace,", inputs)]


def _read(file: Path, signature: Signature) -> list[Example]:
    try:
        text = decode_text(str(file), file.read_bytes())
    except OSError as error:
        raise BadRequest(f"{file} cannot be read ({error.strerror}); check the path.") from None
    lines = numbered_lines(text)
    is_json = file.suffix.lower() in _JSON_ENDINGS or (
        file.suffix.lower() != ".txt" and any(line.lstrip().startswith("{") for line in lines.values())
    )
    is_json |= next(iter(lines.values()), "").lstrip().startswith("{")
    if lines and not is_json and (port := _only_text_input(signature)):
        return [
            Example(f"Line {number} of {file}", {port.name: _one_row(port, line)})
            for number, line in lines.items()
        ]
    return [_example(origin, body) for origin, body in read_bodies(str(file), text)]


def _example(origin: str, body: Any) -> Example:
    try:
        request = as_request(body)
    except BadRequest as error:
        raise BadRequest(f"{origin}: {error.message}") from None
    return Example(origin, request["inputs"], request.get("outputs"))


def _only_text_input(signature: Signature) -> Port | None:
    needed = [port for port in signature.inputs if not port.optional]
    return needed[0] if [(port.kind, port.datatype) for port in needed] == [("tensor", "BYTES")] else None


def _one_row(port: Port, text: str) -> Any:
    value: Any = text
    for _ in (None,) if port.shape is None else port.shape:
        value = [value]
    return value
