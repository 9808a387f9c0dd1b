"""Models and steps that the console's tests share."""

from playwright.sync_api import expect

from support.timings import sampled

PAIR = {"name": "x", "datatype": "FP32", "shape": ["N", 2]}
DOUBLE = {
    "inputs": [PAIR],
    "nodes": [{"op": "Mul", "inputs": ["x", 2], "outputs": ["y"], "name": "double"}],
    "outputs": ["y"],
}


def open_model(page, server, name, tab="timings"):
    page.goto(f"{server.url}/ui#/models/{name}/{tab}")
    expect(page.get_by_role("heading", level=1)).to_have_text(name)


def serve_with_timings(server, name, model, inputs):
    server.upload(name, model)
    server.infer(name, inputs)
    return sampled(server, name)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def agree(page, question, action):
    expect(page.get_by_role("dialog")).to_contain_text(question)
    button(page.get_by_role("dialog"), action).click()


def choose_file(page, name, content):
    page.set_input_files("input[type=file]", {"name": name, "mimeType": "", "buffer": content})


def tab_to(page, target):
    """Presses Tab until `target` has the focus, which must not take long.

    It goes back for an earlier one: past the page's end, Firefox keeps the focus for itself.
    """
    is_earlier = "to => to.compareDocumentPosition(document.activeElement) === to.DOCUMENT_POSITION_FOLLOWING"
    for _ in range(40):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Shift+Tab" if target.evaluate(is_earlier) else "Tab")
    raise AssertionError(f"Tab does not reach {target}")
