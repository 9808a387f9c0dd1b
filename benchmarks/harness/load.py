"""Closed-loop load from wrk."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from harness.requests import TIMEOUT_SECONDS, Traffic, new_id
from harness.samples import Sample


def wrk(url: str, traffic: Traffic, connections: int, seconds: int) -> Sample:
    """Each connection sends the next request as soon as it has the reply to its last."""
    if not shutil.which("wrk"):
        sys.exit("wrk is not installed. On Debian or Ubuntu: apt-get install wrk")
    load = ["-t1", f"-c{connections}", f"-d{seconds}s", f"--timeout={TIMEOUT_SECONDS}s"]
    command = ["wrk", *load, "-s", Path(__file__).with_suffix(".lua"), url, "--", traffic.path, new_id()[:16]]
    report = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return Sample(**json.loads(report.splitlines()[-1]))
