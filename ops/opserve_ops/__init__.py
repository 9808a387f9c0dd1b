"""Custom ONNX operators, written in C++, Python or OpenCL, and the one registry that lists them.

The fork server loads the ops and workers run them. The user's process imports this package to declare ops
and to use them in the builder. The server reads only `datatypes`.
"""

import os
import warnings

from opserve_ops.compiled import library_path
from opserve_ops.python_ops import op

__all__ = ["library_path", "load", "op"]


def load(*sources: str | os.PathLike[str]) -> None:
    """Makes the ops of `sources`, as for `--ops`, and of entry points known to each new `opserve.Graph`."""
    from opserve_ops.registry import load_sources  # it imports onnx and the runtime

    for warning in load_sources([os.fspath(source) for source in sources]):
        warnings.warn(warning, stacklevel=2)
