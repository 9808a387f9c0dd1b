"""What RFC 9110 asks of every server: Date, HEAD and Allow."""

import http.client
import re
import time
from email.utils import parsedate_to_datetime

from opserve.http.app import ROUTERS
from support.holding import held, obedient
from support.raw_http import Connection, Reply, request_bytes
from support.servers import wait_for
from support.versions import times

ROW = {"inputs": {"x": [[1, 2]]}}
NAMES = {
    "/ops/{name}": "/ops/Relu",
    "{name:path}": "index.html",
    "{path:path}": "model.onnx",
    "{version}": "1",
}


class HeadConnection(Connection):
    def head(self):
        return Reply(int(self._file.readline().split()[1]), http.client.parse_headers(self._file), b"")


def date_of(reply):
    (date,) = reply.headers.get_all("date")
    assert re.fullmatch(r"\w{3}, \d\d \w{3} \d{4} \d\d:\d\d:\d\d GMT", date)
    return parsedate_to_datetime(date).timestamp()


def paths(method):
    for route in (route for router in ROUTERS for route in router.routes if method in route.methods):
        path = route.path
        for pattern, value in NAMES.items():
            path = path.replace(pattern, value)
        yield re.sub(r"\{.*?\}", "headed", path)


def test_every_kind_of_reply_has_a_date(either):
    either.upload("dated", times(2))
    for request, status in (
        (request_bytes("/models/dated/infer", ROW), 200),
        (request_bytes("/v1/models/dated:predict", {"instances": [[1, 2]] * 100_000}), 200),
        (request_bytes("/models/dated/infer", b"{"), 400),
        (request_bytes("/models/absent/infer", ROW), 404),
        (request_bytes("/models/dated/infer", ROW, origin="http://other.test"), 403),
        (request_bytes("/models/dated/infer", ROW, padding="a" * 70_000), 413),
        (request_bytes("/models", method="GET"), 200),
        (b"\x16\x03\x01 hello", 400),
    ):
        with Connection(either) as connection:
            reply = connection.send(request).reply()
        assert reply.status == status
        assert abs(date_of(reply) - time.time()) < 30


def test_the_date_is_that_of_the_reply_not_of_the_request(faulty):
    faulty.upload("late", obedient(), instances=1)
    live = request_bytes("/", method="GET")
    with (
        Connection(faulty) as direct,
        Connection(faulty) as through_asgi,
        Connection(faulty) as through_another,
    ):
        with held(faulty, "late"):
            for connection, wish in ((direct, "keep-alive"), (through_asgi, "close")):
                connection.send(
                    request_bytes("/models/late/infer", {"inputs": {"x": [[1]]}}, connection=wish)
                )
            asked = time.time()
            wait_for(lambda: date_of(through_another.send(live).reply()) > asked + 1)
        assert min(date_of(direct.reply()), date_of(through_asgi.reply())) > asked + 1


def test_head_is_get_without_the_body_on_every_route(server):
    server.upload("headed", times(2))
    walked = [*paths("GET"), "/openapi.json", "/models/absent", "/nowhere", "/models/headed/infer"]
    assert len(walked) > 40
    statuses = set()
    with HeadConnection(server) as connection:  # on one connection, a stray body would spoil the next reply
        for path in walked:
            head = connection.send(request_bytes(path, method="HEAD")).head()
            full = connection.send(request_bytes(path, method="GET")).reply()
            assert (head.status, head.headers.keys()) == (full.status, full.headers.keys()), path
            assert path == "/metrics" or int(head.headers["content-length"]) == len(full.body), path
            statuses.add(head.status)
    assert statuses == {200, 307, 400, 404, 405}
    assert "Traceback" not in server.log


def test_allow_names_every_method_of_a_path(server):
    for path, allowed in (
        ("/models/m", "DELETE, GET, HEAD, PUT"),
        ("/models/m/spec", "GET, HEAD, PUT"),
        ("/validate", "POST"),
        ("/v2/models/m/infer", "POST"),
        ("/openapi.json", "GET, HEAD"),
    ):
        reply = server.http.options(path)
        assert (reply.status_code, reply.headers["allow"]) == (405, allowed)
