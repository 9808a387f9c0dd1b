"""One name, and how it gets from the versions that it has to those that are wanted without a gap."""

from typing import NamedTuple

from opserve.errors import NotFound, OpserveError, Unavailable
from opserve.serving.sources import Source, Wanted
from opserve.serving.version import Host, Version
from opserve.serving.workshop import Loaded
from opserve.settings import ModelSettings


class Prepared(NamedTuple):
    """A worker that already holds one of the wanted versions."""

    number: int
    loaded: Loaded


class Model:
    def __init__(self, host: Host, name: str) -> None:
        self.name = name
        self.in_folder = False
        self.settings = ModelSettings()
        self.versions: dict[int, Version] = {}
        self.default: Version | None = None
        self.error: str | None = None  # why it is not as wanted
        self.unloaded = False  # through the repository extension, on this server only
        self.worth_retrying = False
        self._host = host

    def find(self, number: int | None) -> Version:
        if number is None and self.default is None:
            raise Unavailable(f"Model {self.name!r} is not ready: {self.error}", code="not_ready")
        version = self.default if number is None else self.versions.get(number)
        if version is None:
            raise NotFound(
                f"Model {self.name!r} has no version {number}; its versions are {sorted(self.versions)}.",
                code="unknown_version",
            )
        return version

    async def update(self, wanted: Wanted, prepared: Prepared | None, eager: bool) -> None:
        """Whatever is serving is replaced only by what has loaded. `eager` loads the default in any case."""
        self.in_folder, self.error, self.worth_retrying = wanted.in_folder, wanted.error, False
        if wanted.error:
            return
        self.settings = wanted.settings
        versions = {number: self._version_for(number, source) for number, source in wanted.sources.items()}
        if prepared and prepared.number in versions:
            versions[prepared.number].adopt(prepared.loaded)
        for number, version in versions.items():
            await version.configure(wanted.settings)
            old = self.versions.get(number)
            if old and old is not version and old.runner and not await self._starts(version):
                version.close()
                versions[number] = old
        default = None if wanted.default is None else versions.get(wanted.default)
        previous = self.default
        if previous and default and self._protects(previous, versions):
            if not await self._starts(default):
                if default.number == previous.number and default is not previous:
                    default.close()
                default = versions[previous.number] = previous
            self._switch(versions, default)
        else:
            self._switch(versions, default)
            if eager and not self.unloaded:
                await self._start_default()

    def close(self) -> None:
        self._switch({}, None)

    def _version_for(self, number: int, source: Source) -> Version:
        known = self.versions.get(number)
        if known and known.source == source:
            return known
        return Version(self._host, self.name, number, source, self.settings)

    def _protects(self, previous: Version, versions: dict[int, Version]) -> bool:
        """A folder's version outlives its files until another has loaded. A deleted one does not."""
        if self.in_folder:
            return bool(previous.info) and not previous.fault and not self.unloaded
        return previous.runner is not None and versions.get(previous.number) is previous

    async def _start_default(self) -> None:
        if self.default is None or await self._starts(self.default) or not self.in_folder:
            return
        for number in sorted(self.versions, reverse=True):
            if number < self.default.number and await self._starts(self.versions[number]):
                self.default = self.versions[number]
                return

    async def _starts(self, version: Version) -> bool:
        try:
            await version.start()
        except OpserveError as error:
            self.error = self.error or f"Version {version.number} could not be loaded: {error.message}"
            self.worth_retrying |= isinstance(error, Unavailable)
            return False
        return True

    def _switch(self, versions: dict[int, Version], default: Version | None) -> None:
        for number, version in self.versions.items():
            if versions.get(number) is not version:
                version.close()
        if self.default and self.default is not default:
            self.default.stop()
        self.versions, self.default = versions, default
