from playwright.sync_api import expect

from support.console import region


def test_ops_are_found_by_name_domain_and_description(page, server):
    ops = server.http.get("/ops").json()["ops"]
    page.goto(f"{server.url}/ui#/ops")
    found, search = page.locator(".op-list a"), page.get_by_label("Search ops")
    expect(found).to_have_count(len(ops))
    search.fill("max")
    expect(region(page, "Schema").get_by_role("heading", level=2)).to_have_text("Max")
    search.fill("ai.opserve cpp")
    expect(found).to_contain_text([op["name"] for op in ops if op["backends"] == ["cpp"]])
    search.fill("no-such-op")
    expect(region(page, "Schema")).to_contain_text("No op matches")

    search.fill("mean embeddings mask")
    page.get_by_role("link", name="MeanPool").click()
    page.reload()
    expect(region(page, "Schema").get_by_role("row", name="normalize")).to_contain_text("default 0")


def test_the_search_the_address_and_the_docs(page, server):
    page.goto(f"{server.url}/ui#/ops/ai.onnx/Nothing")
    schema, search = region(page, "Schema"), page.get_by_label("Search ops")
    expect(schema).to_contain_text("no op ai.onnx Nothing")
    for query in ("adds two vectors", "add_vectors"):
        search.fill("")
        page.locator(".op-list a").last.scroll_into_view_if_needed()
        search.fill(query)
        expect(schema.get_by_role("heading", level=2)).to_have_text("AddVectors")
        assert page.url.endswith("/AddVectors")
        assert page.locator(".op-list").evaluate("list => list.scrollTop") == 0
    search.fill("Add")
    expect(schema.locator("strong")).to_contain_text("broadcasting")
    expect(schema).not_to_contain_text("**")
    search.fill("Erf")
    expect(schema.locator("dd").last).to_contain_text("FP32")
    expect(schema.locator("dd").last).not_to_contain_text("BF16")
