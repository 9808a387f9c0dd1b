"""Finding a NaN and replacing a version from the console alone, and a page that follows the server."""

import signal

from playwright.sync_api import expect

from support.console import agree, button, choose_file, open_model, region
from support.models import parse
from support.servers import wait_for
from support.versions import times, traffic


def tab(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def test_the_node_that_makes_a_nan_is_marked(page, server):
    server.upload(
        "faulty", parse("(float[N, 2] x) => (float[N, 2] y) { a = Neg(x) [root] b = Sqrt(a) y = Abs(b) }")
    )
    open_model(page, server, "faulty", "inspect")
    button(page, "Inspect").click()
    expect(region(page, "Input")).to_contain_text("made by node root (Sqrt)")
    expect(page.locator(".box.bad.selected .name")).to_have_text("root [1, 2]")
    button(page, "a").click()
    expect(region(page, "Tensors").locator("pre")).to_have_text("[[-0.1, -0.2]]")


def test_shadow_promote_roll_back_and_split_under_traffic(page, server):
    server.upload("rolled", times(2))
    with traffic(server, "rolled", callers=1) as answers:
        page.goto(f"{server.url}/ui")
        doubled = parse("(float[N, 2] x) => (float[N, 2] y) { y = Add(x, x) }")
        choose_file(page, "rolled.onnx", doubled.SerializeToString())
        page.get_by_label("Make it the default version").uncheck()
        button(page, "Upload").click()
        page.get_by_role("link", name="rolled, version 2").click()
        tab(page, "Rollout")
        button(page, "Start the shadow").click()
        expect(region(page, "Comparison")).to_contain_text("Version 2 agrees with version 1")
        assert answers == {(1, 2)}
        button(page, "Promote version 2").click()
        agree(page, "Make version 2 of rolled the default?", "Promote")
        wait_for(lambda: page.title() and (2, 2) in answers)
        tab(page, "Versions")
        button(page, "Roll back to version 1").click()
        agree(page, "Make version 1 of rolled the default?", "Roll back")
        expect(region(page, "History")).to_contain_text("activate version 1")
        tab(page, "Rollout")
        page.get_by_label("Weight of version 2").fill("300")
        button(page, "Split the traffic").click()
        agree(page, "Version 2 answers 75.0%", "Split")
        expect(button(page, "End the split")).to_be_visible()
    assert answers == {(1, 2), (2, 2)}
    tab(page, "Versions")
    button(page, "Delete version 2").click()
    agree(page, "Delete version 2 of rolled?", "Delete")
    expect(page.get_by_role("alert")).to_contain_text("traffic setting")


def test_settings_optimising_and_deleting(page, server):
    server.upload("managed", times(2))
    open_model(page, server, "managed", "settings")
    page.get_by_label("batching").fill("off")
    page.get_by_label("max_queue").fill("-1")
    button(page, "Save").click()
    agree(page, "auto → off", "Change")
    expect(page.get_by_role("alert")).to_contain_text("max_queue")
    page.get_by_label("max_queue").fill("")
    button(page, "Save").click()
    agree(page, "1024 → the default", "Change")
    expect(page.locator(".verdict")).to_contain_text("batching off")
    expect(page.get_by_label("max_queue")).to_have_value("1024")

    tab(page, "Versions")
    button(page, "Optimise version 1").click()
    expect(region(page, "Make it faster")).to_contain_text("Nothing was stored.")
    button(page, "Delete the model").click()
    agree(page, "Delete managed, with its 1 version", "Cancel")
    assert server.describe("managed")["versions"] == [1]
    button(page, "Delete the model").click()
    agree(page, "Delete managed", "Delete")
    expect(page.get_by_role("alert")).to_contain_text("managed has been deleted.")

    server.upload("managed", parse("(float[N] z) => (float[N] y) { [fresh] y = Neg(z) }"))
    expect(page.locator(".news")).to_contain_text("The model is there again.")
    tab(page, "Timings")
    expect(region(page, "Graph")).to_contain_text("fresh")


def test_the_page_follows_a_server_that_hangs_and_restarts(page, start_server):
    server = start_server()
    server.upload("followed", times(2))
    open_model(page, server, "followed")
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.get_by_role("alert")).to_contain_text("has not answered")
    finally:
        server.process.send_signal(signal.SIGCONT)
    server.stop()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    start_server("--port", server.port).upload(
        "followed", parse("(float[N, 2] x) => (float[N, 2] y) { [fresh] y = Neg(x) }")
    )
    expect(page.locator(".news")).to_contain_text("Version 2 is now the default.")
    expect(region(page, "Graph")).to_contain_text("fresh")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_other_inputs_are_named_and_a_rollback_goes_further_back(page, server):
    renamed = parse("(float[N, 2] z) => (float[N, 2] y) { y = Neg(z) }")
    for model in (renamed, times(2), times(3)):
        server.upload("backwards", model)
    open_model(page, server, "backwards", "versions")
    button(page, "Roll back to version 2").click()
    agree(page, "Make version 2 of backwards the default?", "Roll back")
    button(page, "Roll back to version 1").click()
    agree(page, "Version 1 has other inputs or outputs than version 2", "Cancel")
