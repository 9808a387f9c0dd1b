"""What is read from a repository's files. The oracle is NumPy; test_references.py has the real libraries."""

import base64
import io
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.numpy import save_file

from opserve import OpserveError
from opserve.batching.analysis import analyse_rows
from opserve.hub.building import build
from opserve.hub.choices import Choices
from support.models import parse
from support.op_sessions import session_for
from support.repositories import HEAD, classes, classifier, encoder, hidden, modules, unit, write

TEXTS = ["cat purrs", "", "dog barks dog", "cat " * 40, "émoji"]


@pytest.fixture
def built(tmp_path):
    def run(model, files, **choices):
        (tmp_path / "out").mkdir()
        if model or files:
            write(tmp_path / "repo", model, files)
        build(str(tmp_path / "repo"), Choices(**choices), tmp_path / "out")
        return onnx.load(tmp_path / "out" / "model.onnx")

    return run


def answers(model, **inputs):
    assert analyse_rows(model).independent, analyse_rows(model).reason
    return session_for(model).run(None, {name: np.array(value, object) for name, value in inputs.items()})


POOLINGS = {
    "mean": lambda x: x.mean(axis=0),
    "cls": lambda x: x[0],
    "max": lambda x: x.max(axis=0),
    "lasttoken": lambda x: x[-1],
    "mean_sqrt_len_tokens": lambda x: x.sum(axis=0) / len(x) ** 0.5,
    "weightedmean": lambda x: np.average(x, axis=0, weights=range(1, len(x) + 1)),
}


@pytest.mark.parametrize("mode", POOLINGS)
def test_pooling(built, mode):
    [found] = answers(built(encoder(), modules(pooling=mode)), text=TEXTS)
    assert_allclose(found, [POOLINGS[mode](hidden(text)) for text in TEXTS], atol=1e-5)


def test_old_settings_a_dense_layer_a_prompt_and_external_data(built, tmp_path):
    files = modules("Dense", "Normalize") | {
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True},
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "sentence_bert_config.json": {"max_seq_length": 8, "do_lower_case": True},
        "config_sentence_transformers.json": {
            "prompts": {"query": "query : "},
            "default_prompt_name": "query",
        },
    }
    folder, network = write(tmp_path / "repo", None, files), encoder()
    table = np.pad(onnx.numpy_helper.to_array(network.graph.initializer[0]), ((0, 9000), (0, 0)))
    network.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(
        network,
        folder / "onnx/model.onnx",
        save_as_external_data=True,
        location="model.onnx_data",
        size_threshold=0,
    )
    weight = np.random.default_rng(0).standard_normal((4, 12), np.float32)
    save_file({"linear.weight": weight}, folder / "2_Dense" / "model.safetensors")
    [found] = answers(built(None, None), text=["CAT purrs " * 9])
    tokens = hidden("query : cat purrs cat purrs")
    assert_allclose(
        found[0], unit(np.tanh(weight @ np.concatenate([tokens[0], tokens.mean(axis=0)]))), atol=1e-5
    )


def test_flags_say_what_the_files_do_not(built):
    [found] = answers(
        built(encoder(), {"tokenizer_config.json": None}, pooling="cls", normalize=True, max_length=12),
        text=TEXTS,
    )
    assert_allclose(found, [unit(hidden(text)[0]) for text in TEXTS], atol=1e-5)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("named", "function"), [(None, sigmoid), ("torch.nn.modules.linear.Identity", float)]
)
def test_a_reranker_sees_pairs_and_segments(built, named, function):
    model = built(classifier(1), classes("a", sbert_ce_default_activation_function=named))
    [found] = answers(model, query=["cat", "dog"], document=["cat purrs", ""])
    pairs = hidden("cat", "cat purrs"), hidden("dog", "")
    assert_allclose(found, [function(tokens.mean(axis=0) @ HEAD[:, 0]) for tokens in pairs], atol=1e-5)


@pytest.mark.parametrize(
    ("problem", "function"),
    [(None, lambda x: np.exp(x) / np.exp(x).sum()), ("multi_label_classification", sigmoid)],
)
def test_a_classifier_gives_labels_and_scores(built, problem, function):
    label, score, probabilities = answers(
        built(classifier(3), classes(*"abc", problem_type=problem)), text=TEXTS
    )
    expected = np.array([function(hidden(text).mean(axis=0) @ HEAD) for text in TEXTS])
    assert_allclose(probabilities, expected, atol=1e-5)
    assert (label.tolist(), score.tolist()) == (
        ["abc"[at] for at in expected.argmax(1)],
        probabilities.max(1).tolist(),
    )


