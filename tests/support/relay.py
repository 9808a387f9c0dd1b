"""A network between a client and MinIO that records requests, and loses some."""

import contextlib
import socket
import socketserver
import threading


class Relay(socketserver.ThreadingTCPServer):
    """`fault(request_line)` may answer "request" or "reply", to lose that."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), RelayedConnection)
        self.upstream = ("127.0.0.1", port)
        self.requests = []
        self.fault = lambda line: None


class RelayedConnection(socketserver.BaseRequestHandler):
    lose = None

    def handle(self):
        with socket.create_connection(self.server.upstream) as upstream, contextlib.suppress(OSError):
            threading.Thread(target=self.pass_replies, args=[upstream], daemon=True).start()
            while data := self.request.recv(1 << 16):
                if (line := data.partition(b"\r\n")[0]).endswith(b" HTTP/1.1"):
                    self.server.requests.append(line.decode())
                    self.lose = self.server.fault(line.decode())
                if self.lose == "request":
                    return
                upstream.sendall(data)

    def pass_replies(self, upstream):
        with contextlib.suppress(OSError):
            while (data := upstream.recv(1 << 16)) and self.lose != "reply":
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)
