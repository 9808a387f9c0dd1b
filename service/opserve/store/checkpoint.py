"""Saves and loads the state of a log at one entry, so that readers can start there. Runs in the server.

A checkpoint is only a shortcut. One that is damaged, has an unknown layout, or ends at an entry that is not
in the log is passed over, and the reader starts from the first entry.
"""

import json
from dataclasses import asdict
from typing import Any, NamedTuple

from opserve.errors import Unavailable
from opserve.store import entries
from opserve.store.history import History
from opserve.store.objects import Objects
from opserve.store.records import StoredFile, StoredVersion

INTERVAL = 64  # entries from one checkpoint to the next
# Raise this whenever History keeps something new, or older checkpoints would be loaded without it.
LAYOUT = 1


class Position(NamedTuple):
    """An entry that has been read. Every entry holds a random id, so its hash also identifies the log."""

    sequence: int
    sha256: str

    def is_in_log(self, objects: Objects, model: str) -> bool:
        content = objects.read(entries.entry_key(model, self.sequence))
        return content is not None and entries.sha256(content) == self.sha256


def save(objects: Objects, model: str, history: History, position: Position) -> None:
    state = {
        **vars(history),
        "versions": [asdict(version) for version in history.versions.values()],
        "spellings": sorted(history.spellings),
    }
    document = {"layout": LAYOUT, "entry_sha256": position.sha256, "history": state}
    objects.hint(_key(model), entries.encode(document))


def load(objects: Objects, model: str) -> tuple[History, Position] | None:
    """None unless there is a checkpoint that fits the log as it is now."""
    try:
        line = entries.checked_json(objects.read(_key(model)) or b"")
        if line is None or (document := json.loads(line))["layout"] != LAYOUT:
            return None
        history = _history(document["history"])
        position = Position(history.sequence, document["entry_sha256"])
        return (history, position) if position.is_in_log(objects, model) else None
    except (KeyError, TypeError, ValueError, Unavailable):  # reading the log will report an outage
        return None


def _history(state: dict[str, Any]) -> History:
    versions = [
        StoredVersion(**{**version, "files": tuple(StoredFile(**file) for file in version["files"])})
        for version in state["versions"]
    ]
    return History(
        name=state["name"],
        sequence=state["sequence"],
        last_number=state["last_number"],
        versions={version.number: version for version in versions},
        settings=state["settings"],
        activated=tuple(state["activated"]),
        spellings=frozenset(state["spellings"]),
    )


def _key(model: str) -> str:
    return f"checkpoints/{model}"
