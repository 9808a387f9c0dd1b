"""Chooses the versions that a model's requests reach. It is the part of the server's policy that avoids gaps.

Whatever is serving is replaced only by something that has loaded.
"""

from opserve.models.states import TAKES_REQUESTS, Mode, ModelStatus, Routes, VersionStatus
from opserve.models.wanted import Wanted

_ByNumber = dict[int, VersionStatus]


def current_versions(wanted: Wanted, model: ModelStatus) -> _ByNumber:
    """The versions that have the wanted files. While a folder is of no use, its model keeps what it has."""
    if wanted.error:
        return {number: model.versions[id] for number, id in model.routes.by_number.items()}
    return {
        version.number: version
        for version in model.versions.values()
        if wanted.sources.get(version.number) == version.source and not version.is_stale
    }


def choose_routes(wanted: Wanted, model: ModelStatus) -> tuple[Routes, set[int]]:
    """The routes for now, and the ids of the versions that should be loaded without being asked for."""
    current = current_versions(wanted, model)
    previous = None if model.routes.default is None else model.versions[model.routes.default]
    number = _wanted_default(wanted, current, previous)
    preferred = None if number is None else current.get(number)
    protected = previous if previous and _is_protected(previous, preferred, wanted, model.mode) else None

    chosen, awaited = dict(current), []
    for number, id in model.routes.by_number.items():
        old, new = model.versions[id], current.get(number)
        if new and new is not old and not _serves(new) and (_serves(old) or old is protected):
            chosen[number] = old
            awaited.append(new)

    default = preferred and chosen[preferred.number]
    if preferred and protected and preferred is not protected and not _serves(preferred):
        default = chosen.setdefault(protected.number, protected)
        awaited.append(preferred)
    elif preferred and default is preferred and wanted.in_folder and _has_never_loaded(preferred):
        lower = (chosen[number] for number in sorted(chosen, reverse=True) if number < preferred.number)
        default = next((version for version in lower if not version.failure), preferred)
        awaited.append(preferred)

    failed = next((version for version in (*awaited, default) if version and version.failure), None)
    error = wanted.error or (_explain(failed, chosen[failed.number]) if failed else None)
    by_number = {number: version.id for number, version in chosen.items()}
    routes = Routes(by_number, default.id if default else None, error)
    if default and model.mode is Mode.RESIDENT:
        awaited.append(default)
    return routes, {version.id for version in awaited}


def _wanted_default(wanted: Wanted, current: _ByNumber, previous: VersionStatus | None) -> int | None:
    if not wanted.error:
        return wanted.default
    pinned: int | None = wanted.stored.get("default_version")
    if pinned in current:
        return pinned
    return previous.number if previous else None


def _is_protected(
    previous: VersionStatus, preferred: VersionStatus | None, wanted: Wanted, mode: Mode
) -> bool:
    """Whether the default stays until another has loaded. It outlives a folder's files, but no deletion."""
    if mode is Mode.UNLOADED or previous.failure:
        return False
    if wanted.in_folder:
        return previous.has_loaded
    is_stored = wanted.sources.get(previous.number) == previous.source
    return is_stored and (_serves(previous) or bool(preferred and preferred.failure))


def _serves(version: VersionStatus) -> bool:
    return version.state in TAKES_REQUESTS


def _has_never_loaded(version: VersionStatus) -> bool:
    return version.failure is not None and not version.has_loaded


def _explain(failed: VersionStatus, in_its_place: VersionStatus) -> str:
    assert failed.failure
    reason = failed.failure.error.message
    if in_its_place.is_stale and in_its_place.source == failed.source:
        return (
            f"Version {failed.number} is stale: a model that it inlines has changed, "
            f"and it could not be built again. {reason}"
        )
    return f"Version {failed.number} could not be loaded: {reason}"
