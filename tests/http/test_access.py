"""Who may do what. The walk covers the application's own routes, so no new one is open by accident."""

import re

import pytest
from fastapi.routing import APIRoute

from opserve.errors import Forbidden
from opserve.http.access import Access
from opserve.http.app import ROUTERS
from opserve.settings import ServerSettings
from support.oip import refusal
from support.servers import Server
from support.versions import times

PUBLIC = re.compile(r"/|/v2/health/\w+|/v2/models/.*/ready|/v1/models/\{name\}|/openapi.json|/docs.*|/ui.*")
INFERENCE = re.compile(r".*(/infer|:predict|/v1/embeddings|/v[12]/rerank|sharedmemory.*)")
DOWNLOAD = re.compile(r"/models/.*/(onnx|spec|files/.*)")
X = {"inputs": {"x": [[1, 2]]}}


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def routes(server):
    """Method, a path that reaches it, and the least that it should need."""
    documented = server.http.get("/openapi.json").json()["paths"]
    found = {(method.upper(), path) for path, operations in documented.items() for method in operations}
    declared = (route for router in ROUTERS for route in router.routes)
    for route in declared:
        assert isinstance(route, APIRoute)
        found |= {(method, route.path) for method in route.methods}
    found |= {("HEAD", path) for method, path in found if method == "GET"}
    for method, path in sorted(found):
        changes = (method not in ("GET", "HEAD") and not INFERENCE.fullmatch(path)) or DOWNLOAD.fullmatch(
            path
        )
        level = "admin" if changes else "public" if PUBLIC.fullmatch(path) else "user"
        yield method, re.sub(r"\{.*?\}", "1", path), level


@pytest.fixture(scope="module", params=["--direct-inference", "--no-direct-inference"])
def guarded(request, tmp_path_factory):
    tokens = {"OPSERVE_ADMIN_TOKEN": "admin-secret\n", "OPSERVE_API_TOKEN": "user-secret"}
    with Server(
        tmp_path_factory.mktemp("guarded"), request.param, "--log-level", "debug", env=tokens
    ) as running:
        yield running


def test_every_route_needs_its_token(guarded):
    walked = list(routes(guarded))
    assert len(walked) > 50
    passes = {None: {"public"}, "wrong": {"public"}, "user-secret": {"public", "user"}}
    for method, path, level in walked:
        for token in (*passes, "admin-secret"):
            reply = guarded.http.request(method, path, headers=bearer(token) if token else {})
            allowed = token == "admin-secret" or level in passes[token]
            assert (reply.status_code != 401) == allowed, (method, path, token)
    assert "secret" not in guarded.log


def test_a_token_does_not_carry_over_to_the_next_request_on_a_connection(guarded):
    guarded.http.put("/models/m", content=times(2).SerializeToString(), headers=bearer("admin-secret"))
    for token, status in (("user-secret", 200), ("user-secreT", 401), ("user-secret", 200)):
        assert guarded.http.post("/models/m/infer", json=X, headers=bearer(token)).status_code == status


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://other.test"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "script"},
        {"host": "rebound.test"},
        {"host": "rebound.test:80", "origin": "http://rebound.test:80"},
        {"host": "127.0.0.1.rebound.test"},
    ],
)
def test_a_page_of_another_site_gets_nothing(server, headers):
    for method, path, _ in routes(server):
        reply = server.http.request(method, path, headers=headers)
        assert reply.status_code == 403
        assert method == "HEAD" or "--allowed-hosts" in refusal(reply, 403)


def test_the_servers_own_pages_and_links_to_it_pass(server):
    link = {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}
    for headers in ({"origin": server.url}, {"host": "localhost:9"}, {"host": "[::1]:9"}, link):
        assert server.http.get("/models", headers=headers).status_code == 200


def test_a_proxy_is_admitted_by_name_but_never_taken_for_local(start_server):
    server = start_server("--allowed-hosts", "Proxy.test,second.test")
    server.upload("m", times(2))
    forwarded = [{name: "127.0.0.1"} for name in ("x-forwarded-for", "forwarded", "x-real-ip", "via")]
    for headers in (
        {"host": "proxy.test", "origin": "https://proxy.test"},
        {"host": "second.test:8443"},
        *forwarded,
    ):
        assert server.http.post("/models/m/infer", json=X, headers=headers).status_code == 200
        assert "OPSERVE_ADMIN_TOKEN" in refusal(server.http.delete("/models/m", headers=headers), 403)


def test_on_another_address_changes_need_the_admin_token():

    access = Access(ServerSettings(), "0.0.0.0")
    headers = {b"host": b"opserve.default.svc"}
    access.check_site(headers)
    access.check_user(headers)
    for host in (b"opserve.default.svc", b"localhost"):
        with pytest.raises(Forbidden, match="OPSERVE_ADMIN_TOKEN"):
            access.check_admin({b"host": host})
