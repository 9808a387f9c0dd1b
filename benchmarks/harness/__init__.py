"""What the benchmarks share. Importing it turns telemetry off and makes tests/support importable."""

import os
import resource
import signal
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

sys.path.insert(0, str(ROOT / "tests"))
os.environ.update(
    ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", OTEL_SDK_DISABLED="true", DO_NOT_TRACK="1"
)

# The load generators inherit this limit, and an overload takes more than the usual 1,024 connections.
_, _most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (_most_files, _most_files))

# Unwinding stops the servers that a benchmark has started.
signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
