"""Builds one repository into a folder for `opserve serve --pull`, and prints the outcome as JSON."""

import contextlib
import json
import sys
from pathlib import Path

from opserve.errors import OpserveError
from opserve.hub.building import build
from opserve.hub.choices import Choices

if __name__ == "__main__":
    try:
        with contextlib.redirect_stdout(sys.stderr):
            outcome = build(sys.argv[1], Choices(), Path(sys.argv[2]))._asdict()
    except OpserveError as error:
        outcome = {"error": error.message}
    print(json.dumps(outcome))
