"""One name, and how it gets from the versions that it has to those that are wanted without a gap."""

from dataclasses import replace
from typing import NamedTuple

from opserve.errors import NotFound, OpserveError, Unavailable
from opserve.models.version import Host, Version
from opserve.models.wanted import Source, Wanted
from opserve.settings import ModelSettings
from opserve.supervisor.supervisor import Loaded


class Prepared(NamedTuple):
    """A worker that already holds a version."""

    source: Source
    loaded: Loaded


class Model:
    def __init__(self, host: Host, name: str) -> None:
        self.name = name
        self.in_folder = False
        self.settings = ModelSettings()  # those of the default version
        self.versions: dict[int, Version] = {}
        self.default: Version | None = None
        self.error: str | None = None  # why it is not as wanted
        self.unloaded = False  # through the repository extension, on this server only
        self.worth_retrying = False
        self._host = host
        self._failed: Version | None = None  # the one that `error` is about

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
        self.in_folder, self.error = wanted.in_folder, wanted.error
        self.worth_retrying, self._failed = False, None
        if wanted.error:
            wanted = self._as_it_is(wanted)
        versions = {number: self._version_for(number, source) for number, source in wanted.sources.items()}
        for version in {*versions.values(), *self.versions.values()}:
            if prepared and prepared.source == version.source:
                version.adopt(prepared.loaded)
        for number, version in versions.items():
            version.configured = version.configured if wanted.error else wanted.configured
            await version.configure(wanted.settings_over(version.configured))
            if (old := self.versions.get(number)) and old.runner:
                versions[number] = await self._successor(old, version)
        default = None if wanted.default is None else versions.get(wanted.default)
        previous = self.default
        protected = previous is not None and self._protects(previous, versions)
        if previous and default and protected and not await self._starts(default):
            default = await self._successor(previous, versions.get(previous.number, previous))
            versions[default.number] = default
        self._switch(versions, default)
        self.settings = wanted.settings_over(default.configured if default else {})
        for number, version in versions.items():
            if version.source != wanted.sources.get(number):  # it has outlived its files
                await version.configure(wanted.settings_over(version.configured))
        if eager and not protected and not self.unloaded:
            await self._start_default()

    def started(self, version: Version) -> None:
        if version is self._failed:
            self.error = self._failed = None
        if self.unloaded:
            version.stop()

    def close(self) -> None:
        self._switch({}, None)

    def _as_it_is(self, wanted: Wanted) -> Wanted:
        """While its folder is of no use, a model keeps its versions, and only stored settings change."""
        pinned = wanted.stored.get("default_version")
        current = self.default.number if self.default else None
        default = pinned if pinned in self.versions else current
        return replace(wanted, sources={n: v.source for n, v in self.versions.items()}, default=default)

    async def _successor(self, old: Version, new: Version) -> Version:
        """The new one if it loads."""
        if new is old or await self._starts(new):
            return new
        new.close()
        return old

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
            if self.error is None:
                self.error = f"Version {version.number} could not be loaded: {error.message}"
                self._failed = version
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
