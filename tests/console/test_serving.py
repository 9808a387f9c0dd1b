"""How the pages are served: headers, files, a proxy's prefix, and /docs."""

import http.server
import threading

import httpx
import pytest
from playwright.sync_api import expect

from support.console import DOUBLE, button, region

PREFIX = "/team/ml"


@pytest.fixture
def proxied(server):
    """The server's URL behind a proxy that takes a prefix off each path."""

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(f"{PREFIX}/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            path = self.path.removeprefix(PREFIX)
            reply = server.http.request(self.command, path, content=body, headers=dict(self.headers))
            self.send_response_only(reply.status_code)
            for name, value in {**reply.headers, "connection": "close"}.items():
                self.send_header(name, value)
            self.end_headers()
            return self.wfile.write(reply.content)

        do_POST = do_GET

    class Listener(http.server.ThreadingHTTPServer):
        request_queue_size = 64

    with Listener(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{proxy.server_port}{PREFIX}"
        proxy.shutdown()


@pytest.mark.parametrize("path", ["/ui", "/docs", "/ui/main.js", "/ui/icon.svg"])
def test_pages_forbid_framing_and_foreign_content(server, path):
    reply = server.http.get(path)
    policy = dict(rule.split(" ", 1) for rule in reply.headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert policy["script-src"] == policy["style-src"] == policy["connect-src"] == "'self'"
    assert reply.headers["x-frame-options"] == "DENY"
    assert server.http.get(path, headers={"if-none-match": reply.headers["etag"]}).status_code == 304


@pytest.mark.parametrize("name", ["missing.js", "lib", "..%2Ferrors.py", "%2E%2E/errors.py", "%00"])
def test_only_the_consoles_files_are_served(server, name):
    reply = httpx.get(f"{server.url}/ui/{name}")
    assert (reply.status_code, reply.json()["code"]) == (404, "unknown_file")


def test_the_console_works_under_a_prefix(page, server, proxied):
    server.upload("prefixed", DOUBLE)
    page.goto(f"{proxied}/ui/")
    page.get_by_role("link", name="prefixed").click()
    expect(region(page, "Graph")).to_contain_text("double")
    page.get_by_role("link", name="Try it").click()
    button(page, "Send").click()
    expect(region(page, "Reply")).to_contain_text('"y": [[0.2, 0.4]]')
    expect(region(page, "With curl")).to_contain_text(f"{proxied}/models/prefixed/")


def test_the_reference_lists_the_routes_under_a_prefix(page, proxied):
    page.goto(f"{proxied}/docs")
    expect(page.locator('.opblock-get [data-path="/models"]')).to_be_visible()
    page.get_by_role("link", name="opserve console").click()
    expect(page).to_have_url(f"{proxied}/ui")


def test_no_page_overflows_a_phone(page, server):
    for _ in range(2):
        server.upload("a-model-with-quite-a-long-name-for-a-phone", DOUBLE | {"doc": str(_)})
    tabs = ("timings", "try", "inspect", "details", "versions", "rollout", "settings")
    paths = [f"ui#/models/a-model-with-quite-a-long-name-for-a-phone/{tab}" for tab in tabs]
    size = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 700})
    try:
        for path in ("ui#/models", "ui#/ops/ai.onnx/Resize", *paths, "docs"):
            page.goto("about:blank")
            page.goto(f"{server.url}/{path}")
            expect(page.locator("main :is(td, input, .opblock):visible").first).to_be_visible()
            widths = "[document.body, document.querySelector('main')].map(each => each.scrollWidth)"
            assert max(page.evaluate(widths)) <= 360, path
    finally:
        page.set_viewport_size(size)


@pytest.mark.slow
def test_the_reference_sends_requests_under_a_prefix(page, server, proxied):
    server.upload("referenced", DOUBLE)
    page.goto(f"{proxied}/ui")
    page.get_by_role("link", name="API", exact=True).click()
    page.locator('.opblock-get [data-path="/models"]').click()
    button(page, "Try it out").click()
    button(page, "Execute").click()
    expect(page.locator(".request-url pre")).to_have_text(f"{proxied}/models")
    expect(page.locator(".live-responses-table")).to_contain_text('"referenced"')
