"""Tokenize and DecodeImage, and the pipelines of models/pipelines/, against the same steps done by hand."""

import base64
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.datasets import load_sample_images

from support.models import bare_session, minilm_file, oracle
from support.op_specs import failure, one_node, refusal
from support.servers import ROOT

STRINGS = {"x": ("BYTES", ["N"])}
TEXTS = ["A cat sat on the mat.", "", "é日本 🙂 a\0b", "The kitten is sitting on a rug.", "word " * 400]
PHOTOS = [Path(name).read_bytes() for name in load_sample_images().filenames]  # a pagoda and a dahlia


def run_example(server, script):
    subprocess.run([sys.executable, ROOT / "models/pipelines" / script, server.url], check=True)


def tokenize_by_hand(text, limit):
    tokenizer = tokenizers.Tokenizer.from_file(str(minilm_file("tokenizer.json")))
    if hasattr(tokenizer, "compile"):
        return tokenizer.compile().encode(text, padding=None, truncation=tokenizers.Truncation(limit)).ids
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit)
    return tokenizer.encode(text).ids


def tokenize_spec(**attributes):
    attributes.setdefault("tokenizer", minilm_file("tokenizer.json").read_text("utf-8"))
    return one_node("Tokenize", STRINGS, ["ids", "mask"], **attributes)


@pytest.mark.parametrize(("attributes", "limit"), [({}, 128), ({"max_length": 6}, 6)])
def test_tokenize_pads_to_the_longest_text(ops_server, attributes, limit):
    ops_server.upload("tokens", tokenize_spec(**attributes))
    for texts in (TEXTS, TEXTS[:2], []):
        rows = [tokenize_by_hand(text, limit) for text in texts]
        padding = [[0] * (max(map(len, rows)) - len(row)) for row in rows]
        assert ops_server.infer("tokens", {"x": texts}) == {
            "ids": [row + zeros for row, zeros in zip(rows, padding, strict=True)],
            "mask": [[1] * len(row) + zeros for row, zeros in zip(rows, padding, strict=True)],
        }


