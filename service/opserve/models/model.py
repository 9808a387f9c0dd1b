"""Holds one model name in the server: what is wanted of it, its versions, and which ones requests reach."""

import asyncio

from opserve.errors import NotFound, Unavailable
from opserve.inference.shadow import Comparison
from opserve.models.states import Mode, Routing, State
from opserve.models.version import Version
from opserve.models.wanted import Wanted
from opserve.settings import ModelSettings
from opserve.store.records import StoredVersion
from opserve.supervisor.supervisor import Loaded


class Model:
    """Only the reconciler changes one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.wanted: Wanted | None = None
        self.mode = Mode.ON_DEMAND
        self.offers: list[tuple[Version | StoredVersion, Loaded]] = []  # workers that a change has tried
        self.by_id: dict[int, Version] = {}  # also those that requests do not reach yet, or any more
        self.routing = Routing()
        self.versions: dict[int, Version] = {}  # that requests reach, by number
        self.default: Version | None = None
        self.reconciled = asyncio.Event()  # pulsed after each pass
        self.comparison: Comparison | None = None  # the latest of a shadow, which `Shadows` keeps

    @property
    def in_folder(self) -> bool:
        return self.wanted is not None and self.wanted.in_folder

    @property
    def unloaded(self) -> bool:
        return self.mode is Mode.UNLOADED

    @property
    def is_changing(self) -> bool:
        """Whether new settings, new files or a new default are still loading."""
        return any(
            version.state is State.RELOADING or (version.state is State.LOADING and id in self.routing.needed)
            for id, version in self.by_id.items()
        )

    @property
    def error(self) -> str | None:
        """Why it is not as wanted."""
        return self.routing.error

    @property
    def settings(self) -> ModelSettings:
        """Those of the default version."""
        if self.default:
            return self.default.settings
        return self.wanted.settings_over({}) if self.wanted else ModelSettings()

    def route(self, routing: Routing) -> None:
        self.routing = routing
        self.versions = {number: self.by_id[id] for number, id in routing.by_number.items()}
        self.default = None if routing.default is None else self.by_id[routing.default]

    def get(self, number: int | None) -> Version | None:
        return self.default if number is None else self.versions.get(number)

    def find(self, number: int | None) -> Version:
        if version := self.get(number):
            return version
        if number is None:
            raise Unavailable(f"Model {self.name!r} is not ready: {self.error}", code="not_ready")
        raise NotFound(
            f"Model {self.name!r} has no version {number}; its versions are {sorted(self.versions)}.",
            code="unknown_version",
        )