@pytest.mark.parametrize(
    ("settings", "size", "box"),
    [
        ({"feature_extractor_type": "ViTFeatureExtractor", "size": 8}, (8, 8), (0, 0, 8, 8)),
        (
            {"image_processor_type": "ConvNextImageProcessor", "size": 8, "crop_pct": 0.7},
            (11, 22),
            (1, 7, 9, 15),
        ),
        (
            {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 9}, "crop_size": 8},
            (9, 18),
            (0, 5, 8, 13),
        ),
        ({"image_processor_type": "DeiTImageProcessor", "size": 10, "crop_size": 8}, (10, 10), (1, 1, 9, 9)),
    ],
)
def test_images_are_prepared_as_their_processor_says(built, settings, size, box):
    network = parse(
        "(float[N, 3, 8, 8] pixel_values) => (float[N, 192] logits) { logits = Flatten(pixel_values) }"
    )
    config = {"architectures": ["ViTForImageClassification"], "num_labels": 192, "problem_type": "regression"}
    steps = {"image_mean": [0.5, 0.4, 0.3], "image_std": 0.25, "resample": 3, **settings}
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 30, 3), np.uint8))
    photo.save(file := io.BytesIO(), "PNG")
    model = built(network, {"config.json": config, "preprocessor_config.json": steps})
    *_, found = answers(model, image=[base64.b64encode(file.getvalue()).decode()])
    expected = (
        np.asarray(photo.resize(size, Image.Resampling.BICUBIC).crop(box)) / 255 - [0.5, 0.4, 0.3]
    ) / 0.25
    assert_allclose(found[0], expected.transpose(2, 0, 1).ravel(), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "files", "choices", "message"),
    [
        (encoder(), {}, {"task": "embedding"}, "--pooling .* with --normalize or --no-normalize"),
        (encoder(), modules() | {"tokenizer_config.json": {"model_max_length": 1e30}}, {}, "--max-length"),
        (encoder(), modules("LayerNorm"), {}, "has the modules Transformer, Pooling, LayerNorm"),
        (encoder(), modules("Dense") | {"2_Dense/pytorch_model.bin": ""}, {}, "pickles are never loaded"),
        (encoder(), {"modules.json": [{"name": "0"}]}, {}, "is not as its library writes it"),
        (encoder(), modules(), {"file": "other.onnx"}, "it has onnx/model.onnx"),
        (encoder(), modules(), {"revision": "main"}, "is a folder"),
        (encoder(), classes("a", "b"), {}, "none is 'logits'"),
        (classifier(1), classes("a"), {}, "--task rerank or --task text-classification"),
        (classifier(2), classes("a", "b"), {"task": "rerank"}, "gives 2 scores"),
        (classifier(2), {}, {"task": "image-classification"}, "preprocessor_config.json is missing"),
        (None, modules() | {"a.onnx": "", "b.onnx": ""}, {}, "--file with one of a.onnx, b.onnx"),
        (None, modules() | {"pytorch_model.bin": ""}, {}, "pickled weights are never loaded"),
        (None, modules() | {"model.safetensors": ""}, {}, r"run `pip install '.\[export\]'`"),
    ],
)
def test_what_the_files_leave_open_is_asked_for(built, monkeypatch, model, files, choices, message):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(OpserveError, match=message):
        built(model, files, **choices)


def test_a_full_disk(tmp_path):
    (tmp_path / "model.onnx").symlink_to("/dev/full")
    with pytest.raises(OpserveError, match="The disk is full; free some space"):
        build(str(write(tmp_path / "repo", encoder(), modules())), Choices(), tmp_path)


class Hub(BaseHTTPRequestHandler):
    """The hub's own refusals: a gated model is listed, and only its files are withheld."""

    def do_GET(self):
        listing = {"id": "a/gated", "sha": "a" * 40, "siblings": [{"rfilename": "config.json"}]}
        status, code = {"missing": (401, "RepoNotFound"), "broken": (502, "")}.get(
            self.path.rpartition("/")[2], (200, "")
        )
        if "/revision/" in self.path or "/resolve/" in self.path:
            status, code = (404, "RevisionNotFound") if "/revision/" in self.path else (401, "GatedRepo")
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(json.dumps(listing).encode() * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        """Keeps the test's output quiet."""


@pytest.mark.parametrize(
    ("given", "revision", "code"),
    [
        ("a/missing", None, "unknown_repository"),
        ("./no such folder", None, "unknown_repository"),
        ("a/gated", "v9", "unknown_repository"),
        ("a/gated", None, "gated_repository"),
        ("a/broken", None, "hub_unreachable"),
        ("a/unplugged", None, "hub_unreachable"),
    ],
)
def test_the_hubs_refusals_are_one_sentence(monkeypatch, tmp_path, given, revision, code):
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr(
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE",
            url + "/{repo_id}/resolve/{revision}/{filename}",
        )
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        if given == "a/unplugged":
            hub.shutdown()
            hub.server_close()
        with pytest.raises(OpserveError) as raised:
            build(given, Choices(revision), tmp_path)
        hub.shutdown()
    assert (raised.value.code, raised.value.message.count(". ")) == (code, 0)


def test_truncate_dim_and_empty_prompts(built):
    saved = {"config_sentence_transformers.json": {"truncate_dim": 3, "prompts": {"query": None}}}
    [found] = answers(built(encoder(), modules() | saved), text=TEXTS)
    assert_allclose(found, [hidden(text).mean(axis=0)[:3] for text in TEXTS], atol=1e-5)


def test_labels_must_be_as_many_as_the_scores(built):
    with pytest.raises(OpserveError, match="gives 3 scores"):
        built(classifier(3), classes("a", "b"))
