"""A Ray cluster of two nodes, on a network that has only loopback."""

import subprocess

from deploy.namespaces import Namespaces
from deploy.remote import TOKEN
from support.servers import ROOT, require_program

_BIN = ROOT / "build/deploy/ray/bin"
# Ray contacts outside addresses unless it has all of these, and an empty ray_bootstrap_config.yaml.
_NO_CONTACT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class RayCluster(Namespaces):
    def __init__(self, folder):
        self._log = folder / "ray.log"
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        own = {"HOME": str(folder), "TMPDIR": str(folder), "RAY_TMPDIR": "/run", "OPSERVE_ADMIN_TOKEN": TOKEN}
        spread = {"RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0"}  # or light traffic stays on one node
        fair = {"RAY_worker_niceness": "0"}  # or a busy machine starves the replicas
        super().__init__(own | spread | fair | _NO_CONTACT)

    def boot(self):
        command = require_program(_BIN / "python"), "-P", "tests/deploy/ray_nodes.py"
        self._nodes = self.start(*command, log=self._log, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._expect(b"started\n")

    def serve(self, *arguments):
        # Both nodes have one address here, so only one of them can have a proxy.
        self.run(_BIN / "serve", "start", "--address=127.0.0.1:6379", "--proxy-location=HeadOnly")
        self.run(_BIN / "serve", "run", "--address=127.0.0.1:6379", "--non-blocking", *arguments)

    def kill_second_node(self):
        self._nodes.stdin.write(b"\n")
        self._nodes.stdin.flush()
        self._expect(b"killed\n")

    def _expect(self, line):
        assert line in self._nodes.stdout, self._log.read_text()
