"""The list of models, and validating and uploading beside it."""

import json
import re

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from support.console import DOUBLE, PAIR, agree, button, choose_file, open_model, region
from support.models import parse
from support.servers import wait_for

HELD_OP = """
import pathlib, time, opserve_ops

@opserve_ops.op(inputs=["FP32"], outputs=[{{"like": 0}}])
def Held(x):
    pathlib.Path("{folder}/loading").touch()
    while not pathlib.Path("{folder}/go").exists():
        time.sleep(0.02)
    return x
"""


def drop(page, name, text):
    files = page.evaluate_handle(
        """([name, text]) => {
            const files = new DataTransfer();
            files.items.add(new File([text], name));
            return files;
        }""",
        [name, text],
    )
    page.dispatch_event(".drop", "drop", {"dataTransfer": files})


def test_the_list_follows_the_server(page, server):
    server.upload("listed", DOUBLE)
    page.goto(f"{server.url}/ui")
    page.get_by_label("Filter models").fill("LISTED")
    row = page.locator(".model-list tbody tr")
    expect(row).to_contain_text(["batching on"])

    mixing = server.upload("listed", parse("(float[N, 2] x) => (float[N, 2] y) { y = Softmax<axis = 0>(x) }"))
    expect(row.locator("td")).to_have_text(
        ["listed", "ready", "12", f"batching off{mixing['batching']['reason']} Show the node"]
    )
    expect(row.get_by_label("Version 2, the default")).to_be_visible()
    row.get_by_label("Version 1").click()
    expect(region(page, "Graph")).to_contain_text("double")
    page.get_by_label("Version", exact=True).select_option("2")
    expect(region(page, "Graph")).to_contain_text("Softmax")


def test_a_dropped_spec_is_validated_and_then_uploaded(page, server):
    page.goto(f"{server.url}/ui")
    form = region(page, "Add a model")
    drop(page, "Dropped spec (1).JSON", json.dumps(DOUBLE))
    expect(form.get_by_label("Name")).to_have_value("Dropped-spec-1")
    button(page, "Validate").click()
    expect(form).to_contain_text("It is valid")
    expect(form.locator("tbody tr")).to_have_text(["inputxFP32[N, 2]", "outputyFP32[N, 2]"])
    assert server.http.get("/models/Dropped-spec-1").status_code == 404

    button(page, "Upload").click()
    expect(form).to_contain_text("Stored as Dropped-spec-1, version 1, which is the default.")
    assert server.infer("Dropped-spec-1", {"x": [[1, 2]]}) == {"y": [[2, 4]]}
    button(page, "Upload").click()
    agree(page, "Replace version 1 as the default of Dropped-spec-1?", "Replace")
    expect(form).to_contain_text("Already stored")


def test_every_problem_is_shown(page, server):
    nodes = [
        {"op": "Rellu", "inputs": ["x"], "outputs": ["y"]},
        {"op": "Abs", "inputs": ["q"], "outputs": ["z"]},
    ]
    spec = json.dumps({"inputs": [PAIR], "nodes": nodes, "outputs": ["y", "z"]}).encode()
    model = parse("(float[2] x) => (float[2] y) { a = Missing(x) y = Absent(a) }").SerializeToString()
    page.goto(f"{server.url}/ui")
    for name, content, route in [("bad.json", spec, "/build"), ("bad.onnx", model, "/validate")]:
        messages = [
            problem["message"].replace("`", "")
            for problem in server.http.post(route, content=content).json()["problems"]
        ]
        assert len(messages) >= 2
        for action in ("Validate", "Upload"):
            choose_file(page, name, content)
            button(page, action).click()
            expect(page.get_by_role("alert").get_by_role("listitem")).to_contain_text(messages)


def test_a_model_goes_up_with_its_external_data(page, server, tmp_path):
    server.upload("external", DOUBLE)
    model = parse("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=np.float32([10, 20]))
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="wéights", size_threshold=0)
    page.goto(f"{server.url}/ui")
    page.get_by_label("Name").fill("external")
    page.set_input_files("input[type=file]", [tmp_path / "wéights", tmp_path / "net.onnx"])
    page.get_by_label("Make it the default version").uncheck()
    button(page, "Upload").click()
    expect(region(page, "Add a model")).to_contain_text("external, version 2, which is not the default")
    assert server.infer("external/versions/2", {"x": [1, 2]}) == {"y": [11, 22]}

    (tmp_path / "net.onnx").unlink()
    button(page, "Upload").click()
    expect(page.get_by_role("alert")).to_contain_text("net.onnx has changed or gone")


