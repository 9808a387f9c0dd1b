"""Imports an optional package, or says how to install it. Every process uses it."""

import importlib
from typing import Any

from opserve.errors import BadRequest


def need(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        message = (
            f"{purpose} needs opserve's '{extra}' extra; run `pip install '.[{extra}]'` in its checkout."
        )
        raise BadRequest(message, code="missing_extra") from None
