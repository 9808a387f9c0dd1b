"""A server that something else has started."""

import contextlib

import httpx

from support.servers import Server, wait_for

TOKEN = "a-token-for-tests"


class Remote(Server):
    """It has Server's requests. `read_log` tells why it did not become ready."""

    def __init__(self, port, token=None, read_log=str, host="127.0.0.1"):
        self.url = f"http://{host}:{port}"
        headers = {"authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120)
        try:
            wait_for(self.is_ready, 180)
        except AssertionError as error:
            error.add_note(read_log()[-6000:])
            raise

    def is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/v2/health/ready", timeout=5).status_code == 200

    def replica(self, model):
        """The one that answered."""
        return self.http.get(f"/models/{model}/timings").json()["replica"]
