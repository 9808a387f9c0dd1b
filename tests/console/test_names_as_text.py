"""Names that look like markup, or like JavaScript's own, stay text wherever they appear."""

import json
from urllib.parse import quote

import pytest
from playwright.sync_api import Error, expect

from support.console import button, choose_file, open_model, region, serve_with_timings

MARKUP = "</title><img src=x class=planted onerror=alert(1)>'\"&amp;"


def expect_text(page, place):
    expect(place).to_contain_text(MARKUP)
    expect(page.locator(".planted")).to_have_count(0)


def test_names_in_a_model(page, server):
    spec = {
        "inputs": [
            {"name": name, "datatype": "FP32", "shape": [MARKUP, 2]} for name in (MARKUP, "__proto__")
        ],
        "nodes": [
            {"op": "Add", "inputs": [MARKUP, "__proto__"], "outputs": ["sum"], "name": "constructor"},
            {
                "op": "Softmax",
                "inputs": ["sum"],
                "outputs": [f"y{MARKUP}"],
                "name": MARKUP,
                "attributes": {"axis": 0},
            },
        ],
        "outputs": [f"y{MARKUP}"],
    }
    serve_with_timings(server, "markup", spec, {MARKUP: [[1, 2]], "__proto__": [[3, 4]]})
    open_model(page, server, "markup")
    expect(button(page, "constructor")).to_be_visible()
    button(page, MARKUP).click()
    for name in ("Graph", "Timings", "Selection"):
        expect_text(page, region(page, name))
    expect(page.locator(".box.selected")).to_have_count(1)  # not the input of the same name
    page.get_by_role("link", name="Details").click()
    expect_text(page, region(page, "Inputs and outputs"))
    page.get_by_role("link", name="Try it").click()
    button(page, "Send").click()
    assert list(json.loads(page.locator(".reply").text_content())["outputs"]) == [f"y{MARKUP}"]
    page.get_by_role("link", name="Models").click()
    expect(page.locator(".model-list")).to_contain_text("<img src=x")  # in the reason why batching is off
    expect(page.locator(".planted")).to_have_count(0)


def test_names_in_files_problems_and_the_address(page, server):
    spec = {
        "inputs": [],
        "nodes": [{"op": "Nope", "inputs": [], "outputs": ["y"], "name": MARKUP}],
        "outputs": ["y"],
    }
    page.goto(f"{server.url}/ui")
    choose_file(page, f"{MARKUP}.json", json.dumps(spec).encode())
    expect_text(page, page.locator(".drop"))
    button(page, "Validate").click()
    expect_text(page, page.get_by_role("alert"))
    page.goto(f"{server.url}/ui#/models/{quote('<img src=x class=planted>')}")
    expect(page.get_by_role("alert")).to_contain_text("<img src=x class=planted>")


def test_markup_cannot_be_assigned(tab, server):
    """It uses the bare tab, because the refusal is a fault that `page` would report."""
    tab.goto(f"{server.url}/ui")
    with pytest.raises(Error, match=r"TrustedHTML|Sink type mismatch"):
        tab.evaluate("document.body.innerHTML = '<b>'")
    tab.goto("about:blank")
