"""Podman, with stand-ins made of Debian's packages for the public images, so that nothing is pulled."""

import contextlib
import json
import os

from deploy.namespaces import Namespaces
from deploy.remote import Remote
from support.servers import ROOT, require_program

# Images stay between runs, as a cache of layers, until `make clean`.
STORAGE = ROOT / "build/deploy/containers"
BASE_IMAGE = "localhost/debian-stand-in"
_SETTINGS = {
    "CONTAINERS_CONF": """
        [containers]
        default_ulimits = ["nofile=16384:16384", "nproc=4096:4096"]  # the default is above many hard limits
        log_driver = "k8s-file"
        [engine]
        runtime = "runc"  # crun refuses hybrid cgroups
        cgroup_manager = "cgroupfs"
        events_logger = "file"
        [network]
        network_backend = "netavark"
        network_config_dir = "/run/networks"
    """,
    "CONTAINERS_STORAGE_CONF": f"""
        [storage]
        driver = "overlay"
        graphroot = "{STORAGE}"
        runroot = "/run/containers"
    """,
}


class Podman(Namespaces):
    def __init__(self, folder, *, online=False):
        require_program("podman")
        self.folder = folder
        for variable, text in _SETTINGS.items():
            (folder / variable).write_text(text)
        files = {variable: str(folder / variable) for variable in _SETTINGS}
        super().__init__({"HOME": str(folder), **files}, online=online)

    def __call__(self, *arguments, **options):
        return self.run("podman", *arguments, **options).strip()

    def __exit__(self, *_):
        with contextlib.ExitStack() as stack:
            stack.callback(super().__exit__)
            self("rm", "--all", "--force", "--time", "0")
            self("volume", "rm", "--all", "--force")

    def inspect(self, name):
        return json.loads(self("inspect", name))[0]

    def serve(self, image, *options, command=(), port=8000, token=None):
        """Starts a container named `server`, confined as docs/deployment.md says."""
        confined = ["--read-only", "--read-only-tmpfs=false", "--tmpfs=/tmp:exec,mode=1777", "--cap-drop=ALL"]
        published = f"--publish=127.0.0.1:{port}:{port}"
        self(
            "run",
            "--detach",
            "--pull=never",
            "--name=server",
            published,
            *confined,
            *options,
            image,
            *command,
        )
        return Remote(port, token, lambda: self.run("sh", "-c", "podman logs server 2>&1"))

    def is_healthy(self, container):
        """Without systemd, Podman runs a health check only when asked."""
        with contextlib.suppress(AssertionError):
            return self("healthcheck", "run", container) == ""


class Builder(Podman):
    """Only builds reach the network."""

    def __init__(self, folder):
        super().__init__(folder, online=True)

    def build(self, tag, *arguments):
        flags = ["--pull-never", "--format", "docker", "--network", "host", *self._package_settings()]
        self("build", *flags, "--tag", tag, *arguments)
        return tag

    def make_base_image(self):
        """What debian:bookworm-slim holds, from this machine's apt sources."""
        if self("images", "--quiet", BASE_IMAGE):
            return
        archive, sources = self.folder / "base.tar", "/etc/apt/sources.list.d/debian.sources"
        self.run(require_program("mmdebstrap"), "--variant=minbase", "bookworm", archive, sources)
        self("import", "--change", "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin", archive, BASE_IMAGE)
        archive.unlink()

    def make_stand_in(self, tag, package, last_step="true"):
        """Like the real images of HAProxy and Prometheus, it has the program on PATH and is not root."""
        (self.folder / "stand-in").mkdir(exist_ok=True)
        (self.folder / "stand-in/Dockerfile").write_text(
            f"FROM {BASE_IMAGE}\n"
            f"RUN apt-get update && apt-get install -y --no-install-recommends {package} && {last_step}\n"
            "USER nobody\n"
        )
        self.build(tag, self.folder / "stand-in")

    def _package_settings(self):
        """Lends the build this machine's index and certificates for pip."""
        lines, mounts = ["[global]", "timeout = 180"], []
        if index := os.environ.get("PIP_INDEX_URL"):
            lines.append(f"index-url = {index}")
        if certificates := os.environ.get("PIP_CERT"):
            lines.append("cert = /run/certificates.pem")
            mounts.append(f"--volume={certificates}:/run/certificates.pem:ro")
        (self.folder / "pip.conf").write_text("\n".join(lines))
        return [*mounts, f"--volume={self.folder}/pip.conf:/etc/pip.conf:ro"]
