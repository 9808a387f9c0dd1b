"""What should be served under a name, from the store and the model folders."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from opserve.errors import BadRequest
from opserve.settings import ModelSettings
from opserve.store.folders import FolderModel, FolderVersion
from opserve.store.records import ModelRecord, StoredVersion
from opserve.store.triton import TritonConfig


@dataclass(frozen=True)
class FolderSource:
    version: FolderVersion
    triton: TritonConfig | None


Source = StoredVersion | FolderSource


@dataclass(frozen=True)
class Wanted:
    in_folder: bool
    sources: Mapping[int, Source] = field(default_factory=dict)
    default: int | None = None
    settings: ModelSettings = field(default_factory=ModelSettings)
    error: str | None = None


def wanted_from(record: ModelRecord | None, folder: FolderModel | None) -> Wanted | None:
    """A folder's model hides a stored one of the same name. Stored settings apply to either."""
    # A newer server on the same store may have written settings that this one lacks.
    stored = {k: v for k, v in record.settings.items() if k in ModelSettings.model_fields} if record else {}
    if folder is None and not (record and record.versions):
        return None
    try:
        settings = ModelSettings.parse({**(folder.settings if folder else {}), **stored})
    except BadRequest as error:
        return Wanted(folder is not None, error=error.message)
    if folder is None:
        assert record
        return Wanted(False, record.versions, record.default_version, settings)
    sources = {number: FolderSource(version, folder.triton) for number, version in folder.versions.items()}
    default = settings.default_version if settings.default_version in sources else max(sources, default=None)
    return Wanted(True, sources, default, settings, folder.error)
