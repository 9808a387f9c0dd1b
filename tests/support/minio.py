"""A real MinIO on loopback, with one bucket."""

import os
import socket
import subprocess
from pathlib import Path

import httpx
from obstore.store import S3Store

from support.servers import require_program, wait_for

BUCKET = "models"
_USER, _PASSWORD = "opserve-test", "opserve-test-password"


class Minio:
    """`env` points a client at it, with keys, so that the client asks no metadata service for any."""

    def __init__(self, folder):
        self._program = require_program("minio")
        self._folder = Path(folder)
        (self._folder / "data" / BUCKET).mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.url = f"s3://{BUCKET}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": _USER,
            "AWS_SECRET_ACCESS_KEY": _PASSWORD,
            "AWS_REGION": "us-east-1",
        }
        self.start()

    def start(self):
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": _USER,
            "MINIO_ROOT_PASSWORD": _PASSWORD,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
        }
        command = [self._program, "server", "--address", f"127.0.0.1:{self.port}", self._folder / "data"]
        with (self._folder / "minio.log").open("ab") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        wait_for(self._is_ready)

    def _is_ready(self):
        assert self.process.poll() is None, (self._folder / "minio.log").read_text()
        try:
            return httpx.get(f"{self.endpoint}/minio/health/cluster").status_code == 200
        except httpx.TransportError:
            return False

    def objects(self, prefix):
        """An obstore client, to look behind opserve's back."""
        keys = {"access_key_id": _USER, "secret_access_key": _PASSWORD}
        return S3Store(
            BUCKET, prefix=prefix, endpoint=self.endpoint, client_options={"allow_http": True}, **keys
        )

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
