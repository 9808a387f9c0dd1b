"""Checks that a third-party library of ops works with this runtime, by loading it in a child process.

Every session gets the library, so one that fails would break every model, and one that was built for a
newer runtime usually crashes. The fork server starts the child, or the user's process for `load`.
"""

import os
import re
import subprocess
import sys

import onnx.parser
import onnxruntime

from opserve_ops.declarations import OpError

_MODEL = '<ir_version: 10, opset_import: ["": 21]> trial (float x) => (float y) { y = Identity(x) }'


def try_library(path: str, shown: str) -> None:
    """`shown` is the path that the user knows it by."""
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
    trial = subprocess.run(
        [sys.executable, "-P", "-m", __name__, path], env=environment, capture_output=True, errors="replace"
    )
    if trial.returncode == 0:
        return
    runtime = f"ONNX Runtime {onnxruntime.__version__}"
    if re.search(r"requested API version|Unsupported version", trial.stderr):
        raise OpError(
            f"{shown} was built for a newer runtime than {runtime}; upgrade onnxruntime or rebuild it."
        )
    reason = trial.stderr.strip().rpartition("\n")[2] or "it crashed"
    raise OpError(f"{shown} cannot register its ops with {runtime}: {reason}")


if __name__ == "__main__":
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(sys.argv[1])
    onnxruntime.InferenceSession(onnx.parser.parse_model(_MODEL).SerializeToString(), options)
