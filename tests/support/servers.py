"""Real opserve processes on loopback."""

import itertools
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

OPSERVE = str(Path(sys.executable).with_name("opserve"))
ROOT = Path(__file__).resolve().parents[2]
_numbers = itertools.count()

# .ci/deploy-tools installs there.
os.environ["PATH"] = f"{ROOT}/build/deploy/tools/bin{os.pathsep}{os.environ['PATH']}"


def wait_for(condition, seconds=60):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_program(name):
    path = shutil.which(name)
    if path is None:
        skip_outside_ci(f"{name} is not installed")
    return path


def run_cli(*arguments, **options):
    return subprocess.run([OPSERVE, *map(str, arguments)], capture_output=True, text=True, **options)


class Server:
    """`opserve serve` on a free port, with its store under `folder`. `http` is a client for it."""

    def __init__(self, folder, *flags, env=None, wait=True, prefix=()):
        self.store = Path(folder, "store")
        self.log_file = Path(folder, f"server-{next(_numbers)}.log")
        environment = {**os.environ, "OPSERVE_STORE": str(self.store), **(env or {})}
        command = [*prefix, OPSERVE, "serve", "--port", "0", *map(str, flags)]
        with self.log_file.open("wb") as log:
            self.process = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)
        try:
            self._connect(wait)
        except BaseException:
            self.process.kill()
            raise

    def _connect(self, wait):
        self.port = int(wait_for(self._announced_port))
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.address}"
        self.http = httpx.Client(base_url=self.url, timeout=120, limits=httpx.Limits(keepalive_expiry=2))
        if wait:
            wait_for(lambda: self.http.get("/v2/health/ready").status_code == 200)

    def _announced_port(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"Serving on http://\S+:(\d+)", self.log)
        return found and found[1]

    @property
    def grpc_address(self):
        """Of one that was given --grpc-port."""
        return "127.0.0.1:" + re.search(r"Serving gRPC on \S+:(\d+)", self.log)[1]

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def processes(self):
        """Everything that the server has started."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def workers(self):
        everything, fork_servers = self.processes(), psutil.Process(self.process.pid).children()
        return [process for process in everything if process not in fork_servers]

    def upload(self, name, model, **settings):
        """Serves a ModelProto, its bytes or a spec (a dict), and returns the reply's body."""
        if isinstance(model, dict):
            reply = self.http.put(f"/models/{name}/spec", json=model)
        else:
            content = model if isinstance(model, bytes) else model.SerializeToString()
            reply = self.http.put(f"/models/{name}", content=content)
        assert reply.status_code in (200, 201), reply.text
        if settings:
            reply = self.http.patch(f"/models/{name}/settings", json=settings)
            assert reply.status_code == 200, reply.text
        return reply.json()

    def post(self, name, inputs, **query):
        return self.http.post(f"/models/{name}/infer", json={"inputs": inputs}, params=query)

    def infer(self, name, inputs, **query):
        reply = self.post(name, inputs, **query)
        assert reply.status_code == 200, reply.text
        return reply.json()["outputs"]

    def describe(self, name):
        return self.http.get(f"/models/{name}").json()

    def stop(self):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
