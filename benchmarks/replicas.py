"""What sharing a store of 1,000 models costs a replica: its start, its idle CPU, and the delay of a change.

    python benchmarks/replicas.py

Needs minio. The store is a folder, and then a bucket on loopback.
"""

import os
import random
import sys
import tempfile
import time
from pathlib import Path

from harness.processes import busy_cores
from harness.servers import fill_store
from harness.targets import Figure, show
from support.minio import Minio
from support.servers import Server, wait_for
from support.versions import ask, times

MODELS = 1000
ROUNDS = 4
IDLE_SECONDS = 60  # so that it includes the full listing, which comes once a minute


def delays(writer, replica):
    """From the writer's reply until the replica behaves accordingly."""

    def delay(seen):
        began = time.monotonic()
        wait_for(seen)
        took = time.monotonic() - began
        time.sleep(random.random())  # or every change would come just after a poll
        return took

    def configure(**settings):
        writer.http.patch("/models/m/settings", json=settings).raise_for_status()

    first = writer.upload("m", times(2))["version"]
    yield delay(lambda: ask(replica, "m") == (first, 2))
    writer.upload("m", times(3))
    yield delay(lambda: ask(replica, "m") == (first + 1, 3))
    configure(default_version=first)
    yield delay(lambda: ask(replica, "m") == (first, 2))
    configure(max_queue=7)
    yield delay(lambda: replica.describe("m")["settings"]["max_queue"] == 7)
    writer.http.delete("/models/m").raise_for_status()
    yield delay(lambda: ask(replica, "m") == 404)


def measure(kind, location, folder):
    with Server(folder, "--store", location, "--max-loaded", 4) as writer:
        writer.upload("m", times(1))
        fill_store(writer, times(1).SerializeToString(), range(1, MODELS))
        began = time.monotonic()
        with Server(folder, "--store", location) as replica:
            start = time.monotonic() - began
            slowest = max(delay for _ in range(ROUNDS) for delay in delays(writer, replica))
            idle = 100 * busy_cores(replica.process.pid, IDLE_SECONDS)
    yield Figure(f"{kind}: slowest change", slowest, "under", 3, "s", f"ready in {start:.1f} s")
    yield Figure(f"{kind}: idle CPU", idle, "under", 2, "%")


def main():
    with tempfile.TemporaryDirectory() as folder, Minio(Path(folder, "minio")) as minio:
        os.environ.update(minio.env)
        stores = {"folder": f"{folder}/store", "bucket": minio.url}
        return show(figure for kind in stores for figure in measure(kind, stores[kind], Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
