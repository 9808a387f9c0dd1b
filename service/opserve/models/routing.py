"""Chooses the versions that a model's requests reach. It is the part of the server's policy that avoids gaps.

Whatever is serving is replaced only by something that has loaded.
"""

from opserve.models.states import TAKES_REQUESTS, Mode, ModelStatus, Routing, VersionStatus
from opserve.models.wanted import Wanted

_ByNumber = dict[int, VersionStatus]


def current_versions(wanted: Wanted, model: ModelStatus) -> _ByNumber:
    """The versions that have the wanted files. While a folder is of no use, its model keeps what it has."""
    if wanted.error:
        return {number: model.versions[id] for number, id in model.routing.by_number.items()}
    return {
        version.number: version
        for version in model.versions.values()
        if wanted.sources.get(version.number) == version.source and not version.is_stale
    }


def choose_routing(wanted: Wanted, model: ModelStatus) -> Routing:
    current = current_versions(wanted, model)
    previous = None if model.routing.default is None else model.versions[model.routing.default]
    number = _wanted_default(wanted, current, previous)
    preferred = None if number is None else current.get(number)  # the default, if all goes well
    protected = previous if previous and _is_protected(previous, preferred, wanted, model.mode) else None

    # A number whose files have changed keeps its old version until the new one has loaded.
    chosen, needed = dict(current), []
    for number, id in model.routing.by_number.items():
        old, new = model.versions[id], current.get(number)
        if new is None or new is old or _serves(new):
            continue
        if _serves(old) or old is protected or (wanted.in_folder and old.has_loaded and new.failure):
            chosen[number] = old
            needed.append(new)

    default = preferred and chosen[preferred.number]
    if preferred and protected and preferred is not protected and not _serves(preferred):
        # The old default stays until the new one has loaded.
        default = chosen.setdefault(protected.number, protected)
        needed.append(preferred)
    elif preferred and default is preferred and wanted.in_folder and _has_never_loaded(preferred):
        # A folder's newest version is broken and there is no old default, so a lower version stands in.
        lower = (chosen[number] for number in sorted(chosen, reverse=True) if number < preferred.number)
        default = next((version for version in lower if not version.failure), preferred)
        needed.append(preferred)

    failed = next((version for version in (*needed, default) if version and version.failure), None)
    if default and model.mode is Mode.RESIDENT:
        needed.append(default)
    return Routing(
        {number: version.id for number, version in chosen.items()},
        default.id if default else None,
        wanted.error or (_explain(failed, chosen[failed.number]) if failed else None),
        frozenset(version.id for version in needed),
    )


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
    """Whether the default stays until another version has loaded."""
    if mode is Mode.UNLOADED:
        return False
    if wanted.in_folder:  # even if its files are gone: the server's copy may be the only one that works
        return previous.has_loaded
    if previous.failure or wanted.sources.get(previous.number) != previous.source:  # broken, or deleted
        return False
    return _serves(previous) or bool(preferred and preferred.failure)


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