def test_a_tokenizer_saved_without_padding_pads_with_its_pad_token(ops_server):
    model = {"type": "WordLevel", "vocab": {"a": 0, "?": 1, "<pad>": 2}, "unk_token": "?"}
    text = json.dumps({"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}, indent=1)
    ops_server.upload("tokens", tokenize_spec(tokenizer="\ufeff" + text.replace("\n", "\r\n")))
    assert ops_server.infer("tokens", {"x": ["a b", "a"]}) == {
        "ids": [[0, 1], [0, 2]],
        "mask": [[1, 1], [1, 0]],
    }


@pytest.mark.parametrize("text", ["tokenizer.json", "{}", ""])
def test_what_is_not_a_tokenizer_is_refused(ops_server, text):
    assert "contents of a tokenizer.json" in refusal(ops_server, tokenize_spec(tokenizer=text))


@pytest.mark.slow
def test_text_in_embedding_out(ops_server):
    run_example(ops_server, "embed_text.py")
    embeddings = np.array(ops_server.infer("embed_text", {"text": TEXTS})["embedding"])
    encoder = bare_session(str(minilm_file()))
    for text, embedding in zip(TEXTS, embeddings, strict=True):
        ids = np.array([tokenize_by_hand(text, 256)])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = oracle(encoder, feeds)["last_hidden_state"][0].mean(0)
        assert_allclose(embedding, mean / np.linalg.norm(mean), atol=1e-5)
    assert (embeddings[1:] @ embeddings[0]).argmax() == 2  # the kitten


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def crop_by_hand(image, shorter, side):
    width, height = (length * shorter // min(image.size) for length in image.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))[
        top : top + side, left : left + side
    ]


@pytest.fixture(scope="module")
def decode(ops_server):
    ops_server.upload("decode", one_node("DecodeImage", STRINGS, height=4, width=6, max_pixels=10_000))
    return lambda *texts: np.array(ops_server.infer("decode", {"x": texts})["y"])


PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
PICTURE = Image.fromarray(PIXELS)


def test_base64_as_people_write_it(decode):
    plain = encoded(PICTURE)
    data = base64.b64decode(plain)
    spellings = [
        plain,
        f"data:image/png;base64,{plain}",
        base64.encodebytes(data).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(data).decode().rstrip("="),
    ]
    assert_array_equal(decode(*spellings), [PIXELS] * 4)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(3, np.rot90(PIXELS, 2)), (6, np.rot90(PIXELS)), (8, np.rot90(PIXELS, -1)), (2, PIXELS[:, ::-1])],
)
def test_exif_rotation(decode, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(stored)
    assert_array_equal(decode(encoded(image, exif=exif))[0], PIXELS)
    assert_allclose(decode(encoded(image, "JPEG", exif=exif, quality=100, subsampling=0))[0], PIXELS, atol=5)


def palette_image():
    image = Image.new("P", (6, 4), 0)
    image.putpalette([10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("text", "colour"),
    [
        (encoded(Image.new("L", (6, 4), 70)), [70] * 3),
        (encoded(Image.new("1", (6, 4), 1)), [255] * 3),
        (encoded(Image.new("I;16", (6, 4), 70 * 257)), [70] * 3),
        (encoded(Image.new("LA", (6, 4), (0, 0))), [255] * 3),
        (encoded(Image.new("RGBA", (6, 4), (255, 0, 0, 51))), [255, 204, 204]),
        (encoded(palette_image()), [10, 20, 30]),
        (encoded(palette_image(), transparency=0), [255] * 3),
        (encoded(Image.new("CMYK", (6, 4), (0, 255, 255, 0)), "JPEG"), [255, 0, 0]),
        (encoded(Image.new("L", (1, 9000), 70)), [70] * 3),
    ],
    ids=["grey", "1 bit", "16 bits", "grey alpha", "alpha", "palette", "clear palette", "CMYK", "thin"],
)
def test_every_kind_of_pixel_becomes_rgb(decode, text, colour):
    assert_allclose(decode(text), np.broadcast_to(colour, (1, 4, 6, 3)), atol=1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("cat.jpg", "is not base64"),
        ("é", "is not base64"),
        ("", "is not a JPEG or PNG"),
        (encoded(PICTURE, "GIF"), "is not a JPEG or PNG"),
        (encoded(PICTURE)[:100], "is damaged"),
        (encoded(Image.new("1", (101, 100))), "has more than 10,000 pixels"),
    ],
    ids=["name", "not ASCII", "empty", "GIF", "cut short", "too large"],
)
def test_a_bad_image_is_named(ops_server, decode, text, words):
    assert f"image 1 {words}" in failure(ops_server, "decode", {"x": [encoded(PICTURE), text]})


def test_photo_in_labels_out(ops_server):
    run_example(ops_server, "label_photo.py")
    outputs = ops_server.infer("label_photo", {"photo": [base64.b64encode(data).decode() for data in PHOTOS]})
    pixels = np.stack([crop_by_hand(Image.open(io.BytesIO(data)), 256, 224) for data in PHOTOS])
    images = ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    classifier = ops_server.http.get("/models/resnet18/onnx").content
    exps = np.exp(oracle(classifier, {"images": images.astype("f4")})["logits"])
    best = np.argsort(-exps)[:, :5]
    names = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]
    assert outputs["labels"] == [[names[str(index)] for index in row] for row in best]
    assert_allclose(
        outputs["probabilities"], np.take_along_axis(exps / exps.sum(1)[:, None], best, 1), atol=2e-3
    )
    assert {"monastery", "palace"} < set(outputs["labels"][0])


def test_without_its_extra_an_op_says_what_to_install(start_server, tmp_path):
    for module in ("tokenizers", "PIL", "pyopencl"):
        (tmp_path / f"{module}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    bare = start_server("--allow-kernels", "--models", ROOT / "models", env={"PYTHONPATH": str(tmp_path)})
    assert bare.infer("add_vectors", {"a": [[1, 2, 3]], "b": [[1, 2, 3]]}) == {"c": [[2, 4, 6]]}
    kernel = json.loads((ROOT / "models/pipelines/opencl_add.json").read_text())
    for extra, spec in {
        "text": tokenize_spec(),
        "image": one_node("DecodeImage", STRINGS),
        "opencl": kernel,
    }.items():
        assert f"pip install '.[{extra}]'" in refusal(bare, spec)
