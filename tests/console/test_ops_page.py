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
