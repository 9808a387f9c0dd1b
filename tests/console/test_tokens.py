"""A server with both tokens."""

import json

import httpx
import pytest
from playwright.sync_api import expect

from support.console import DOUBLE, agree, button, choose_file, region
from support.servers import Server, run_cli, wait_for

API, ADMIN = "reader-7f3a", "kéeper-€91"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    tokens = {"OPSERVE_API_TOKEN": API, "OPSERVE_ADMIN_TOKEN": ADMIN}
    with Server(tmp_path_factory.mktemp("guarded"), env=tokens) as server:
        server.http.headers = {"authorization": f"Bearer {ADMIN}".encode()}
        server.upload("guarded", DOUBLE)
        yield server


def answer(page, question, token):
    expect(page.get_by_role("dialog")).to_contain_text(question)
    expect(page.get_by_label("Token", exact=True)).to_be_focused()
    page.keyboard.type(token)
    page.keyboard.press("Enter")


def test_pages_are_public_and_the_graph_needs_the_api_token(guarded):
    for path in ("/ui", "/ui/main.js", "/docs", "/ui/swagger-ui.css", "/openapi.json"):
        assert httpx.get(guarded.url + path).status_code == 200
    graph = f"{guarded.url}/models/guarded/graph"
    assert httpx.get(graph).status_code == 401
    assert httpx.get(graph, headers={"authorization": f"Bearer {API}"}).status_code == 200


def test_the_api_token_is_asked_for_kept_and_forgotten(page, guarded):
    page.goto(f"{guarded.url}/ui#/models/guarded/try")
    answer(page, "OPSERVE_API_TOKEN", "wrong")
    answer(page, "That token was refused", f" {API} ")
    expect(region(page, "With curl")).to_contain_text("Bearer $OPSERVE_API_TOKEN")
    page.reload()
    button(page, "Send").click()
    expect(region(page, "Reply")).to_contain_text('"y"')
    assert API not in page.content() + page.url + guarded.log + json.dumps(page.context.storage_state())

    button(page, "Forget token").click()
    button(page, "Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text("needs the server's OPSERVE_API_TOKEN")
    button(page, "Try again").click()
    answer(page, "OPSERVE_API_TOKEN", API)
    expect(button(page, "Send")).to_be_visible()


def test_an_upload_asks_for_the_admin_token_before_it_sends(page, guarded):
    uploads = []
    page.on("request", lambda sent: sent.method == "PUT" and uploads.append(sent.url))
    page.goto(f"{guarded.url}/ui")
    answer(page, "OPSERVE_API_TOKEN", API)
    expect(page.get_by_role("link", name="guarded")).to_be_visible()
    choose_file(page, "second.json", json.dumps(DOUBLE).encode())
    button(page, "Upload").click()
    answer(page, "OPSERVE_ADMIN_TOKEN", "wrong")
    expect(page.get_by_role("dialog")).to_contain_text("refused")
    page.keyboard.press("Escape")
    expect(page.get_by_role("alert")).to_contain_text("needs the server's OPSERVE_ADMIN_TOKEN")
    assert page.evaluate("Object.values(sessionStorage)") == [API]

    button(page, "Upload").click()
    answer(page, "OPSERVE_ADMIN_TOKEN", ADMIN)
    expect(region(page, "Add a model")).to_contain_text("Stored as second")
    assert len(uploads) == 1


def test_a_named_token_of_the_wrong_role_is_asked_for_again(page, start_server, tmp_path):
    made = {
        role: json.loads(run_cli("token", role, "--role", role, "--json").stdout)
        for role in ("infer", "admin")
    }
    (tmp_path / "tokens.toml").write_text("".join(each["entry"] for each in made.values()))
    server = start_server("--tokens", "tokens.toml")
    server.http.headers["authorization"] = f"Bearer {made['admin']['token']}"
    server.http.put("/models/team/spec", json=DOUBLE, params={"note": "<i>first</i>"}).raise_for_status()
    page.goto(f"{server.url}/ui#/models/team/details")
    answer(page, "Enter your token", made["infer"]["token"])
    expect(region(page, "About")).to_contain_text("<i>first</i>")
    page.goto(f"{server.url}/ui#/models/team/timings")
    button(page, "Reset").click()
    agree(page, "team", "Forget them")
    answer(page, "a token with the role admin", made["admin"]["token"])
    wait_for(lambda: "status=200 " in "".join(line for line in server.log.splitlines() if "DELETE" in line))


def test_a_token_that_is_declined_or_cannot_be_sent(page, guarded):
    page.goto(f"{guarded.url}/ui")
    page.get_by_label("Token", exact=True).fill("a\tb")
    assert "control character" in page.get_by_label("Token", exact=True).evaluate("e => e.validationMessage")
    button(page, "Cancel").click()
    expect(page.locator(".model-list")).to_have_text("The models could not be listed.")
