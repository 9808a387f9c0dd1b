"""HTTP by hand, for what no client library would send, and for requests that must arrive together."""

import contextlib
import http.client
import json
import socket
from typing import NamedTuple


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


def request_bytes(path, body=b"", method="POST", version="1.1", **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    fields = {"host": "127.0.0.1", "content_length": len(body), **headers}
    lines = "".join(f"{k.replace('_', '-')}: {v}\r\n" for k, v in fields.items() if v is not None)
    return f"{method} {path} HTTP/{version}\r\n{lines}\r\n".encode() + body


class Connection:
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._file = self.socket.makefile("rb")

    def send(self, data):
        self.socket.sendall(data)
        return self

    def reply(self):
        status = int(self._file.readline().split()[1])
        headers = http.client.parse_headers(self._file)
        return Reply(status, headers, self._file.read(int(headers.get("content-length", 0))))

    def is_closed(self):
        """Waits for the server to close it."""
        with contextlib.suppress(ConnectionError):
            return self._file.read(1) == b""
        return True

    def close(self):
        self._file.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def together(server, path, bodies, **headers):
    """Sends each body on a connection of its own before it reads any reply."""
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(Connection(server)) for _ in bodies]
        for connection, body in zip(connections, bodies, strict=True):
            connection.send(request_bytes(path, body, **headers))
        return [connection.reply() for connection in connections]
