"""Run by Ray's Python. Starts two nodes, and kills the second when it reads a line."""

import sys

from ray.cluster_utils import Cluster

# Without a count of TPUs, Ray asks a metadata service for it.
NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "resources": {"TPU": 0}, "temp_dir": "/run/ray"}

cluster = Cluster()
cluster.add_node(**NODE, include_dashboard=False, gcs_server_port=6379)
second = cluster.add_node(**NODE)
print("started", flush=True)
for _ in sys.stdin:
    cluster.remove_node(second, allow_graceful=False)
    print("killed", flush=True)
