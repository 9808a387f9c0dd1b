"""A model whose run can be held up, so that a test decides what is queued together."""

import contextlib
import json
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from support.models import parse
from support.raw_http import Connection, request_bytes
from support.servers import wait_for

FAULTY_OPS = Path(__file__).with_name("faulty_ops.py")
ABORT, RAISE, HANG, HOLD = 1e6, 2e6, 3e6, 4e6  # as in that file


def obedient(op="Obey"):
    return parse(f"(float[N, 1] x) => (float[N, 1] y) {{ y = user.{op}(x) }}")


def ask(server, name, value, query=""):
    """Sends a request of one row, and gives the connection that its reply will come on."""
    body = json.dumps({"inputs": {"x": [[value]]}}).encode()
    return Connection(server).send(request_bytes(f"/models/{name}/infer?{query}", body))


def answer(connection):
    """The one value of the reply, or else its status."""
    with connection:
        reply = connection.reply()
    return reply.json()["outputs"]["y"][0][0] if reply.status == 200 else reply.status


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def wait_for_queue(server, name, depth):
    wait_for(lambda: metric(server, "opserve_queue_depth", model=name) == depth)


@contextlib.contextmanager
def held(server, name):
    """While this lasts, one run of the model does not end."""
    holding, go = server.store.parent / "holding", server.store.parent / "go"
    for file in (holding, go):
        file.unlink(missing_ok=True)
    connection = ask(server, name, HOLD)
    wait_for(holding.exists)
    try:
        yield connection
    finally:
        go.touch()
    assert answer(connection) == 2 * HOLD
