"""Real repositories, converted from safetensors, against sentence-transformers and transformers."""

import base64
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from openai import OpenAI
from PIL import Image
from sklearn.datasets import load_sample_images

from support.servers import ROOT, wait_for

pytestmark = pytest.mark.slow

TEXTS = [
    "A man is playing the guitar.",
    "",
    "  What a dreadful,\tboring FILM!\n",
    "The quick brown fox jumps over the lazy dog, again and again. " * 400,
    "Crème brûlée à São Paulo, naïve façade; Straße",
    "今天天气很好，我们去公园散步吧。",  # noqa: RUF001
    "I love it 😍🎉 👩‍👩‍👧",
]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """A clean install with the `export` extra. OPSERVE_TEST_EXPORT_VENV names one that is there already."""
    if given := os.environ.get("OPSERVE_TEST_EXPORT_VENV"):
        return Path(given, "bin")
    subprocess.run([sys.executable, "-m", "venv", folder := tmp_path_factory.mktemp("export")], check=True)
    packages = ["torch==2.13.0", f"{ROOT}[export]", "sentence-transformers"]
    subprocess.run([folder / "bin" / "pip", "install", "-q", *packages], check=True)
    return folder / "bin"


@pytest.fixture
def pull(programs, server):
    def run(repository, task):
        command = [
            programs / "opserve",
            "pull",
            repository,
            "--name",
            "pulled",
            "--json",
            "--url",
            server.url,
        ]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        served = json.loads(result.stdout)
        assert (served["task"], served["problems"]) == (task, [])
        # On a busy machine, the probe of a large model waits for real requests.
        assert task is None or served["batching"]["reason"].startswith("The graph keeps rows apart")
        return served

    yield run
    server.http.delete("/models/pulled")


def reference(programs, task, repository, inputs, **options):
    job = json.dumps({"task": task, "repository": repository, "inputs": inputs, **options})
    command = [programs / "python", Path(__file__).with_name("reference.py")]
    return json.loads(
        subprocess.run(command, input=job, stdout=subprocess.PIPE, text=True, check=True).stdout
    )


def assert_same_embeddings(server, expected, **options):
    client = OpenAI(base_url=f"{server.url}/v1", api_key="none")
    found = np.array(
        [
            row.embedding
            for row in client.embeddings.create(model="pulled", input=TEXTS, extra_body=options).data
        ]
    )
    lengths = [np.linalg.norm(side, axis=1) for side in (found, expected)]
    assert ((found * expected).sum(axis=1) / lengths[0] / lengths[1]).min() >= 0.9999
    assert_allclose(*lengths, rtol=1e-3)


@pytest.mark.parametrize(
    "repository",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_embeddings(programs, server, pull, repository):
    pull(repository, "embedding")
    assert_same_embeddings(server, expected := reference(programs, "embedding", repository, TEXTS))
    if repository.endswith("/all-MiniLM-L6-v2"):
        pull("Xenova/all-MiniLM-L6-v2", "embedding")
        assert_same_embeddings(server, expected)


def test_every_pooling_with_a_dense_layer_and_prompts(programs, server, pull, tmp_path):
    reference(
        programs, "save_with_every_module", "sentence-transformers/all-MiniLM-L6-v2", folder := str(tmp_path)
    )
    pull(folder, "embedding")
    for options in ({}, {"prompt_name": "query"}):
        assert_same_embeddings(server, reference(programs, "embedding", folder, TEXTS, **options), **options)


def test_reranking(programs, server, pull):
    pull(repository := "cross-encoder/ms-marco-MiniLM-L6-v2", "rerank")
    queries = ["Who plays an instrument?", "", TEXTS[3][:2500]]
    expected = reference(
        programs, "rerank", repository, [(query, text) for query in queries for text in TEXTS]
    )
    for query, scores in zip(queries, np.reshape(expected, (3, -1)), strict=True):
        reply = server.http.post("/v1/rerank", json={"model": repository, "query": query, "documents": TEXTS})
        results = sorted(reply.json()["results"], key=lambda result: result["index"])
        assert_allclose([result["relevance_score"] for result in results], scores, atol=1e-3)


def assert_same_classes(served, outputs, expected):
    names = served["labels"]["probabilities"]
    assert outputs["label"] == [row[0]["label"] for row in expected]
    assert_allclose(outputs["score"], [row[0]["score"] for row in expected], atol=1e-3)
    for found, row in zip(outputs["probabilities"], expected, strict=True):
        assert_allclose(
            [found[names.index(each["label"])] for each in row], [each["score"] for each in row], atol=1e-3
        )


def test_text_classification(programs, server, pull):
    served = pull(
        repository := "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification"
    )
    expected = reference(programs, "text-classification", repository, TEXTS)
    assert_same_classes(served, server.infer("pulled", {"text": TEXTS}), expected)


@pytest.mark.parametrize("repository", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_image_classification(programs, server, pull, repository, tmp_path):
    temple, flower = map(Image.fromarray, load_sample_images().images)
    turned = Image.Exif()
    turned[0x0112] = 6
    temple.save(tmp_path / "wide.jpg")
    flower.crop((180, 0, 471, 427)).save(tmp_path / "portrait.png")
    temple.convert("L").save(tmp_path / "grey.jpg")
    flower.resize((97, 61)).save(tmp_path / "turned.jpg", exif=turned)
    files = sorted(tmp_path.iterdir())
    served = pull(repository, "image-classification")
    outputs = server.infer(
        "pulled", {"image": [base64.b64encode(file.read_bytes()).decode() for file in files]}
    )
    assert_same_classes(
        served, outputs, reference(programs, "image-classification", repository, list(map(str, files)))
    )


def test_another_task_is_served_with_its_tensors(pull):
    served = pull("dslim/bert-base-NER", None)
    assert "raw tensors" in served["notes"][0]
    assert [port["name"] for port in served["outputs"]] == ["logits"]


def test_the_manuals_search(programs, start_server, monkeypatch, capsys):
    monkeypatch.setattr("support.servers.OPSERVE", programs / "opserve")
    page = (ROOT / "docs/hub.md").read_text()
    server = start_server(*re.search(r"opserve serve (--pull .*)", page)[1].split(), wait=False)
    wait_for(lambda: "Ready" in server.log or server.process.poll() is not None, 600)
    assert server.process.poll() is None, server.log
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1].replace("localhost:8000", server.address), {})
    assert capsys.readouterr().out.startswith("Bread goes stale")
