"""No change to a model touches the disk from the event loop, where it would hold up all inference."""

from support.servers import wait_for
from support.stores import write_tree
from support.versions import ask, times, times_with_data

# Python runs this as the server starts. It reports the file operations of the event loop's thread.
AUDIT = """
import asyncio, os, sys

EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.scandir", "shutil.rmtree"}

def audit(event, arguments):
    if event in EVENTS and asyncio._get_running_loop() and os.environ["WATCHED"] in str(arguments[0]):
        os.write(2, f"Blocked by {event} {arguments[0]}\\n".encode())

sys.addaudithook(audit)
os.write(2, b"Auditing\\n")
"""
SPEC = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": ["N", 2]}],
    "nodes": [{"op": "Mul", "inputs": ["x", 3], "outputs": ["y"]}],
    "outputs": ["y"],
}


def test_files_are_written_and_removed_on_other_threads(start_server, tmp_path):
    write_tree(tmp_path, {"hooks/sitecustomize.py": AUDIT, "models/flat.onnx": times(10), "temporary/x": ""})
    folders = {"PYTHONPATH": tmp_path / "hooks", "TMPDIR": tmp_path / "temporary", "WATCHED": tmp_path}
    server = start_server("--models", tmp_path / "models", env={k: str(v) for k, v in folders.items()})
    assert "Auditing" in server.log
    assert server.http.get("/v2/models/flat").is_success
    start = len(server.log)

    server.upload("m", times(2))
    server.upload("m", SPEC)
    parts = [("files", item) for item in times_with_data(4, "weights/k.bin").items()]
    server.http.put("/models/m", files=parts).raise_for_status()
    assert server.http.put("/models/m", content=b"no model").status_code == 422
    server.http.post("/validate", content=times(5).SerializeToString()).raise_for_status()
    server.http.post("/build", json=SPEC).raise_for_status()
    server.http.get("/models/m/onnx").raise_for_status()
    server.http.delete("/models/m").raise_for_status()
    (tmp_path / "models/flat.onnx").unlink()
    wait_for(lambda: ask(server, "flat") == 404 and not list(tmp_path.glob("temporary/opserve-*/*")))

    blocked = [line for line in server.log[start:].splitlines() if line.startswith("Blocked")]
    assert [line for line in blocked if "/hooks" not in line] == []  # imports look there
