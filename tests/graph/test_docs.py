"""The examples of docs/specs.md and docs/builder.md, and those in models/."""

import doctest
import json
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris

from support.servers import ROOT, Server

# Each spec of the page, with the text that follows it in its section.
EXAMPLES = re.findall(r"```json\n(.*?)```(.*?)(?=\n## |\Z)", (ROOT / "docs/specs.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("examples"), "--models", ROOT / "models") as running:
        yield running


@pytest.mark.parametrize(("text", "prose"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_each_spec_of_the_page_does_what_it_says(examples, text, prose):
    reply = examples.http.put("/models/page/spec", content=text)
    if rows := re.findall(r"^\| `(/.*?)` \| `(\w+)` \| (.*) \|$", prose, re.MULTILINE):
        assert [(p["path"], p["code"], p["message"]) for p in reply.json()["problems"]] == rows
        return
    assert reply.status_code == 201, reply.text
    calls = re.findall(r"`(\{[^`]*\})` gives `(\{[^`]*\})`", prose)
    assert calls
    for request, answer in calls:
        assert examples.infer("page", json.loads(request)) == json.loads(answer)


def test_the_builder_page():
    outcome = doctest.testfile(str(ROOT / "docs/builder.md"), module_relative=False)
    assert (outcome.failed, outcome.attempted > 10) == (0, True)


def test_add_vectors(examples):
    assert examples.infer("add_vectors", {"a": [[1, 2, 3]], "b": [[10, 20, 30]]}) == {"c": [[11, 22, 33]]}


def test_linear_classifier(examples):
    iris = load_iris()
    outputs = examples.infer("linear_classifier", {"features": iris.data.tolist()})
    assert np.mean(iris.target_names[iris.target] == outputs["label"]) > 0.95
    assert_allclose(np.sum(outputs["probabilities"], axis=1), 1, rtol=1e-5)


def test_svm(examples):
    points = np.random.default_rng(0).uniform(-2, 2, (50, 2))
    vectors = np.array([[-1, 1], [1, -1], [-1, -1], [1, 1]])
    margins = np.exp(-0.5 * ((points[:, None] - vectors) ** 2).sum(2)) @ [1, 1, -1, -1]
    outputs = examples.infer("svm", {"point": points.tolist()})
    assert outputs["label"] == ["same" if a * b > 0 else "different" for a, b in points]
    assert_allclose(np.abs(outputs["scores"]), np.abs([margins, margins]).T, atol=1e-5)
