"""Saves memory in the server by keeping FastAPI and uvicorn from importing modules that it never uses.

This is safe only under `opserve serve`, whose process runs none of the user's code. A Ray replica may run
code that needs those modules.
"""

import importlib
import sys
from types import ModuleType
from typing import Any


def skip_unused_imports() -> None:
    """Call it before FastAPI and uvicorn are imported. Each of the two saves about 1.5 MB."""
    # FastAPI imports this only to refuse models of that version, and carries on if it is absent.
    sys.modules.setdefault("pydantic.v1", None)  # type: ignore[arg-type]
    sys.modules.setdefault("uvicorn.main", _UvicornMain("uvicorn.main"))


class _UvicornMain(ModuleType):
    """uvicorn imports `Server` by way of its own command line, which brings click and multiprocessing."""

    main = run = None

    def __getattr__(self, name: str) -> Any:
        if name != "Server":
            raise AttributeError(name)
        return importlib.import_module("uvicorn.server").Server
