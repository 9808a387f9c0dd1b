"""Each way to install gives a server that runs a compiled op from outside the checkout."""

import re
import subprocess
import sys

import pytest

from support import servers
from support.servers import ROOT, require_program


def build(kind, folder):
    subprocess.run([sys.executable, "-m", "build", f"--{kind}", "--outdir", folder, ROOT], check=True)
    return next(folder.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_install(tmp_path, monkeypatch, start_server, kind):
    require_program("git")
    source = f"git+file://{ROOT}" if kind == "git" else build(kind, tmp_path / "dist")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "--quiet", source], check=True, cwd=tmp_path)
    monkeypatch.setattr(servers, "OPSERVE", str(tmp_path / "venv/bin/opserve"))
    server = start_server("--models", ROOT / "models")
    assert server.infer("add_vectors", {"a": [[1, 2, 3]], "b": [[1, 1, 1]]}) == {"c": [[2, 3, 4]]}
    assert [server.http.get(page, follow_redirects=True).status_code for page in ("/ui", "/docs")] == [
        200,
        200,
    ]


@pytest.mark.slow
def test_the_manuals_way_to_another_build(tmp_path, monkeypatch, start_server):
    commands = re.search(r"```sh\n(pip install .*?)```", (ROOT / "docs/accelerators.md").read_text(), re.S)[1]
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    without_nvidia = commands.replace("[cuda,cudnn]", "")  # they take gigabytes
    subprocess.run(["bash", "-ec", f". {tmp_path}/venv/bin/activate\n{without_nvidia}"], check=True, cwd=ROOT)
    monkeypatch.setattr(servers, "OPSERVE", str(tmp_path / "venv/bin/opserve"))
    server = start_server("--models", ROOT / "models", env={"OTEL_TRACES_EXPORTER": "console"})
    assert server.infer("add_vectors", {"a": [[1, 2, 3]], "b": [[1, 1, 1]]}) == {"c": [[2, 3, 4]]}
    refusal = server.http.patch("/models/svm/settings", json={"providers": ["CUDAExecutionProvider"]})
    assert "CUDAExecutionProvider did not start" in refusal.text
    assert "needs opserve's 'otel' extra" in server.log
    assert "'grpc' extra" in servers.run_cli("serve", "--grpc-port", "0", cwd=tmp_path).stderr
