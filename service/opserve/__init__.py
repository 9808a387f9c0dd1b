"""An ONNX inference server, its client and its graph builder. `__all__` is the whole Python interface."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from opserve.errors import (
    BadRequest,
    Conflict,
    DeadlineExceeded,
    Forbidden,
    InvalidModel,
    NotFound,
    OpserveError,
    Problem,
    TooLarge,
    Unauthorized,
    Unavailable,
    WorkerDied,
)

if TYPE_CHECKING:
    from opserve.client import Client
    from opserve.graph.builder.graph import Graph
    from opserve.graph.builder.references import Ref

__all__ = [
    "BadRequest",
    "Client",
    "Conflict",
    "DeadlineExceeded",
    "Forbidden",
    "Graph",
    "InvalidModel",
    "NotFound",
    "OpserveError",
    "Problem",
    "Ref",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "WorkerDied",
]

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use: the server's process needs neither httpx nor onnx.
_LAZY = {
    "Client": "opserve.client",
    "Graph": "opserve.graph.builder.graph",
    "Ref": "opserve.graph.builder.references",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'opserve' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
