"""Pulled models through a real server, with OpenAI's own client."""

import json
import os
import re
import socket
from unittest.mock import ANY

import numpy as np
import openai
import pytest
from numpy.testing import assert_allclose

from support.merging import GATHER
from support.raw_http import together
from support.repositories import (
    HEAD,
    LIMIT,
    TOKENIZER,
    classes,
    classifier,
    encoder,
    hidden,
    modules,
    unit,
    write,
)
from support.servers import ROOT, Server, run_cli
from support.specs import node, port, spec
from support.versions import times

TEXTS = ["cat purrs", "", "dog barks dog", "cat " * 40, "dog"]
PROMPTS = {"config_sentence_transformers.json": {"prompts": {"query": "query : "}}}


def embedded(texts):
    return [unit(hidden(text).mean(axis=0)) for text in texts]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    write(folder / "tiny", encoder(), modules("Normalize") | PROMPTS)
    write(
        folder / "ranker",
        classifier(1),
        classes("a", sentence_transformers={"activation_fn": "torch.nn.Identity"}),
    )
    with Server(folder, "--pull", "tiny", "--pull", "ranker", env={"OPSERVE_API_TOKEN": "key"}) as running:
        running.http.headers["authorization"] = "Bearer key"
        running.upload("plain", times(2))
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0)


def vectors(reply):
    assert [row.index for row in reply.data] == list(range(len(reply.data)))
    return np.array([row.embedding for row in reply.data])


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "user": "somebody"}])
def test_embeddings_and_their_usage(client, options):
    reply = client.embeddings.create(model="tiny", input=TEXTS, **options)
    assert_allclose(vectors(reply), embedded(TEXTS), atol=1e-6)
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (
        "tiny",
        14 + LIMIT,
        14 + LIMIT,
    )


def test_one_text_fewer_dimensions_and_a_prompt(client):
    reply = client.embeddings.create(
        model="tiny", input="cat", dimensions=4, extra_body={"prompt_name": "query"}
    )
    assert_allclose(vectors(reply), [unit(hidden("query : cat").mean(axis=0)[:4])], atol=1e-6)
    assert reply.usage.total_tokens == 5


def test_a_text_that_just_fits_is_not_refused(client):
    reply = client.embeddings.create(model="tiny", input="cat " * (LIMIT - 2), extra_body={"truncate": False})
    assert reply.usage.total_tokens == LIMIT


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"model": "nobody/nothing"}, openai.NotFoundError, "There is no model 'nobody/nothing'"),
        ({"model": "plain"}, openai.BadRequestError, "does not serve the task embedding"),
        ({"input": []}, openai.BadRequestError, "'input' is not valid"),
        ({"input": ["a", None]}, openai.BadRequestError, "Item 1 of the field 'input'"),
        ({"input": [[1, 2]]}, openai.BadRequestError, "token ids"),
        ({"input": [""] * 16_385}, openai.BadRequestError, "at most 16384"),
        ({"dimensions": 7}, openai.BadRequestError, "have 6 dimensions"),
        ({"extra_body": {"prompt_name": "x"}}, openai.BadRequestError, r"its prompts are \['query'\]"),
        ({"extra_body": {"truncate": False}}, openai.BadRequestError, "Text 3 has more than the 12 tokens"),
        (
            {"extra_headers": {"Authorization": "Bearer wrong"}},
            openai.AuthenticationError,
            "OPSERVE_API_TOKEN",
        ),
    ],
)
def test_errors_are_raised_as_the_clients_own(client, fields, kind, message):
    with pytest.raises(kind) as raised:
        client.embeddings.create(**{"model": "tiny", "input": TEXTS, **fields})
    assert re.search(message, raised.value.body["message"])
    assert (raised.value.type, bool(raised.value.code)) == ("invalid_request_error", True)


def test_the_list_of_models_suits_both_clients(server, client):
    assert [model.id for model in client.models.list()] == server.http.get("/v1/models").json()["models"]
    described = server.describe("tiny")
    assert (described["task"], described["origin"]) == (
        "embedding",
        {"repository": "tiny", "path_hash": ANY, "commit": None, "file": "onnx/model.onnx"},
    )
    assert (server.describe("plain")["task"], server.describe("plain")["origin"]) == (None, None)


def test_reranking(server):
    documents = ["cat purrs", "dog barks", "", "dog"]
    scores = [float(hidden("cat", document).mean(axis=0) @ HEAD[:, 0]) for document in documents]
    body = {"model": "ranker", "query": "cat", "documents": [{"text": documents[0]}, *documents[1:]]}
    reply = server.http.post("/v1/rerank", json=body | {"top_n": 3, "return_documents": True}).json()
    assert reply["results"] == [
        {
            "index": at,
            "relevance_score": pytest.approx(scores[at], abs=1e-5),
            "document": {"text": documents[at]},
        }
        for at in np.argsort(scores)[::-1][:3]
    ]
    assert reply["usage"]["total_tokens"] == 21
    assert [set(each) for each in server.http.post("/v1/rerank", json=body).json()["results"]] == [
        {"index", "relevance_score"}
    ] * 4
    assert server.http.post("/v1/rerank", json=body | {"documents": []}).json()["results"] == []
    assert "'query' is missing" in server.http.post("/v1/rerank", json=body | {"query": None}).json()["error"]


