"""What Ray Serve adds to a request: one replica behind Ray's proxy, beside `opserve serve` on the same store.

    python benchmarks/ray_overhead.py

Needs root, wrk and .ci/deploy-tools. The model is one multiplication, so nearly all the time is overhead.
"""

import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from deploy.ray_cluster import RayCluster
from support.servers import Server
from support.versions import times

ROUNDS = 3
SCRIPT = """wrk.method = "POST"; wrk.body = '{"inputs": {"x": [[1, 2]]}}'"""


def rate(url, connections, script):
    load = ["wrk", "-t1", f"-c{connections}", "-d3s", "--timeout=60s", "-s", script, f"{url}/models/m/infer"]
    report = subprocess.run(load, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in report or "Socket errors" in report:
        sys.exit(f"Some requests failed:\n{report}")
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1])


def compare(urls, connections, script):
    rounds = [[rate(url, connections, script) for url in urls] for _ in range(ROUNDS + 1)]
    return map(statistics.median, zip(*rounds[1:], strict=True))  # the first round warms up


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        RayCluster(Path(folder)) as ray,
        Server(folder, "--threads", 1) as alone,
    ):
        alone.upload("m", times(10))
        ray.boot()
        ray.serve("opserve.ray_serve:app", f"store={alone.store}", "replicas=1")
        urls, script = (alone.url, "http://127.0.0.1:8000"), Path(folder, "post.lua")
        script.write_text(SCRIPT)
        direct, on_ray = compare(urls, 1, script)
        print(f"1 caller: {1e3 / direct:.2f} ms a request alone, {1e3 / on_ray:.2f} ms on Ray")
        direct, on_ray = compare(urls, 32, script)
        print(f"32 callers: {direct:,.0f} requests a second alone, {on_ray:,.0f} on Ray")


if __name__ == "__main__":
    main()
