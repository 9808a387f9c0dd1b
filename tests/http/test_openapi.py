import re
import subprocess
import sys
from pathlib import Path

from support.servers import ROOT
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
    flags = "--seed 1 --max-examples 4 --phases examples,fuzzing --generation-database none"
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


def test_the_examples_can_be_sent_as_they_are(start_server):
    """But for those that need a file, a model from the hub or a shadow."""
    server = start_server("--models", ROOT / "models")
    paths = server.http.get("/openapi.json").json()["paths"]
    operations = [(path, method, each) for path, methods in paths.items() for method, each in methods.items()]
    sent = 0
    for path, method, operation in operations:
        content = operation.get("requestBody", {}).get("content", {"application/json": {"schema": {}}})
        if (
            method == "delete"
            or "multipart/form-data" in content
            or re.search("embed|rerank|compar|load|optim|shared", path)
        ):
            continue
        url = path.format(**{each["name"]: each.get("example") for each in operation["parameters"]})
        reply = server.http.request(
            method, url, json=content["application/json"]["schema"].get("examples", [None])[0]
        )
        assert reply.is_success, (method, url, reply.text)
        sent += 1
    assert sent > 40


def test_a_forms_unused_fields_are_left_out(server):
    parts = {"model": ("m.onnx", times(2).SerializeToString()), "data": (None, ""), "checks": (None, "")}
    assert server.http.put("/models/form", files=parts).status_code == 201
