"""`opserve bench`, and what `opserve timings --compare` makes of versions with different traffic."""

import json
import re

import pytest

from opserve.cli.examples import find_examples
from opserve.errors import BadRequest
from support.models import parse
from support.servers import run_cli
from support.timings import read_timings, sampled

DOZE = '(float[1,T] x) => (float[1,T] y) {{ ["/block/doze"] y = user.Doze<pace = {}>(x) }}'
BODIES = [{"inputs": {"x": [[1, 2]]}}, {"inputs": {"x": [[3]]}, "outputs": ["y"]}]
LINES = "".join(json.dumps(body) + "\n" for body in BODIES)


def command(server, *arguments):
    done = run_cli(*arguments, "--url", server.url)
    assert done.returncode == 0, done.stderr
    return done.stdout


def headline_ms(printed, version):
    return float(re.search(rf"version {version}: ([\d.]+) ms a run on the input sizes", printed)[1])


def test_the_faster_version_is_not_blamed_for_longer_inputs(op_server, tmp_path):
    for number, (pace, length) in enumerate([(4.0, 5), (1.0, 100)], 1):
        op_server.upload("rivals", parse(DOZE.format(pace)))
        for _ in range(2):
            op_server.infer("rivals", {"x": [[1] * length]})
        sampled(op_server, f"rivals/versions/{number}")
    printed = command(op_server, "timings", "rivals", "--compare", 1)
    assert "cannot be compared: they have run inputs of different sizes" in printed
    assert all(text in printed for text in ("x [1, 5]", "x [1, 100]", "opserve bench rivals --version 2"))

    (examples := tmp_path / "examples.jsonl").write_text(json.dumps({"inputs": {"x": [[1] * 5]}}))
    benched = command(op_server, "bench", "rivals", "--compare", 1, "--examples", examples, "--requests", 10)
    assert len(re.findall(r"^ +[12] +10 +[\d.]+ ms", benched, re.MULTILINE)) == 2
    printed = command(op_server, "timings", "rivals", "--compare", 1, "--by", "group")
    assert headline_ms(printed, 2) < headline_ms(printed, 1)
    assert "(11 of its 13 runs)" in printed
    assert re.search(r"/block +[\d.]+ ms +[\d.]+ ms +-[\d.]+ ms", printed)
    assert "decode" not in printed  # the stages are of all sizes


def test_a_version_without_traffic_gets_timings(op_server):
    op_server.upload("unused", parse("(float[N,3] x) => (float[N,3] y) { [sine] y = Sin(x) }"))
    result = json.loads(command(op_server, "bench", "unused", "--json"))
    [version] = result["versions"]
    assert (result["examples"], version["version"], version["requests"]) == ("made-up input", 1, 100)
    assert [node["name"] for node in version["timings"]["nodes"]] == ["sine"]

    op_server.http.patch("/models/unused/settings", json={"example": {"inputs": {"x": [[1, 2, 3]] * 5}}})
    assert "from the example setting" in command(
        op_server, "bench", "unused", "--requests", 3, "--by", "size"
    )
    assert [size["shapes"] for size in read_timings(op_server, "unused")["sizes"]] == [{"x": [5, 3]}]


def test_an_example_that_fails_is_named(op_server, tmp_path):
    op_server.upload("picky", parse(DOZE.format(0.0)))
    (examples := tmp_path / "examples.jsonl").write_text(LINES + '\n{"inputs": {"z": 1}}\n')
    done = run_cli("bench", "picky", "--examples", examples, "--url", op_server.url)
    assert done.returncode == 1
    assert f"Line 4 of {examples} failed on version 1" in done.stderr


def read(tmp_path, content, name="examples.jsonl", datatype="FP32"):
    (file := tmp_path / name).write_bytes(content)
    model = {"inputs": [{"name": "x", "datatype": datatype, "shape": ["N", 1]}], "outputs": []}
    return [(example.inputs, example.outputs) for example in find_examples(file, model)[1]]


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        ("\n" + LINES.replace("\n", " \r\n\r\n")).encode("utf-8-sig"),
        LINES.encode("utf-16"),
        json.dumps(BODIES, indent=2).encode(),
    ],
)
def test_examples_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == [({"x": [[1, 2]]}, None), ({"x": [[3]]}, ["y"])]


def test_plain_lines_for_a_text_model(tmp_path):
    examples = read(tmp_path, "a café\r\n\r\n42\r\n".encode(), "texts.txt", "BYTES")
    assert examples == [({"x": [["a café"]]}, None), ({"x": [["42"]]}, None)]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"\n", "empty"),
        (f"```json\n{LINES}```".encode(), "Markdown"),
        (f"{LINES}// the end".encode(), "comment"),
        (f"{LINES}[1]".encode(), "Line 3 .* must be a JSON object"),
        (b'{"inputs": {"x": [["caf\xe9"]]}}', "UTF-8"),
    ],
)
def test_a_faulty_file_is_explained(tmp_path, content, said):
    with pytest.raises(BadRequest, match=said):
        read(tmp_path, content)
