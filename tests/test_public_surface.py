"""Whatever a release made public stays. public_surface.txt lists it, and additions pass.

At a release, `PYTHONPATH=tests python tests/test_public_surface.py` adds what is new to that file.
"""

import inspect
import tempfile
from pathlib import Path

import pytest

import opserve
from support.surface_facts import broken
from support.surface_http import http_facts
from support.surface_python import python_facts

PINNED = Path(__file__).with_name("public_surface.txt")
RELEASED = set(PINNED.read_text().splitlines())


def test_nothing_released_is_gone(tmp_path):
    breaks = broken(RELEASED, {*python_facts(), *http_facts(tmp_path)})
    assert not breaks, "\n".join(breaks)


def test_a_removed_method_is_noticed(monkeypatch):
    before = set(python_facts())
    monkeypatch.delattr(opserve.Client, "close")
    assert "gone: python opserve.Client.close" in broken(before, set(python_facts()))


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda self, name, version=None, new=None: None, []),
        (lambda self, name=None, version=None: None, []),
        (lambda self, name, version: None, ["new: requires version"]),
        (lambda self, name, version=None, *, new: None, ["new: requires new"]),
        (lambda self, name, *, version=None: None, ["gone: takes version at 1"]),
        (lambda self, name, /, version=None: None, ["gone: takes name by name"]),
        (lambda self, name, new=None, version=None: None, ["gone: takes version at 1"]),
    ],
    ids=lambda value: str(inspect.signature(value)) if callable(value) else "",
)
def test_which_changes_of_arguments_are_breaks(monkeypatch, changed, breaks):
    monkeypatch.setattr(opserve.Client, "delete", lambda self, name, version=None: None)
    before = set(python_facts())
    monkeypatch.setattr(opserve.Client, "delete", changed)
    found = broken(before, set(python_facts()))
    assert [line.replace("python opserve.Client.delete ", "") for line in found] == breaks


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        current = {*python_facts(), *http_facts(folder)}
    if breaks := broken(RELEASED, current):
        raise SystemExit("\n".join(breaks))
    PINNED.write_text("".join(f"{fact}\n" for fact in sorted(current)))
