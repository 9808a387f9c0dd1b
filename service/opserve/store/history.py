"""Works out a model's versions and settings from the entries of its log. Runs in the server.

These rules are part of the stored format (docs/store.md).
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from opserve.store.records import ModelRecord, StoredFile, StoredVersion

Entry = dict[str, Any]


@dataclass(frozen=True)
class History:
    """The result of a log's first `sequence` entries."""

    name: str = ""
    sequence: int = 0
    last_number: int = 0
    versions: dict[int, StoredVersion] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    activated: tuple[int, ...] = ()  # oldest first
    spellings: frozenset[str] = frozenset()  # a deleted model's name may come back in another case

    @property
    def exists(self) -> bool:
        return bool(self.versions or self.settings)

    @property
    def uploads(self) -> set[str]:
        return {version.upload for version in self.versions.values()}

    @property
    def default_version(self) -> int | None:
        wishes = (self.settings.get("default_version"), *reversed(self.activated))
        return next(
            (number for number in wishes if number in self.versions), max(self.versions, default=None)
        )

    def twin(self, files: tuple[StoredFile, ...], info: dict[str, Any]) -> StoredVersion | None:
        """The newest version, if it has exactly these files, and was uploaded with the same code of ops."""
        newest = self.versions.get(max(self.versions, default=0))
        return newest if newest and newest.files == files and _code(newest.info) == _code(info) else None

    def record(self, name: str) -> ModelRecord:
        if name != self.name:
            return ModelRecord(name, self.sequence)
        return ModelRecord(name, self.sequence, self.versions, self.settings, self.default_version)

    def after(self, entry: Entry) -> Self:
        """Raises KeyError for an action that this release does not know."""
        actions = {"add": self._add, "activate": self._activate, "set": self._set, "delete": self._delete}
        changed, name = actions[entry["action"]](entry), entry["name"]
        return replace(changed, name=name, sequence=self.sequence + 1, spellings=self.spellings | {name})

    def _add(self, entry: Entry) -> Self:
        number, files = entry["version"], entry["files"]
        stored = tuple(StoredFile(file["path"], file["size"], file["sha256"]) for file in files)
        version = StoredVersion(number, stored, entry["time"], entry["info"], entry["upload"])
        added = replace(self, last_number=number, versions={**self.versions, number: version})
        return added._activate(entry) if entry["activate"] else added

    def _activate(self, entry: Entry) -> Self:
        # The outgoing default comes second, even after a rollback: deleting the new one returns to it.
        latest = [number for number in (self.default_version, entry["version"]) if number is not None]
        activated = (*(number for number in self.activated if number not in latest), *latest)
        return replace(self, activated=activated)._set({"settings": {"default_version": None}})

    def _set(self, entry: Entry) -> Self:
        merged = self.settings | entry["settings"]
        return replace(self, settings={key: value for key, value in merged.items() if value is not None})

    def _delete(self, entry: Entry) -> Self:
        gone = entry["version"]
        kept = {number: version for number, version in self.versions.items() if gone not in (None, number)}
        if not kept:
            return replace(self, versions={}, settings={}, activated=())
        settings = {
            key: value for key, value in self.settings.items() if (key, value) != ("default_version", gone)
        }
        activated = tuple(number for number in self.activated if number in kept)  # or checkpoints would grow
        return replace(self, versions=kept, settings=settings, activated=activated)


def _code(info: dict[str, Any]) -> list[str]:
    return [op["sha256"] for op in info.get("custom_ops", ())]
