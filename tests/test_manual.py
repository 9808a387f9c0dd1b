"""The manual's shell sessions are run against the example models, and its links lead somewhere."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from support.servers import OPSERVE, ROOT, Server, require_program
from support.stores import write_tree
from support.versions import ask, times, times_with_data

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_SESSIONS = [
    "README",
    "batching",
    "client",
    "inference",
    "inspect",
    "models",
    "monitoring",
    "rollout",
    "tables",
    "validation",
]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("examples"), "--models", ROOT / "models") as running:
        yield running


def blocks(page, language):
    return "".join(re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S))


def run(command, server, folder, **variables):
    require_program("curl")
    path = f"{Path(OPSERVE).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        ["bash", "-ec", command.replace("localhost:8000", server.address)],
        cwd=folder,
        env={**os.environ, "PATH": path, "OPSERVE_URL": server.url, **variables},
        capture_output=True,
        text=True,
        check=True,
    )


@pytest.mark.parametrize("page", [p for p in PAGES if p.stem in WITH_SESSIONS], ids=lambda page: page.name)
def test_sessions_print_what_the_page_shows(examples, page, tmp_path):
    (tmp_path / "models").symlink_to(ROOT / "models")
    # A command goes on in the indented lines that follow it.
    sessions = re.findall(r"^\$ (.*\n(?: .*\n)*)((?:[^$].*\n)*)", blocks(page, "console"), re.M)
    assert sessions
    for command, shown in sessions:
        result = run(command, examples, tmp_path)
        assert (result.stdout + result.stderr).strip() == shown.strip()


def test_the_upload_commands(examples, tmp_path):
    files = times_with_data(3, "big.onnx.data")
    write_tree(
        tmp_path, {"model.onnx": times(2).SerializeToString(), "big.onnx": files.pop("model.onnx"), **files}
    )
    assert '"valid":true' in run(blocks("docs/models.md", "sh"), examples, tmp_path).stdout
    assert (ask(examples, "mine"), ask(examples, "big")) == ((1, 2), (1, 3))


def test_the_upload_with_a_token(start_server, tmp_path):
    write_tree(tmp_path, {"model.onnx": times(2).SerializeToString()})
    server = start_server(env={"OPSERVE_ADMIN_TOKEN": "right"})
    command = blocks("docs/security.md", "sh")
    assert '"unauthorized"' in run(command, server, tmp_path, OPSERVE_ADMIN_TOKEN="wrong").stdout
    run(command, server, tmp_path, OPSERVE_ADMIN_TOKEN="right")
    assert ask(server, "mine") == (1, 2)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor


def test_the_grpc_example(start_server, capsys):
    server = start_server("--models", ROOT / "models", "--grpc-port", 0)
    exec(blocks("docs/grpc.md", "python").replace("localhost:8001", server.grpc_address), {})
    assert capsys.readouterr().out.strip() == server.describe("svm")["outputs"][0]["name"]
