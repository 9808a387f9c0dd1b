"""Turns the entries of a model's log into the events of its history. Runs in the server."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from opserve.store.history import Entry


def events_of(entry: Entry) -> Iterator[dict[str, Any]]:
    """Newest first. A change of settings that names a default version is an activation too."""

    def event(action: str, version: int | None, changes: dict[str, Any]) -> dict[str, Any]:
        time, caller = timestamp(entry["time"]), entry.get("caller")
        return {"time": time, "action": action, "version": version, "changes": changes, "caller": caller}

    version = entry.get("version")
    match entry["action"]:
        case "add":
            changes = {"default_version": version} if entry["activate"] else {}
            given = {key: entry["info"][key] for key in ("note", "forced") if key in entry["info"]}
            yield event("upload", version, changes) | given
        case "activate":
            yield event("activate", version, {"default_version": version})
        case "set":
            changes = dict(entry["settings"])
            if (version := entry.get("new_default", changes.get("default_version"))) is not None:
                changes.pop("default_version", None)
                yield event("activate", version, {"default_version": version})
            if changes:
                yield event("settings", None, changes)
        case "delete":
            successor = entry.get("new_default")
            yield event("delete", version, {"default_version": successor} if successor else {})


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
