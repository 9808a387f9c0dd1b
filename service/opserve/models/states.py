"""Names the states of a version, and the facts from which the server decides what to do next."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from opserve.errors import OpserveError
from opserve.models.wanted import Source
from opserve.settings import ModelSettings


class State(Enum):
    IDLE = auto()  # it has no worker, and gets one when it is asked for
    LOADING = auto()
    SERVING = auto()
    RELOADING = auto()  # it serves, while a worker with new settings or ops loads
    DRAINING = auto()  # its worker answers the requests that it has, and takes no more
    FAILED = auto()  # its last load failed, or its worker could not be restarted
    REMOVED = auto()


NEXT_STATES = {
    State.IDLE: {State.LOADING, State.SERVING, State.REMOVED},
    State.LOADING: {State.SERVING, State.FAILED, State.DRAINING},
    State.SERVING: {State.SERVING, State.RELOADING, State.DRAINING, State.FAILED},
    State.RELOADING: {State.SERVING, State.DRAINING, State.FAILED},
    State.DRAINING: {State.IDLE, State.FAILED, State.LOADING, State.SERVING},
    State.FAILED: {State.LOADING, State.SERVING, State.REMOVED},
    State.REMOVED: set(),
}
TAKES_REQUESTS = (State.SERVING, State.RELOADING)


class Mode(Enum):
    """How this server holds a model. Replicas that share a store may differ in it."""

    ON_DEMAND = auto()
    RESIDENT = auto()  # its default version is kept loaded, until it has to make room for others
    UNLOADED = auto()  # through Triton's repository extension; no version of it runs


@dataclass(frozen=True)
class Failure:
    error: OpserveError
    retry_at: float
    count: int = 1  # of failures in a row


@dataclass(frozen=True)
class VersionStatus:
    """One version at one moment. While a folder's files are being replaced, two have the same number."""

    id: int
    number: int
    source: Source
    settings: ModelSettings
    folder_settings: Mapping[str, Any]  # the settings that its folder gave, when it last held these files
    state: State = State.IDLE
    failure: Failure | None = None  # kept until a load succeeds
    tried_settings: ModelSettings | None = None  # of its last load
    worker_settings: ModelSettings | None = None
    has_loaded: bool = False
    is_stale: bool = False  # it was built from a spec, and a model that it inlines has changed
    has_old_ops: bool = False  # its worker started before the ops were reloaded
    is_requested: bool = False  # a request is waiting for it to load
    has_callers: bool = False
    last_used: float = -math.inf


@dataclass(frozen=True)
class Routing:
    """Which versions requests reach, by their ids."""

    by_number: Mapping[int, int] = field(default_factory=dict)
    default: int | None = None
    error: str | None = None  # why they are not the wanted ones
    needed: frozenset[int] = frozenset()  # to be loaded, though no request may have asked for them


@dataclass(frozen=True)
class ModelStatus:
    versions: Mapping[int, VersionStatus]  # by id, oldest first
    routing: Routing
    mode: Mode
