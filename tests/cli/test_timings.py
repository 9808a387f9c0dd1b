"""`opserve timings`."""

import functools
import json
import re
import shlex

import pytest

from support.models import parse
from support.servers import ROOT, run_cli
from support.timings import sampled


@pytest.fixture(scope="module")
def timings(op_server):
    """Version 2 is slower than version 1, and has another node with a name that a terminal would obey."""
    graph = "(float[1] x) => (float[1] y) {{ [wait] h = user.Nap<ms = {}>(x) [{}] y = Neg(h) }}"
    op_server.upload("shown", parse(graph.format(2.0, "flip")))
    op_server.infer("shown", {"x": [0]})
    sampled(op_server, "shown")
    op_server.upload("shown", parse(graph.format(80.0, '"[red]\x1b[2J"')))
    op_server.infer("shown", {"x": [0]})
    sampled(op_server, "shown")

    @functools.cache
    def run(*arguments):
        done = run_cli("timings", "shown", "--url", op_server.url, *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_a_table_with_bars_and_the_stages(timings):
    printed = timings()
    assert "shown version 2" in printed
    assert re.search(r"wait +Nap +1 +[\d.]+ ms .*% +█{16}", printed)
    assert "[red]\\x1b[2J" in printed
    assert "\x1b" not in printed
    assert all(
        re.search(rf"^ *{stage} ", printed, re.MULTILINE) for stage in ("decode", "queue", "run", "encode")
    )


def test_two_versions_side_by_side(timings):
    printed = timings("--version", "2", "--compare", "1")
    assert re.search(r"version 1 +version 2 +change", printed)
    assert re.search(r"wait +Nap +[\d.]+ ms +[\d.]+ ms +\+[\d.]+ ms +█{8}", printed)
    assert re.search(r"flip +Neg +[\d.]+ .s +- +-", printed)


def test_the_top_op_types_of_one_version(timings):
    printed = timings("--version", 1, "--by", "op", "--top", 1)
    assert "shown version 1" in printed
    assert "and 1 more" in printed
    assert "wait" not in printed


def test_json_is_the_servers_own(timings, op_server):
    assert json.loads(timings("--json"))["nodes"] == sampled(op_server, "shown")["nodes"]


def test_the_manual_has_working_commands_and_names_every_field(timings, op_server):
    manual = (ROOT / "docs/timings.md").read_text()
    commands = re.findall(r"^opserve timings minilm(.*)$", manual, re.MULTILINE)
    assert commands
    for arguments in commands:
        assert "Nap" in timings(*shlex.split(arguments))
    report = sampled(op_server, "shown")
    fields = (*report, *(field for rows in ("nodes", "groups", "sizes") for field in report[rows][0]))
    assert [field for field in fields if f"`{field}`" not in manual] == []


def test_an_unknown_model_is_a_message(op_server):
    done = run_cli("timings", "nowhere", "--url", op_server.url)
    assert done.returncode == 1
    assert "nowhere" in done.stderr
    assert "Traceback" not in done.stderr
