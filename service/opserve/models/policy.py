"""Decides what the server does next to a model's versions.

These are pure functions from what is wanted and what is running to actions. The reconciler carries the
actions out and asks again, until there are none.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opserve.errors import Unavailable
from opserve.models.routing import choose_routing, current_versions
from opserve.models.states import TAKES_REQUESTS, Mode, ModelStatus, Routing, State, VersionStatus
from opserve.models.wanted import Source, Wanted
from opserve.settings import ModelSettings

_STOPPABLE = (State.LOADING, *TAKES_REQUESTS)


@dataclass(frozen=True)
class Add:
    number: int
    source: Source


@dataclass(frozen=True)
class Configure:
    id: int
    settings: ModelSettings
    folder_settings: Mapping[str, Any]


@dataclass(frozen=True)
class Reroute:
    routing: Routing


@dataclass(frozen=True)
class Load:
    id: int


@dataclass(frozen=True)
class Stop:
    id: int


@dataclass(frozen=True)
class Remove:
    id: int


Action = Add | Configure | Reroute | Load | Stop | Remove


def next_actions(wanted: Wanted | None, model: ModelStatus, now: float, idle_seconds: float) -> list[Action]:
    """`wanted` is None for a model that should not exist."""
    if wanted and (preparations := list(_prepare(wanted, model))):
        return preparations
    routing = choose_routing(wanted, model) if wanted else Routing()
    needed = routing.needed
    actions: list[Action] = [Reroute(routing)] if routing != model.routing else []
    kept = needed | set(routing.by_number.values())
    for version in model.versions.values():
        is_spare = not (version.id in needed or version.id == routing.default or version.is_requested)
        is_spare &= version.number not in version.settings.rollout
        is_idle = not version.has_callers and version.last_used < now - idle_seconds
        was_default = version.id == model.routing.default
        if (
            version.id not in kept
            or model.mode is Mode.UNLOADED
            or (is_spare and (was_default or (is_idle and version.state is State.SERVING)))
        ):
            if version.state in _STOPPABLE:
                actions.append(Stop(version.id))
            elif version.id not in kept and version.state is not State.DRAINING:
                actions.append(Remove(version.id))
        elif _should_load(version, version.id in needed, now):
            actions.append(Load(version.id))
    return actions


def evictions(serving: Collection[VersionStatus], newest: int, limit: int) -> list[int]:
    """The least recently used versions beyond the limit, but never the one that has just loaded."""
    others = [version for version in serving if version.id != newest]
    others.sort(key=lambda version: (version.has_callers or version.is_requested, version.last_used))
    return [version.id for version in others[: max(0, len(serving) - limit)]]


def _prepare(wanted: Wanted, model: ModelStatus) -> Iterator[Action]:
    """Gives each wanted source a version, and each version its settings."""
    current = current_versions(wanted, model)
    if not wanted.error:
        yield from (Add(number, source) for number, source in wanted.sources.items() if number not in current)
    for version in model.versions.values():
        # A version that has outlived its files keeps the config and labels that came with them.
        is_current = current.get(version.number) is version and not wanted.error
        folder_settings = wanted.folder_settings if is_current else version.folder_settings
        settings = wanted.settings_over(folder_settings)
        if (settings, folder_settings) != (version.settings, version.folder_settings):
            yield Configure(version.id, settings, folder_settings)


def _should_load(version: VersionStatus, is_needed: bool, now: float) -> bool:
    settings, failure = version.settings, version.failure
    if version.state is State.SERVING:  # settings that have failed once are not tried again
        known = (version.worker_settings, version.tried_settings)
        return version.has_old_ops or not any(other and settings.same_worker(other) for other in known)
    if version.state in _STOPPABLE or not (is_needed or version.is_requested):
        return False
    if failure is None or version.tried_settings != settings:
        return True
    # A fault of the machine or the store may pass by itself. A fault of the model waits for a request.
    return now >= failure.retry_at and (version.is_requested or isinstance(failure.error, Unavailable))
