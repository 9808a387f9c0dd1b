"""Reads a user's file of JSON bodies, in a worker or the user's process."""

import json
import re
from collections.abc import Iterator
from typing import Any

from opserve.codecs.json_errors import explain_json_error
from opserve.errors import BadRequest


def decode_text(name: str, data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise BadRequest(explain_json_error(name, error)) from None


def numbered_lines(text: str) -> dict[int, str]:
    """Without the blank ones."""
    return {number: line for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()}


def read_bodies(name: str, text: str) -> Iterator[tuple[str, Any]]:
    """Each body with its place, for messages. One body, or a list of them, may be spread over many lines."""
    lines = numbered_lines(text)
    if len(lines) > 1 and _parses(next(iter(lines.values()))):
        yield from ((f"Line {at} of {name}", _parse(name, line, at)) for at, line in lines.items())
    elif isinstance(bodies := _parse(name, text, 1), list) and bodies:
        yield from ((f"Item {number} of {name}", body) for number, body in enumerate(bodies, 1))
    else:
        yield name, bodies


def _parses(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _parse(name: str, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRequest(explain_json_error(name, error, first_line=first_line)) from None
