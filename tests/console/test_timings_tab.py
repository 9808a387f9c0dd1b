"""The graph, the stages and the table."""

import itertools
import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from support.console import DOUBLE, PAIR, agree, button, open_model, region, serve_with_timings
from support.models import parse
from support.timings import read_timings

# The runtime fuses `product` and `bias`, and folds `folded` away.
NET = """(float[8, 512] x) => (float[8, 512] y) {
    [product] h = MatMul(x, w)
    [folded] c = Neg(b)
    [bias] g = Add(h, c)
    [wave] s = Sin(g)
    [flip] t = Neg(s)
    [last] y = Neg(t)
}"""


@pytest.fixture(scope="module")
def net(server):
    model = parse(NET, w=np.ones((512, 512), np.float32), b=np.ones(512, np.float32))
    return serve_with_timings(server, "net", model, {"x": np.ones((8, 512)).tolist()})


def box(page, name):
    return page.locator(".box").filter(has=page.locator(".name", has_text=re.compile(f"^{name}$")))


def column(page, key):
    return region(page, "Timings").locator(f"td.{key}")


def test_the_graph_is_coloured_by_each_nodes_share(page, server, net):
    open_model(page, server, "net")
    for row in net["nodes"]:
        label = box(page, row["sources"][0]).locator(".share")
        expect(label).to_contain_text("%")
        assert float(label.text_content().strip("<%")) == pytest.approx(100 * row["share"], abs=0.1)
    expect(box(page, "bias").locator(".share")).to_have_text("fused")
    expect(box(page, "folded")).to_contain_class("untimed")

    def lightness(row):
        fill = box(page, row["sources"][0]).locator("rect").evaluate("rect => getComputedStyle(rect).fill")
        return float(re.match(r"oklab\(([\d.]+)", fill)[1])

    shades = [lightness(row) for row in net["nodes"]]
    assert shades == sorted(shades)
    assert shades[0] < shades[-1]
    expect(region(page, "Stages").get_by_role("rowheader")).to_have_text(["decode", "queue", "run", "encode"])


def test_the_table_sorts_filters_and_groups(page, server, net):
    open_model(page, server, "net")
    names = [row["name"] for row in net["nodes"]]
    expect(column(page, "name")).to_have_text(names)
    button(page, "Node").click()
    expect(column(page, "name")).to_have_text(sorted(names))
    button(page, "Node").click()
    expect(column(page, "name")).to_have_text(sorted(names, reverse=True))
    expect(page.locator("[aria-sort=descending]")).to_have_text("Node")
    button(page, "p99").click()
    by_p99 = sorted(net["nodes"], key=lambda row: -row["p99_us"])
    expect(column(page, "name")).to_have_text([row["name"] for row in by_p99])

    page.get_by_label("Filter timings").fill("bias")  # found through the node that it was fused into
    expect(column(page, "op")).to_have_text(["Gemm"])
    page.get_by_label("Filter timings").fill("neg")
    page.get_by_label("By op type").check()
    expect(column(page, "nodes")).to_have_text(["2"])
    column(page, "op").click()
    expect(page.locator(".box.selected .name")).to_have_text(["flip", "last"])


def test_the_graph_and_the_table_share_a_selection(page, server, net):
    open_model(page, server, "net")
    column(page, "op").get_by_text("Gemm").click()
    expect(page.locator(".box.selected .name")).to_have_text(["product", "bias"])
    expect(region(page, "Selection")).to_contain_text("product, bias")
    box(page, "wave").click()
    expect(page.locator("tr.selected .name")).to_have_text("wave")
    expect(region(page, "Selection")).to_contain_text("[8, 512] → [8, 512] (16.4 kB)")
    box(page, "folded").click()
    expect(region(page, "Selection")).to_contain_text("optimised it away")


def test_layers_and_input_sizes(page, server):
    graph = """(float[N, T] x) => (float[N, T] y) {
        ["/layer.0/in/Sin"] a = Sin(x) ["/layer.0/out/Cos"] b = Cos(a) ["/layer.1/in/Sin"] c = Sin(b)
        [last] y = Cos(c)
    }"""
    serve_with_timings(server, "layered", parse(graph), {"x": [[1] * 4]})
    open_model(page, server, "layered")
    page.get_by_label("By group").check()
    button(page, "Group").click()
    expect(column(page, "group")).to_have_text(["(no prefix)", "/layer.0", "/layer.1"])
    button(page, "/layer.0").click()
    expect(page.locator(".box.selected")).to_have_count(2)
    expect(region(page, "Selection")).to_contain_text("2 nodes")

    expect(region(page, "Input sizes")).to_be_hidden()
    server.infer("layered", {"x": [[1] * 500] * 2})
    expect(region(page, "Input sizes").get_by_role("rowheader")).to_have_text(["x [1, 4]", "x [2, 500]"])


