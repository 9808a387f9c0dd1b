"""The examples of docs/store.md and docs/triton.md."""

import re
import shlex
import subprocess

from support.servers import ROOT, require_program
from support.stores import write_tree
from support.versions import ask, times


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def test_versions(server, tmp_path):
    require_program("curl")
    write_tree(tmp_path, {"first.onnx": times(10), "second.onnx": times(20)})
    script = example("store.md", "sh").replace(
        "127.0.0.1:8000/models/demo", f"{server.address}/models/store-demo"
    )
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    assert (tmp_path / "saved.onnx").read_bytes() == (tmp_path / "second.onnx").read_bytes()
    assert (ask(server, "store-demo"), server.describe("store-demo")["versions"]) == ((1, 10), [1])


def test_a_triton_repository(start_server, tmp_path):
    repository, model, *paths = (line.split()[0] for line in example("triton.md", "text").splitlines())
    write_tree(tmp_path / repository / model, {path: times(10) if "onnx" in path else "" for path in paths})
    _, _, *flags = shlex.split(example("triton.md", "sh"))
    assert ask(start_server(*flags), "classifier") == (2, 10)
