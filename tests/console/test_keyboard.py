"""The console without a mouse."""

import json

from playwright.sync_api import expect

from support.console import PAIR, button, region, tab_to

FORK = {
    "inputs": [PAIR],
    "nodes": [
        {"op": "Sin", "inputs": ["x"], "outputs": ["s"], "name": "sine"},
        {"op": "Cos", "inputs": ["x"], "outputs": ["c"], "name": "cosine"},
        {"op": "Sub", "inputs": ["s", "c"], "outputs": ["y"], "name": "gap"},
    ],
    "outputs": ["y"],
}


def press_on(page, target, *keys):
    tab_to(page, target)
    for key in keys:
        page.keyboard.press(key)


def test_from_upload_to_timings(page, server):
    page.goto(f"{server.url}/ui")
    with page.expect_file_chooser() as chooser:
        press_on(page, page.locator("input[type=file]"), "Space")
    chooser.value.set_files({"name": "keys.json", "mimeType": "", "buffer": json.dumps(FORK).encode()})
    press_on(page, page.get_by_label("Name"), "Enter")
    press_on(page, page.get_by_role("link", name="keys, version 1"), "Enter")
    press_on(page, page.get_by_role("link", name="Try it"), "Enter")
    press_on(page, page.get_by_label("Request body"), "Control+Enter")
    expect(region(page, "Reply")).to_contain_text('"y"')
    press_on(page, page.get_by_role("link", name="Timings"), "Enter")

    chosen = region(page, "Selection").get_by_role("heading")
    press_on(page, page.get_by_role("application"), "ArrowDown", "ArrowDown")
    first = chosen.text_content()
    assert first in ("sine", "cosine")
    visited = set()
    for key in ("ArrowLeft", "ArrowRight"):
        page.keyboard.press(key)
        visited.add(chosen.text_content())
    assert visited == {"sine", "cosine"}
    page.keyboard.press("ArrowDown")
    expect(chosen).to_have_text("gap")

    expect(button(page, "gap")).to_be_visible()
    press_on(page, button(page, "Node"), "Enter")
    press_on(page, button(page, "cosine"), "ArrowDown", "ArrowDown", "Enter")
    expect(page.locator(".box.selected .name")).to_have_text("sine")

    server.infer("keys", {"x": [[1, 2]]}, timings="true")
    expect(region(page, "Stages")).to_contain_text("2 requests")
    expect(button(page, "sine")).to_be_focused()


def test_the_op_list_is_one_stop(page, server):
    page.goto(f"{server.url}/ui#/ops")
    tab_to(page, page.get_by_label("Search ops"))
    page.keyboard.type("reducel")
    for key in ("Tab", "ArrowDown", "Enter", "Tab"):
        page.keyboard.press(key)
    expect(region(page, "Schema")).to_be_focused()
    expect(region(page, "Schema").get_by_role("heading", level=2)).to_have_text("ReduceL2")
