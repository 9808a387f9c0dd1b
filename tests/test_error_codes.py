"""The table of error codes agrees with the source, and the manual with the table."""

import subprocess
import sys

import pytest

from opserve import OpserveError, Problem
from opserve.http.error_codes import BY_TOPIC, ERROR_CODES
from support.raised_codes import UntraceableCode, raised_codes
from support.servers import ROOT

NOT_IN_REPLIES = {"client", "start-up", "model state"}
# Raised as errors, but always caught and reported as problems.
CAUGHT = {"external_data_invalid", "external_data_outside"}


@pytest.fixture(scope="module")
def raised():
    patterns = "service/**/*.py", "ops/**/*.py", "service/native/*.h", "service/native/*.cpp"
    return raised_codes([file for pattern in patterns for file in ROOT.glob(pattern)])


def test_every_raised_code_is_in_the_table(raised):
    assert sorted(raised.keys() - ERROR_CODES.keys()) == []


def test_every_code_in_the_table_is_raised(raised):
    assert sorted(ERROR_CODES.keys() - raised.keys()) == []


def test_the_table_has_each_status_and_severity_that_the_source_states(raised):
    """It may have more, where the source passes a code on from a problem to an error."""
    missing = {
        code: raised.get(code, set()) - set(entry.places)
        for code, entry in ERROR_CODES.items()
        if NOT_IN_REPLIES.isdisjoint(entry.places) and code not in CAUGHT
    }
    assert {code: places for code, places in missing.items() if places} == {}


def test_no_code_is_under_two_topics():
    assert sum(map(len, BY_TOPIC.values())) == len(ERROR_CODES)


def test_the_page_is_current():
    page = subprocess.check_output([sys.executable, ROOT / "service/error_list.py"], text=True)
    assert page == (ROOT / "docs/errors.md").read_text(), "run `make docs`"


def test_codes_of_a_newer_server_are_accepted():
    error = OpserveError("No.", code="newer", problems=[Problem("error", "newest", "No.")])
    assert (error.code, error.problems[0].code) == ("newer", "newest")


def scan(folder, source, name="module.py"):
    (folder / name).write_text(source)
    return raised_codes([folder / name])


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("raise errors.NotFound('No.', code='a')", {"a": {404}}),
        ("class Busy(Unavailable):\n code = 'a'\nBusy('No.', code='b')", {"a": {503}, "b": {503}}),
        ("Problem('warning', 'a' if x else 'b', 'No.')", {"a": {"warning"}, "b": {"warning"}}),
        ("def f(how):\n Problem('error', f'load_{how}', 'No.')\nf('a')", {"load_a": {"error"}}),
        ("T = ((1, 'a'),)\ndef f():\n for _, code in T:\n  BadRequest('No.', code=code)", {"a": {400}}),
        ("BadRequest('No.', code=problem.code)", {}),
    ],
)
def test_the_scan_follows_a_code_to_its_literals(tmp_path, source, found):
    assert scan(tmp_path, source) == found


def test_the_scan_refuses_a_code_that_it_cannot_follow(tmp_path):
    with pytest.raises(UntraceableCode, match=r"module\.py:1"):
        scan(tmp_path, "BadRequest('No.', code=name.lower())")


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ('if (x) bad_request(\n    "a", "No.");', {"a": {400}}),
        ('bad_request(key == "k" ? "a" : "b", "No", x ? "c" : "d", ".");', {"a": {400}, "b": {400}}),
        ('f("//"); too_large("No.");', {"too_large": {413}}),
        ('void bad_request(const char* code);  // as in bad_request("a", "No.")', {}),
    ],
)
def test_the_scan_finds_the_codes_in_cpp(tmp_path, source, found):
    assert scan(tmp_path, source, "module.h") == found


def test_the_scan_refuses_a_cpp_code_that_is_no_literal(tmp_path):
    with pytest.raises(UntraceableCode, match=r"module\.h:2"):
        scan(tmp_path, '\nbad_request(code, "No.");', "module.h")
