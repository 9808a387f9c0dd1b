"""Says in the server what is wrong with a model's shadow or split."""

from collections.abc import Iterator

from opserve.errors import Problem
from opserve.models.model import Model
from opserve.models.signatures import signature_changes
from opserve.models.version import Version
from opserve.settings import ModelSettings


def rollout_warnings(model: Model) -> Iterator[Problem]:
    """The store refuses to delete a version that they name, but nothing stops a folder from losing one."""
    for number, setting in model.settings.rollout.items():
        if (version := model.get(number)) is None or version.failure:
            message = (
                f"The {setting} setting names version {number}, which is gone or does not load; change it."
            )
            yield Problem("warning", "rollout_broken", message)
    if model.default:
        yield from split_warnings(model, model.default, model.settings)


def split_warnings(model: Model, default: Version, settings: ModelSettings) -> Iterator[Problem]:
    """Callers write their requests for the default version, whichever answers them."""
    for number, weight in (settings.traffic or {}).items():
        version = model.get(int(number))
        if not (weight and version and version.info and default.info):
            continue
        if changes := signature_changes(default.signature, version.signature):
            message = (
                f"Version {number} has a share of the traffic, and differs from the default, "
                f"version {default.number}: {changes[0]}. Take it out of the traffic setting."
            )
            yield Problem("warning", "split_differs", message)
