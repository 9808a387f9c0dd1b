"""The try-it form and its curl command."""

import io
import json
import subprocess

import pytest
from PIL import Image
from playwright.sync_api import expect

from support.console import DOUBLE, button, choose_file, open_model, region
from support.models import parse
from support.servers import require_program

GRAPHS = {
    "types": """(bool[N] a, string[N, 2] b, uint8 c, float16[?, ?] d, double[] e)
        => (bool[N] v, string[N, 2] w, uint8 x, float16[?, ?] y, double[] z) {
        v = Not(a)  w = Identity(b)  x = Identity(c)  y = Identity(d)  z = Neg(e)
    }""",
    "shared-sizes": "(float[N, K] a, float[K, M] b) => (float[N, M] y) { y = MatMul(a, b) }",
    "integers": "(int64[N, L] a, int64[N, L] b) => (int64[N, L] y) { y = Div(a, b) }",
    "sequence": "(seq(float[2]) a) => (float[?] y) { y = ConcatFromSequence<axis = 0>(a) }",
    "map": """(map(string, float) a) => (float[1, 2] y) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(a)
    }""",
}


def run_curl(page, folder):
    require_program("curl")
    command = region(page, "With curl").locator("pre").text_content()
    return json.loads(
        subprocess.run(["sh", "-c", command], capture_output=True, cwd=folder, check=True).stdout
    )


def send(page):
    button(page, "Send").click()
    reply = region(page, "Reply").locator("pre, [role=alert]").text_content()
    assert reply.startswith("{"), reply
    return reply


@pytest.mark.parametrize("name", GRAPHS)
def test_the_made_up_request_is_valid_and_curl_gives_the_same(page, server, tmp_path, name):
    server.upload(f"try-{name}", parse(GRAPHS[name]))
    open_model(page, server, f"try-{name}", "try")
    assert json.loads(send(page)) == run_curl(page, tmp_path)


def test_in_chromium_the_example_comes_first_with_all_its_digits_and_quotes(page, server, tmp_path):
    model = parse("(int64[N] a, string[N] b) => (int64[N] y, string[N] z) { y = Neg(a)  z = Identity(b) }")
    text = 'it\'s $HOME `id` \\ "é"\n  !'
    server.upload("try-example", model, example={"inputs": {"a": [2**62 + 1], "b": [text]}})
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    open_model(page, server, "try-example", "try")
    wanted = {"y": [-(2**62) - 1], "z": [text]}
    assert json.loads(send(page))["outputs"] == run_curl(page, tmp_path)["outputs"] == wanted
    button(page, "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == page.locator(".command").text_content()


def test_a_large_request_goes_to_curl_as_a_file(page, server, tmp_path, saved_by):
    server.upload("try-image", parse("(float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Relu(x) }"))
    open_model(page, server, "try-image", "try")
    send(page)
    expect(region(page, "Reply")).to_contain_text("only the start")
    (tmp_path / "request.json").write_bytes(saved_by(button(page, "Save request.json")))
    request = json.loads(page.get_by_label("Request body").input_value())
    assert run_curl(page, tmp_path)["outputs"]["y"] == request["inputs"]["x"]


def test_edits_reach_the_command_and_errors_are_shown(page, server, tmp_path):
    server.upload("try-edits", DOUBLE)
    open_model(page, server, "try-edits", "try")
    page.get_by_label("Request body").fill('{"inputs": {"x": [[1, 2, 3]]}}')
    page.get_by_role("link", name="Details").click()
    page.get_by_role("link", name="Try it").click()
    button(page, "Send").click()
    expect(page.get_by_role("alert")).to_have_text(run_curl(page, tmp_path)["error"])


def test_what_was_typed_stays_and_the_reply_is_shown_as_it_came(page, server, tmp_path):
    graph = """(float[N, 2] x) => (float[N, 2] y, seq(map(string, float)) m) {{
        y = {}(x)  m = ai.onnx.ml.ZipMap<classlabels_strings = ["10", "9"]>(x) }}"""
    for op in ("Neg", "Abs"):
        server.upload("try-exact", parse(graph.format(op)))
    open_model(page, server, "try-exact", "try")
    page.get_by_label("Request body").fill('{"inputs": {"x": [[0,\n1]]}}')
    page.get_by_label("Version", exact=True).select_option("1")
    expect(region(page, "With curl")).to_contain_text("versions/1")
    assert '"y":[[-0.0,-1.0]],"m":[{"10":0.0,"9":1.0}]' in "".join(send(page).split())
    page.get_by_label("Request body").fill('{"inputs": {"x": [[0, 1\n2]]}}')
    assert "error" in run_curl(page, tmp_path)


def test_plain_text_and_a_photo(page, server):
    server.upload("try-text", parse("(string[N] text) => (string[N] y) { y = Identity(text) }"))
    open_model(page, server, "try-text", "try")
    page.get_by_placeholder("Plain text").fill('a "cat"')
    assert json.loads(send(page))["outputs"] == {"y": ['a "cat"']}

    decode = (
        "(string[N] image) => (uint8[N, 1, 1, 3] y) { y = ai.opserve.DecodeImage<height = 1, "
        "width = 1>(image) }"
    )
    server.upload("try-photo", parse(decode))
    Image.new("RGB", (4, 4), (1, 2, 3)).save(photo := io.BytesIO(), "PNG")
    open_model(page, server, "try-photo", "try")
    choose_file(page, "photo.png", photo.getvalue())
    expect(region(page, "With curl")).to_contain_text("iVBOR")
    assert json.loads(send(page))["outputs"] == {"y": [[[[1, 2, 3]]]]}