@pytest.fixture
def slow_uplink(page):
    devtools = page.context.new_cdp_session(page)
    devtools.send("Network.enable")
    slow = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 50_000}
    devtools.send("Network.emulateNetworkConditions", slow)
    yield
    devtools.detach()


@pytest.mark.usefixtures("slow_uplink")
def test_in_chromium_a_slow_upload_shows_progress_and_can_be_cancelled(page, server):
    page.goto(f"{server.url}/ui")
    button(page, "Validate").click()
    expect(page.get_by_role("alert")).to_have_text("Choose a model or a spec first.")
    choose_file(page, "cancelled.onnx", bytes(2_000_000))
    button(page, "Upload").click()
    expect(region(page, "Add a model")).to_contain_text("kB of 2 MB")
    assert 0 < float(page.get_by_role("progressbar").get_attribute("value")) < 1
    button(page, "Cancel").click()
    expect(region(page, "Add a model")).to_contain_text("Cancelled")
    expect(button(page, "Upload")).to_be_enabled()


def test_failures_say_what_is_wrong(page, start_server, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/broken.onnx").write_text("not a model")
    server = start_server("--models", tmp_path / "models", wait=False)
    open_model(page, server, "broken")
    expect(region(page, "Problems")).to_contain_text(server.describe("broken")["problems"][0]["message"])
    page.goto(f"{server.url}/ui#/models/nothing")
    expect(page.get_by_role("alert")).to_contain_text("no model 'nothing'")
    page.get_by_role("link", name="Models").click()
    expect(page.locator(".model-list tbody tr")).to_contain_text("failed")
    server.stop()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_an_upload_never_replaces_a_live_model_silently(page, server):
    server.upload("live", DOUBLE)
    other = parse("(float[N, 5] z) => (float[N, 5] y) { y = Neg(z) }").SerializeToString()
    page.goto(f"{server.url}/ui")
    form, name = region(page, "Add a model"), page.get_by_label("Name")
    choose_file(page, "model.onnx", other)
    expect(name).to_have_value("")
    name.fill("live")
    button(page, "Validate").click()
    expect(form.locator(".problems")).to_contain_text("'z'")
    button(page, "Upload").click()
    agree(page, "Replace version 1 as the default of live?", "Replace")
    agree(page, "'z'", "Cancel")
    expect(form).to_contain_text("version 2, which is not the default")
    assert server.describe("live")["version"] == 1
    choose_file(page, "next.onnx", other)
    expect(name).to_have_value("next")

    choose_file(page, "junk.onnx", b"\x08")
    button(page, "Upload").click()
    expect(page.get_by_role("alert")).to_be_visible()
    expect(page.get_by_role("alert")).not_to_contain_text(re.compile("curl|`"))


def test_an_upload_can_be_cancelled_as_it_loads_and_outlasts_its_page(page, start_server, tmp_path):
    (tmp_path / "held.py").write_text(HELD_OP.format(folder=tmp_path))
    server, held = (
        start_server("--ops", "held.py"),
        parse("(float[N] x) => (float[N] y) { y = user.Held(x) }"),
    )
    page.goto(f"{server.url}/ui")

    def upload(name):
        (tmp_path / "loading").unlink(missing_ok=True)
        choose_file(page, f"{name}.onnx", held.SerializeToString())
        button(page, "Upload").click()
        wait_for(lambda: page.title() and (tmp_path / "loading").exists())

    upload("dropped")
    button(page, "Cancel").click()
    wait_for(lambda: not server.workers())
    upload("kept")
    page.get_by_role("link", name="Ops", exact=True).click()
    expect(page.get_by_label("Search ops")).to_be_visible()
    (tmp_path / "go").touch()
    expect(page.get_by_role("log")).to_contain_text("Stored as kept")
    assert [model["name"] for model in server.http.get("/models").json()["models"]] == ["kept"]
