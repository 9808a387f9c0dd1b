"""Follows docs/tutorial.md in an empty folder, and compares what it shows with scikit-learn's own answers."""

import contextlib
import json
import os
import re
import runpy
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from support.servers import OPSERVE, ROOT, Server, require_program

PAGE = (ROOT / "docs/tutorial.md").read_text()
# Each code block, with the name that the sentence before it says to save it as.
BLOCKS = re.findall(r"(?:as\s`(\S+)`:\n\n)?```(\w+)\n(.*?)```", PAGE, re.DOTALL)
FILES = {name: text for name, _, text in BLOCKS if name}


class Step(NamedTuple):
    command: str
    shown: str
    printed: str


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tutorial")


@pytest.fixture(scope="module")
def steps(folder):
    """Every command of the second terminal, in order. The server gets a free port in place of 8000."""
    require_program("curl")
    done, saved = [], []
    with contextlib.ExitStack() as first_terminal:
        for name, language, text in BLOCKS:
            if name:
                saved.append(name)
                (folder / name).write_text(text)
            elif text.startswith("opserve serve"):
                first_terminal.close()
                server = first_terminal.enter_context(Server(folder, *shlex.split(text)[2:]))
            elif language == "console":
                for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                    done.append(Step(command, shown, run(command, saved, folder, server)))
            else:
                assert text == "pip install scikit-learn skl2onnx pandas pyarrow\n", (
                    "the only block that is not run"
                )
    return done


def run(command, saved, folder, server):
    for name in saved:
        (folder / name).write_text(FILES[name].replace("localhost:8000", server.address))
    path = f"{Path(OPSERVE).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-c", command.replace("localhost:8000", server.address)],
        cwd=folder,
        env={**os.environ, "PATH": path, "OPSERVE_URL": server.url},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, ""), command
    return result.stdout


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The scikit-learn model of the page's script."""
    with contextlib.chdir(tmp_path_factory.mktemp("trained")):
        Path("export.py").write_text(FILES["export.py"])
        return runpy.run_path("export.py")["model"]


def starting(steps, start):
    return [step for step in steps if step.command.startswith(start)]


def flowers_in(text):
    return json.loads(re.search(r"\[\[.*?\]\]", text)[0])


def cautious_labels(trained, flowers):
    threshold = json.loads(FILES["cautious.json"])["nodes"][-1]["attributes"]["threshold"]
    is_sure = trained.predict_proba(flowers).max(axis=1) >= threshold
    return np.where(is_sure, trained.predict(flowers), "unsure").tolist()


def test_commands_print_what_the_page_shows(steps):
    with_figures = starting(steps, ("curl -s localhost:8000/models/iris/infer", "opserve timings"))
    exact = [step for step in steps if step not in with_figures]
    assert len(exact) >= 8
    for step in exact:
        assert step.printed.strip() == step.shown.strip(), step.command


def test_the_answer_to_curl_is_scikit_learns(steps, trained):
    (step,) = starting(steps, "curl -s localhost:8000/models/iris/infer")
    flowers = flowers_in(step.command)
    for reply in json.loads(step.shown), json.loads(step.printed):
        assert_allclose(reply["outputs"].pop("probabilities"), trained.predict_proba(flowers), atol=1e-5)
        labels = trained.predict(flowers).tolist()
        assert reply == {"model": "iris", "version": 1, "outputs": {"label": labels}}


def test_the_op_changes_a_label_and_the_rollback_restores_it(steps, trained):
    flowers = flowers_in(FILES["call.py"])
    plain, cautious = trained.predict(flowers).tolist(), cautious_labels(trained, flowers)
    assert plain != cautious
    shown = [step.shown for step in starting(steps, "python call.py")]
    assert shown == [f"{plain}\n", f"{cautious}\n", f"{plain}\n"]
    (by_number,) = starting(steps, "opserve infer")
    assert json.loads(by_number.shown)["outputs"] == {
        "label": cautious_labels(trained, flowers_in(by_number.command))
    }


def test_the_timings_have_the_rows_that_the_page_shows(steps):
    def without_figures(text):
        """The words of each line. Lines are sorted, because the slowest node may be any."""
        return sorted(re.findall(r"\b(?![um]s\b)[A-Za-z]\w+", line) for line in text.splitlines())

    (step,) = starting(steps, "opserve timings")
    assert "LinearClassifier" in step.printed
    assert without_figures(step.printed) == without_figures(step.shown)


def test_the_scored_files_hold_the_pipelines_own_answers(steps, folder):
    with contextlib.chdir(folder):
        model = runpy.run_path("churn.py")["model"]
    scored, offers = pd.read_csv(folder / "scored.csv"), pd.read_csv(folder / "offers.csv")
    chances = model.predict_proba(pd.read_csv(folder / "new.csv").fillna({"region": "unknown"}))[:, 1]
    assert_allclose(scored["output_probability_yes"], chances, atol=1e-5)
    assert offers["offer"].tolist() == (chances > 0.2).tolist()
