"""Works out in the server what should be served under a name, from the store and the model folders."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opserve.errors import BadRequest
from opserve.repository.layouts import FolderModel, FolderVersion
from opserve.repository.triton import TritonConfig
from opserve.settings import ModelSettings
from opserve.store.records import ModelRecord, StoredVersion


@dataclass(frozen=True)
class FolderSource:
    version: FolderVersion
    triton: TritonConfig | None


Source = StoredVersion | FolderSource


@dataclass(frozen=True)
class Wanted:
    in_folder: bool
    sources: Mapping[int, Source]
    default: int | None
    folder_settings: Mapping[str, Any]  # the settings from config.pbtxt and label files
    stored: Mapping[str, Any]
    error: str | None = None  # why the folder is of no use

    def settings_over(self, folder_settings: Mapping[str, Any]) -> ModelSettings:
        """Stored settings win over those of a folder."""
        return self._settings if folder_settings == self.folder_settings else self._parse(folder_settings)

    @cached_property
    def _settings(self) -> ModelSettings:
        return self._parse(self.folder_settings)

    def _parse(self, folder_settings: Mapping[str, Any]) -> ModelSettings:
        return ModelSettings.parse(ModelSettings.understood({**folder_settings, **self.stored}))


def is_spec(source: Source) -> bool:
    return isinstance(source, FolderSource) and source.version.is_spec


def stored_settings(record: ModelRecord | None) -> dict[str, Any]:
    return ModelSettings.understood(record.settings) if record else {}


def wanted_from(record: ModelRecord | None, folder: FolderModel | None) -> Wanted | None:
    """A folder's model hides a stored one of the same name. Stored settings apply to either."""
    stored = stored_settings(record)
    if folder is None:
        if record is None or not record.versions:
            return None
        return Wanted(False, record.versions, record.default_version, {}, stored)
    try:
        pinned = ModelSettings.parse({**folder.settings, **stored}).default_version
    except BadRequest as error:
        return Wanted(True, {}, None, {}, stored, error.message)
    sources = {number: FolderSource(version, folder.triton) for number, version in folder.versions.items()}
    default = pinned if pinned in sources else max(sources, default=None)
    return Wanted(True, sources, default, folder.settings, stored, folder.error)
