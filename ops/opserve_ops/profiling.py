"""Turns on the profiler for one run of a session, through the runtime's C interface. Runs in a worker."""

import onnxruntime

from opserve_ops import _bridge
from opserve_ops.declarations import OpError


def profile_run(run_options: onnxruntime.RunOptions, prefix: str) -> None:
    """Makes each run with `run_options` write a trace to `<prefix>_<time>.json`.

    The time counts milliseconds, so give each run a prefix of its own.
    """
    try:
        _bridge.enable_profiling(run_options, prefix)
    except RuntimeError as error:
        raise OpError(
            f"This ONNX Runtime cannot profile single runs ({error}); timings need an official "
            f"build of 1.32 or later."
        ) from error
