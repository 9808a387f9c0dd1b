"""Checks the names of models and of their files, which become paths. Runs in the server and in the client."""

import re

from opserve.errors import BadRequest

_MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_MAX_PART_BYTES = 255  # of one name on Linux
_MAX_PATH_BYTES = 512  # leaves half of an S3 key for the prefix


def is_model_name(name: str) -> bool:
    return _MODEL_NAME.fullmatch(name) is not None and name != "stats"


def check_model_name(name: str) -> None:
    if not is_model_name(name):
        raise BadRequest(
            f"{name[:140]!r} cannot name a model: use up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit, and not 'stats'.",
            code="invalid_name",
        )


def check_file_name(relative_path: str) -> None:
    parts = relative_path.split("/")
    if (
        not relative_path.isprintable()
        or "\\" in relative_path
        or len(relative_path.encode()) > _MAX_PATH_BYTES
        or any(part in ("", ".", "..") or len(part.encode()) > _MAX_PART_BYTES for part in parts)
    ):
        raise BadRequest(
            f"{relative_path[:140]!r} cannot name a model's file: use a relative path such as "
            f"'weights/part1.bin', of up to {_MAX_PATH_BYTES} bytes ({_MAX_PART_BYTES} between slashes), "
            "without '..', backslashes or control characters.",
            code="invalid_file_name",
        )
