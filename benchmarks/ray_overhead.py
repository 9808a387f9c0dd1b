"""What Ray Serve adds to a request: one replica behind Ray's proxy, beside `opserve serve` on the same store.

    python benchmarks/ray_overhead.py

Needs root, wrk and .ci/deploy-tools. The model is one multiplication, so nearly all the time is overhead.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from harness.load import wrk
from harness.models import floats
from harness.requests import Traffic, nested_lists
from harness.samples import medians, take_turns

# isort: split
from deploy.ray_cluster import RayCluster
from support.servers import Server
from support.versions import times

ROUNDS = SECONDS = 3
TRAFFIC = Traffic(nested_lists("m", {"x": floats(1, 2, seed=seed)["input"]}) for seed in range(4096))


def compare(urls, connections):
    sides = {url: partial(wrk, url, TRAFFIC, connections, SECONDS) for url in urls}
    take_turns(sides, 1)  # warms up
    samples = medians(sides, ROUNDS).values()
    if errors := sum(sample.errors for sample in samples):
        sys.exit(f"{errors} requests failed.")
    return [sample.rate for sample in samples]


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        RayCluster(Path(folder)) as ray,
        Server(folder, "--threads", 1) as alone,
    ):
        alone.upload("m", times(10))
        ray.boot()
        ray.serve("opserve.ray_serve:app", f"store={alone.store}", "replicas=1")
        urls = alone.url, "http://127.0.0.1:8000"
        direct, on_ray = compare(urls, 1)
        print(f"1 caller: {1e3 / direct:.2f} ms a request alone, {1e3 / on_ray:.2f} ms on Ray")
        direct, on_ray = compare(urls, 32)
        print(f"32 callers: {direct:,.0f} requests a second alone, {on_ray:,.0f} on Ray")


if __name__ == "__main__":
    main()
