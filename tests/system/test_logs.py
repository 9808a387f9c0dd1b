"""Tracebacks in the log say where an error arose, and quote no tensor."""

import sys
from subprocess import run

import pytest

from support.models import parse

FAILING_REQUEST = """
import logging, sys
from opserve.system.logs import configure_logging

configure_logging(sys.argv[1], "info")
try:
    float(sys.argv[2])
except ValueError:
    logging.getLogger("opserve").exception("A request failed.", extra={"request_id": "mine"})
"""


def test_the_debug_log_has_an_ops_traceback_without_its_message(op_server):
    op_server.upload("refusing", parse("(float[1] x) => (float[1] y) { y = user.Nap(x) }"))
    before = len(op_server.log)
    assert "-424242" in op_server.post("refusing", {"x": [-424242]}).json()["error"]
    logged = op_server.log[before:]
    assert "nap.py" in logged
    assert "\nValueError\n" in logged
    assert "424242" not in logged


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_an_unexpected_failure_of_a_request_quotes_no_value(log_format):
    logged = run([sys.executable, "-c", FAILING_REQUEST, log_format, "private"], capture_output=True).stderr
    assert b"ValueError" in logged
    assert b"private" not in logged
