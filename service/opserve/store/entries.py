"""Names, encodes and checks the files that hold a log's entries. Runs in the server."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

ENTRY_KEY = re.compile(r"logs/([^/]+)/([0-9]{10})")


def entry_key(model: str, sequence: int) -> str:
    return f"logs/{model}/{sequence:010}"


def highest_numbers(keys: Iterable[str], pattern: re.Pattern[str] = ENTRY_KEY) -> dict[str, int]:
    """The highest entry number for each model, among the keys that match."""
    return {found[1]: int(found[2]) for found in map(pattern.fullmatch, sorted(keys)) if found}


def encode(document: dict[str, Any]) -> bytes:
    """Two lines: the JSON, and its hash."""
    return _with_hash(json.dumps(document, separators=(",", ":")).encode())


def checked_json(content: bytes) -> bytes | None:
    """The first line of what `encode` wrote, or None if it does not match its hash."""
    line = content.partition(b"\n")[0]
    return line if content == _with_hash(line) else None


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _with_hash(line: bytes) -> bytes:
    return b"%s\n%s\n" % (line, sha256(line).encode())
