import subprocess
import sys
from pathlib import Path

from support.versions import times

CONFIGURATION = """
[checks]
enabled = false
not_a_server_error = { enabled = true, expected-statuses = ["2xx", "3xx", "4xx", "503", "504"] }

[[operations]]
include-method = ["GET", "PATCH", "POST", "PUT"]
parameters = { "path.name" = "known", "path.version" = 1 }

[[operations]]
include-path-regex = "unload"
parameters = { "path.name" = "other" }
"""


def test_schemathesis_finds_no_server_error(start_server, tmp_path):
    server = start_server()
    server.upload("known", times(2))
    # Made-up names would only ever meet a 404, so the routes that keep the model get its name.
    (tmp_path / "schemathesis.toml").write_text(CONFIGURATION)
    flags = "--seed 1 --max-examples 8 --phases examples,fuzzing --generation-database none"
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{server.url}/openapi.json",
        *flags.split(),
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]
    assert "status=500" not in server.log
    assert "Traceback" not in server.log
