"""Run by Ray's Python. Starts two nodes, and kills the second when it reads a line."""

import contextlib
import sys

from ray.cluster_utils import Cluster

# isort: split
import psutil  # Ray brings its own

# Without a count of TPUs, Ray asks a metadata service for it.
NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "resources": {"TPU": 0}, "temp_dir": "/run/ray"}

cluster = Cluster()
cluster.add_node(**NODE, include_dashboard=False, gcs_server_port=6379)
second = cluster.add_node(**NODE)
print("started", flush=True)
for _ in sys.stdin:
    (raylet,) = second.all_processes["raylet"]
    orphans = psutil.Process(raylet.process.pid).children(recursive=True)
    cluster.remove_node(second, allow_graceful=False)
    for orphan in orphans:  # a replica would go on answering for a while, as on no dead machine
        with contextlib.suppress(psutil.NoSuchProcess):
            orphan.kill()
    print("killed", flush=True)
