"""Names a pulled model and its origin. The server uses it too, so it imports nothing of the hub."""

import hashlib
from pathlib import Path

from opserve.errors import BadRequest
from opserve.store.names import is_model_name


def repository_of(given: str) -> str:
    """A folder is known by its last part alone, since its path is nobody else's business."""
    return Path(given).resolve().name if Path(given).is_dir() else given


def origin_of(given: str) -> dict[str, str]:
    """Many folders are called `final` or `model`, so a hash of the path tells them apart."""
    if not Path(given).is_dir():
        return {"repository": given}
    path_hash = hashlib.sha256(bytes(Path(given).resolve())).hexdigest()[:16]
    return {"repository": repository_of(given), "path_hash": path_hash}


def default_name(given: str) -> str:
    name = repository_of(given).rstrip("/").rpartition("/")[2]
    if not is_model_name(name):
        raise BadRequest(
            f"{name[:200]!r} cannot be a model's name; give one with `opserve pull REPO --name NAME`.",
            code="invalid_name",
        )
    return name
