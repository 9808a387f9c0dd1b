"""Small repositories in the hub's layout. Their network is simple enough to be worked out in NumPy."""

import json

import numpy as np
import onnx

from support.models import parse

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "cat", "dog", "purrs", "barks", "query", ":"]
LIMIT = 12
_rng = np.random.default_rng(0)
TABLE, SEGMENTS, HEAD = (
    _rng.standard_normal(shape, np.float32) for shape in ((len(WORDS), 6), (2, 6), (6, 3))
)
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "normalizer": None,
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
    "model": {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {word: number for number, word in enumerate(WORDS)},
    },
}
_BODY = "words = Gather(table, input_ids)  kinds = Gather(segments, token_type_ids)"
_INPUTS = "(int64[N, T] input_ids, int64[N, T] attention_mask, int64[N, T] token_type_ids)"


def encoder():
    graph = (
        f"{_INPUTS} => (float[N, T, "
        f"6] last_hidden_state) {{ {_BODY}  last_hidden_state = Add(words, kinds) }}"
    )
    return parse(graph, 14, table=TABLE, segments=SEGMENTS)


def classifier(classes):
    graph = f"""{_INPUTS} => (float[N, {classes}] logits) {{ {_BODY}  tokens = Add(words, kinds)
        mean = ai.opserve.MeanPool(tokens, attention_mask)  logits = MatMul(mean, head) }}"""
    return parse(graph, table=TABLE, segments=SEGMENTS, head=HEAD[:, :classes])


def hidden(text, second=None):
    """For words with spaces between them. Only a single text is cut."""
    ids = [
        [WORDS.index(word) if word in WORDS else 1 for word in each.split()] for each in (text, second or "")
    ]
    first, rest = [2, *ids[0][: LIMIT - 2], 3], [] if second is None else [*ids[1], 3]
    return TABLE[first + rest] + SEGMENTS[[0] * len(first) + [1] * len(rest)]


def unit(vector):
    return vector / np.linalg.norm(vector)


def write(folder, model, files):
    """`files` are JSON by their paths, beside or instead of the usual ones. None leaves one out."""
    usual = {
        "tokenizer.json": TOKENIZER,
        "tokenizer_config.json": {"model_max_length": LIMIT},
        "config.json": {},
    }
    (folder / "onnx").mkdir(parents=True)
    for path, content in (usual | files).items():
        if content is not None:
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(json.dumps(content))
    if model:
        onnx.save(model, folder / "onnx" / "model.onnx")
    return folder


def modules(*after, pooling="mean"):
    kinds = enumerate(("Transformer", "Pooling", *after))
    listed = [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in kinds
    ]
    return {"modules.json": listed, "1_Pooling/config.json": {"pooling_mode": pooling}}


def classes(*names, **more):
    return {
        "config.json": {
            "architectures": ["BertForSequenceClassification"],
            "id2label": dict(enumerate(names)),
            **more,
        }
    }
