"""Imports an optional package, or says how to install it. Runs in a worker, when an op needs the package."""

import importlib
from typing import Any

from opserve_ops.declarations import OpError


def import_extra(module: str, extra: str, user: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OpError(
            f"{user} needs opserve's '{extra}' extra; run `pip install '.[{extra}]'` in its checkout."
        ) from error
