"""Defines the records in which the store describes a model, a version and a file. Runs in the server."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class StoredFile:
    path: str
    size: int
    sha256: str


@dataclass(frozen=True)
class StoredVersion:
    number: int
    files: tuple[StoredFile, ...]
    created: float  # seconds since the epoch
    info: dict[str, Any]  # what validation found, so that a version can be described without loading it
    upload: str  # the random name of the folder that holds its files


@dataclass(frozen=True)
class ModelRecord:
    """A model at one point of its log. A deleted model has no versions, and neither has a folder's model."""

    name: str
    sequence: int = 0  # grows with every change
    versions: Mapping[int, StoredVersion] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    default_version: int | None = None
