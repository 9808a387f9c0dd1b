"""Tells a spec from the other JSON that is kept beside models, such as examples and labels.

Runs in the server, so it reads no graph: a worker does that once the file is known to be meant as one.
"""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from opserve.repository.snapshot import Snapshot, Stamp

# What Hugging Face, MLServer and MLflow keep beside a model.
_KNOWN_NAMES = re.compile(
    r"(.*_)?config|tokenizer|vocab|added_tokens|special_tokens_map|(model-)?settings|modules"
    r"|(serving_)?input_example"
)
_SAMPLE_BYTES = 1 << 20
_GRAPH_FIELD = re.compile(r'"(nodes"\s*:\s*\[|constants"\s*:\s*\{|op"\s*:\s*")')


def has_spec_name(path: Path) -> bool:
    return path.suffix == ".json" and not _KNOWN_NAMES.fullmatch(path.stem)


def is_other_json(snapshot: Snapshot, path: Path) -> bool:
    """False for an empty, broken or unreadable file, which may be a spec whose author needs the error."""
    try:
        return path.suffix == ".json" and _is_other_json(path, snapshot.stamp(path))
    except OSError:
        return False


@lru_cache(maxsize=4096)  # any change in a folder has all of it looked at again
def _is_other_json(path: Path, _stamp: Stamp | None) -> bool:
    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
    text = start.decode(json.detect_encoding(start), "replace")
    if _GRAPH_FIELD.search(text):
        return False
    if len(start) == _SAMPLE_BYTES:
        return '"datatype"' not in text or '"data"' in text  # a spec's input may have a large default
    try:
        return not _is_spec_without_nodes(json.loads(text))
    except json.JSONDecodeError as error:
        return error.msg == "Extra data" and text.startswith(("{", "["), error.pos)  # JSON Lines
    except (ValueError, RecursionError):
        return False


def _is_spec_without_nodes(document: Any) -> bool:
    """A request has inputs too, but those have data."""
    if not isinstance(document, dict):
        return False
    inputs = document.get("inputs")
    return not document or (
        isinstance(inputs, list)
        and all(isinstance(port, dict) and "datatype" in port and "data" not in port for port in inputs)
        and "platform" not in document  # a model's metadata in the Open Inference Protocol
    )
