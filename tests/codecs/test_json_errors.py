"""Every reader of JSON names the slips that people really make, and says how to mend them."""

import json

import pytest

from opserve.codecs.json_errors import explain_json_error
from support.oip import refusal, tensor
from support.servers import run_cli, wait_for
from support.stores import write_tree
from support.versions import times

SPEC = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": ["N", 2]}],
    "nodes": [{"op": "Neg", "inputs": ["x"], "outputs": ["y"]}],
    "outputs": ["y"],
}
# Each takes a document with a line for every value.
SLIPS = {
    "empty": (lambda _: "", "is empty"),
    "blank": (lambda _: "\ufeff \r\n", "is empty"),
    "fence": (lambda text: f"```json\n{text}\n```\n", "Markdown code fence at line 1, column 1; keep only"),
    "closing-fence": (lambda text: f"{text}\n```", "Markdown code fence"),
    "chat": (lambda text: f"# Answer\nHere it is:\n\n```\n{text}\n```", "Markdown code fence at line 4"),
    "first-comment": (lambda text: f"\ufeff// ```mine```\n{text}", "comment at line 1, column 1; remove it"),
    "last-comment": (lambda text: f"{text} # done", "comment"),
    "inner-comment": (lambda text: text.replace("\n", " /* a */\r\n", 1), "comment at line 1, column 3"),
    "comment-in-data": (lambda text: text.replace(" 2\n", " 2 // width\n"), "comment"),
    "comment-with-marks": (lambda text: text.replace(" 2\n", ' 2 // 3" [wide {\n'), "comment"),
    "comma": (lambda text: text.replace(" 2\n", " 2,\n"), "comma before a closing bracket"),
    "quotes": (lambda text: text.replace('"', "'"), "single or curly quote at line 2"),
}


def spoil(document, slip):
    change, words = SLIPS[slip]
    return change(json.dumps(document, indent=1)).encode(), words


@pytest.fixture(scope="module")
def served(server):
    server.upload("m", times(2))
    return server


@pytest.mark.parametrize("slip", SLIPS)
@pytest.mark.parametrize(
    ("method", "path", "document", "status"),
    [
        ("POST", "/models/m/infer", {"inputs": {"x": [[1, 2]]}}, 400),
        ("POST", "/v2/models/m/infer", {"inputs": [tensor("x", [1, 2], [1, 2])]}, 400),
        ("POST", "/v1/models/m:predict", {"instances": [[1, 2]]}, 400),
        ("PATCH", "/models/m/settings", {"max_batch_rows": 2}, 400),
        ("PUT", "/models/s/spec", SPEC, 422),
        ("POST", "/build", SPEC, 422),
    ],
    ids=["plain", "v2", "v1", "settings", "spec", "build"],
)
def test_every_route(served, method, path, document, status, slip):
    body, words = spoil(document, slip)
    reply = served.http.request(method, path, content=body)
    if method == "PATCH" and not body:  # it has always meant no change
        assert reply.status_code == 200
    else:
        assert words in refusal(reply, status)


def test_a_route_that_needs_no_body_takes_an_empty_one(served):
    assert served.http.post("/v2/repository/index").status_code == 200
    assert "comment" in refusal(served.http.post("/v2/repository/index", content=b"{} // all"))


def test_marks_in_strings_and_in_binary_data_are_no_slips(served):
    body = b'{"id": "http://a/#b ``` \'c\',]", "inputs": {"x": [[1, 2], [3]]}}'
    assert "ragged" in refusal(served.http.post("/models/m/infer", content=body))
    head = json.dumps({"inputs": [tensor("x", [1, 2], None) | {"parameters": {"binary_data_size": 4}}]})
    headers = {"inference-header-content-length": str(len(head))}
    assert "8 bytes" in refusal(
        served.http.post("/v2/models/m/infer", content=head + "// a", headers=headers)
    )


def test_specs_in_a_model_folder(start_server, tmp_path):
    files = {f"{slip}.json": spoil(SPEC, slip)[0] for slip in SLIPS}
    server = start_server("--models", write_tree(tmp_path / "models", {**files, "good.onnx": times(2)}))
    for slip, (_, words) in SLIPS.items():
        assert words in wait_for(lambda slip=slip: server.describe(slip)["error"])


@pytest.mark.parametrize(
    ("command", "slip"),
    [("validate", "fence"), ("infer m", "empty"), ("infer m", "first-comment")],
)
def test_files_on_the_command_line(tmp_path, command, slip):
    text, words = spoil(SPEC, slip)
    done = run_cli(*command.split(), write_tree(tmp_path, {"file.json": text}) / "file.json")
    assert done.returncode == 1
    assert words in done.stdout + done.stderr


def test_a_line_of_a_longer_file_keeps_its_number():
    with pytest.raises(json.JSONDecodeError) as raised:
        json.loads('{"a": None}')
    assert explain_json_error("a.jsonl", raised.value, first_line=7) == (
        "a.jsonl is not valid JSON: it has a word of Python's at line 7, column 7; write true, false or null."
    )