def test_timings_arrive_live_and_can_be_saved_and_reset(page, server, saved_by):
    server.upload("lively", DOUBLE)
    open_model(page, server, "lively")
    expect(page.get_by_text("No run has been sampled yet")).to_be_visible()
    server.infer("lively", {"x": [[1, 2]]})
    expect(box(page, "double")).to_contain_text("%")
    assert json.loads(saved_by(button(page, "Save trace"))) == read_timings(server, "lively", format="trace")
    button(page, "Reset").click()
    agree(page, "lively", "Forget them")
    expect(column(page, "name")).to_have_count(0)
    assert read_timings(server, "lively")["runs"] == 0


@pytest.mark.parametrize("size", [300, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_large_graph_can_be_explored(page, server, size):
    tensors = ["x", *(f"t{at}" for at in range(size // 4))]
    nodes = []
    for before, after in itertools.pairwise(tensors):
        nodes += [
            {"op": "Sin", "inputs": [before], "outputs": [f"{after}s"], "name": f"{after}/sin"},
            {"op": "Cos", "inputs": [before], "outputs": [f"{after}c"], "name": f"{after}/cos"},
            {
                "op": "Sub",
                "inputs": [f"{after}s", f"{after}c"],
                "outputs": [f"{after}d"],
                "name": f"{after}/sub",
            },
            {"op": "Max", "inputs": [f"{after}d", before], "outputs": [after], "name": f"{after}/max"},
        ]
    spec = {"inputs": [PAIR], "nodes": nodes, "outputs": tensors[-1:]}
    timings = serve_with_timings(server, f"large-{size}", spec, {"x": [[1, 2]]})
    open_model(page, server, f"large-{size}")
    expect(page.locator(".box.op")).to_have_count(size)

    page.get_by_label("Filter timings").fill("t50/cos")
    column(page, "name").click()
    expect(box(page, "t50/cos")).to_be_in_viewport()
    page.get_by_label("Filter timings").fill("")

    wide = box(page, "t50/cos").bounding_box()["width"]
    button(page, "Zoom out").click()
    start = box(page, "t50/cos").bounding_box()
    assert start["width"] < wide
    page.mouse.move(start["x"] + 5, start["y"] + 5)
    page.mouse.down()
    page.mouse.move(start["x"] + 5, start["y"] + 105, steps=2)
    page.mouse.up()
    assert box(page, "t50/cos").bounding_box()["y"] == pytest.approx(start["y"] + 100, abs=2)

    page.locator(".strip").click(position={"x": 10, "y": 1})
    expect(box(page, "t0/sin")).to_be_in_viewport()
    quickest = timings["nodes"][-1]["name"]  # its row is not on the table's first page
    box(page, quickest).click()
    expect(page.locator("tr.selected .name")).to_have_text(quickest)
    expect(page.locator("tr.selected")).to_be_in_viewport()
    button(page, "Previous rows").click()
    expect(region(page, "Timings")).to_contain_text(f"{size - 199} to {size - 100} of {size:,}")
    expect(column(page, "name")).to_have_text([row["name"] for row in timings["nodes"][-200:-100]])


def test_a_graph_too_tangled_to_draw_leaves_the_table(page, server):
    tensors = ["x", *(f"t{at}" for at in range(600))]
    nodes = [{"op": "Add", "inputs": [a, "x"], "outputs": [b]} for a, b in itertools.pairwise(tensors)]
    spec = {"inputs": [PAIR], "nodes": nodes, "outputs": tensors[-1:]}
    serve_with_timings(server, "tangle", spec, {"x": [[1, 2]]})
    reply = server.http.get("/models/tangle/graph")
    assert (reply.status_code, reply.json()["code"]) == (413, "graph_too_large")
    open_model(page, server, "tangle")
    expect(region(page, "Graph")).to_have_text(reply.json()["error"])
    column(page, "name").first.click()
    expect(region(page, "Selection")).to_contain_text("Add")


def test_a_click_survives_a_refresh_and_long_names_are_whole(page, server):
    name = "/encoder/layer.11/attention/output/LayerNorm/ReduceMean_1"
    serve_with_timings(
        server, "clicked", parse(f'(float[N] x) => (float[N] y) {{ ["{name}"] y = Sin(x) }}'), {"x": [1]}
    )
    open_model(page, server, "clicked")
    cell = column(page, "name").get_by_role("button")
    cell.hover()
    assert cell.evaluate("e => e.scrollWidth <= e.clientWidth")
    page.mouse.down()
    server.infer("clicked", {"x": [1]})
    expect(region(page, "Stages")).to_contain_text("2 requests")
    page.mouse.up()
    expect(region(page, "Selection")).to_contain_text(name)


def test_the_node_that_forbids_batching_is_linked(page, server):
    server.upload("mixing", parse("(float[N] x) => (float[N] y) { a = Neg(x) [across] y = Softmax(a) }"))
    open_model(page, server, "mixing", "details")
    page.get_by_role("link", name="Show the node").click()
    expect(page.locator(".box.selected .name")).to_have_text("across")
