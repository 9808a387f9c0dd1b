"""A receiver of OTLP on loopback, over HTTP and over gRPC, which reads the protocol's own messages."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from support.servers import wait_for


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.resource, self.calls = [], {}, 0
        self.is_answering = threading.Event()
        self.is_answering.set()

    def Export(self, request, context=None):
        self.calls += 1
        self.is_answering.wait()
        for group in request.resource_spans:
            self.resource = attributes(group.resource)
            self.spans += [span for scope in group.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """Waits for its spans, which come together."""
        return wait_for(lambda: [span for span in self.spans if span.trace_id.hex() == trace_id])


@contextlib.contextmanager
def collecting():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

        def log_message(self, *_):
            pass

    over_grpc = grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, over_grpc)
    collector.grpc_url = f"http://127.0.0.1:{over_grpc.add_insecure_port('127.0.0.1:0')}"
    over_grpc.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as over_http:
        collector.url = f"http://127.0.0.1:{over_http.server_port}"
        threading.Thread(target=over_http.serve_forever, args=(0.02,)).start()
        try:
            yield collector
        finally:
            collector.is_answering.set()
            over_http.shutdown()
            over_grpc.stop(None)