def test_a_model_from_a_spec_is_served_and_its_tokens_are_counted(server, client):
    nodes = (
        node("StringConcat", ["text", "suffix"], "longer"),
        node("Tokenize", ["longer"], ["ids", "mask"], tokenizer=json.dumps(TOKENIZER)),
        node("Cast", ["mask"], "ones", to=1),
        node("ReduceSum", ["ones", [1]], "embedding"),
    )
    fields = {
        "constants": {"suffix": {"datatype": "BYTES", "shape": [], "data": [" dog"]}},
        "outputs": ["embedding"],
    }
    server.upload("own", spec(*nodes, inputs=[port("text", "BYTES", ["N"])], **fields))
    reply = client.embeddings.create(model="own", input=["cat", "cat " * 30])
    assert (vectors(reply).tolist(), reply.usage.total_tokens) == ([[4], [33]], 37)


def test_texts_of_different_callers_are_grouped_by_their_tokens(server):
    """The long word has the most bytes, and one token."""
    server.http.patch("/models/tiny/settings", json=GATHER)
    texts = ["cat", "x" * 90, "dog", "cat " * 9, "dog " * 40]
    bodies = [{"inputs": {"text": [text]}} for text in texts]
    replies = [
        reply.json()
        for reply in together(server, "/models/tiny/infer?timings=true", bodies, authorization="Bearer key")
    ]
    server.http.patch("/models/tiny/settings", json={"max_delay_ms": None})
    assert [reply["timings"]["batch_rows"] for reply in replies] == [3, 3, 3, 2, 2]
    assert_allclose([reply["outputs"]["embedding"][0] for reply in replies], embedded(texts), atol=1e-6)


def test_a_large_request_comes_back_in_its_own_order(client):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(["cat", "dog", "purrs"], rng.integers(14))) for _ in range(2000)]
    assert_allclose(vectors(client.embeddings.create(model="tiny", input=texts)), embedded(texts), atol=1e-6)


def test_counting_goes_on_after_the_worker_has_died(server, client):
    for worker in server.workers():
        worker.kill()
    assert client.embeddings.create(model="tiny", input="cat").usage.total_tokens == 3


def test_the_command_says_what_it_did(server, tmp_path):
    def pull(folder, *flags):
        return run_cli("pull", folder, *flags, "--url", server.url, "--token", "key")

    mood = pull(write(tmp_path / "mood", classifier(2), classes("sad", "glad")))
    assert "Task: text-classification. It takes text at POST /models/mood/infer." in mood.stdout
    pull(write(tmp_path / "next", classifier(2), classes("a", "b")), "--name", "mood", "--no-activate")
    assert server.describe("mood")["labels"] == {"probabilities": ["sad", "glad"]}
    assert server.describe("mood/versions/2")["labels"] == {"probabilities": ["a", "b"]}
    assert server.infer("mood", {"text": ["cat"]})["label"] == [
        ["sad", "glad"][(hidden("cat").mean(0) @ HEAD[:, :2]).argmax()]
    ]
    other = write(tmp_path / "other", encoder(), {})
    assert "served with its raw tensors" in pull(other, "--name", "bare").stdout
    refused = pull(other, "--task", "embedding")
    assert (
        refused.returncode,
        refused.stderr.count("\n"),
        "other" in server.http.get("/v1/models").text,
    ) == (1, 1, False)


def test_the_first_screen_and_a_restart_without_the_network(start_server):
    flags = re.search(r"opserve serve (--pull \S+)", readme := (ROOT / "README.md").read_text())[1].split()
    server = start_server(*flags)
    assert len(server.describe("all-MiniLM-L6-v2")["origin"]["commit"]) == 40
    server.stop()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = start_server(*flags, env={"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"})
    exec(
        re.search(r"```python\n(.*?)```", readme, re.S)[1].replace("localhost:8000", server.address),
        found := {},
    )
    # From sentence-transformers, for "hello".
    reply = found["client"].embeddings.create(model=flags[1], input="hello")
    assert_allclose(reply.data[0].embedding[:3], [-0.0627718, 0.0549589, 0.0521648], atol=1e-5)


def test_a_start_whose_pull_fails_ends_with_one_sentence(tmp_path):
    write(tmp_path / "unclear", classifier(1), classes("a"))
    result = run_cli("serve", "--port", 0, "--pull", "unclear", cwd=tmp_path, env=os.environ, timeout=60)
    assert (result.returncode, "Traceback" in result.stderr, "Ready" in result.stderr) == (1, False, False)
    assert result.stderr.splitlines()[-1].startswith("error: unclear gives one score")
    assert not list((tmp_path / "opserve-store").rglob("*.onnx"))
