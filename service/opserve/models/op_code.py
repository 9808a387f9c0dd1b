"""Compares in the server the user's ops as a version records them, as they are loaded, and on disk."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opserve.errors import Problem
from opserve.ipc.user_ops import UserOp, code_for
from opserve.models.wanted import FolderSource, Source
from opserve.store.disk import describe

Recorded = Sequence[Mapping[str, Any]]  # as UserOp.to_json gave them


def recorded_ops(source: Source) -> Recorded:
    """A folder's model was never uploaded, and the first release recorded none."""
    return [] if isinstance(source, FolderSource) else list(source.info.get("custom_ops", ()))


def changed_ops(recorded: Recorded, loaded: Sequence[UserOp]) -> list[Problem]:
    """A warning for each op whose loaded code is not what was recorded."""
    warnings = []
    for key in dict.fromkeys((op["domain"], op["name"]) for op in recorded):
        then = [op for op in recorded if (op["domain"], op["name"]) == key]
        now = {op.sha256 for op in code_for(loaded, [key])}
        if changed := next((op for op in then if op["sha256"] not in now), None):
            has = f"is now {min(now)[:12]}" if now else "is not loaded now"
            message = (
                f"The code of the op {key[1]} has changed since this version was uploaded: {changed['file']} "
                f"was {changed['sha256'][:12]} and {has}; restore that file, or upload the model again."
            )
            warnings.append(Problem("warning", "op_changed", message, op=key[1]))
    return warnings


def unloaded_edits(loaded: Iterable[UserOp]) -> list[Problem]:
    """A warning for each of their files that has been edited since it was loaded. It reads the disk."""
    return [
        Problem(
            "warning",
            "ops_not_reloaded",
            f"{path.name} has changed since the server loaded it, so its old code was used; "
            "run `opserve reload`, and upload again.",
        )
        for path, sha256 in dict.fromkeys((op.path, op.sha256) for op in loaded)
        if _sha256(path) != sha256
    ]


def _sha256(path: Path) -> str | None:
    try:
        return describe(path.parent, path.name).sha256
    except OSError:
        return None
