"""The manual's curl sessions are run against the example models, and its links lead somewhere."""

import re
import subprocess

import pytest

from support.servers import ROOT, Server, require_program
from support.stores import write_tree
from support.versions import ask, times, times_with_data

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_SESSIONS = ["README.md", "docs/inference.md", "docs/models.md"]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("examples"), "--models", ROOT / "models") as running:
        yield running


def run(command, server, folder=None):
    require_program("curl")
    script = command.replace("localhost:8000", server.address)
    return subprocess.run(
        ["bash", "-ec", script], cwd=folder, capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.parametrize("page", WITH_SESSIONS)
def test_sessions_print_what_the_page_shows(examples, page):
    sessions = re.findall(r"```console\n\$ (curl .*?)\n([^\n]*)\n```", (ROOT / page).read_text(), re.S)
    assert sessions
    for command, shown in sessions:
        assert run(command, examples).strip() == shown


def test_the_upload_commands(examples, tmp_path):
    files = times_with_data(3, "big.onnx.data")
    write_tree(
        tmp_path, {"model.onnx": times(2).SerializeToString(), "big.onnx": files.pop("model.onnx"), **files}
    )
    commands = re.search(r"```sh\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.S)[1]
    assert '"valid":true' in run(commands, examples, tmp_path)
    assert (ask(examples, "mine"), ask(examples, "big")) == ((1, 2), (1, 3))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor
