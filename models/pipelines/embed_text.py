"""Text in, embedding out, as one graph: `python embed_text.py [URL]` serves it as `embed_text`.

The server needs the `text` extra, and this script needs huggingface_hub.
"""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

from opserve import Client

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def pipeline(tokenizer):
    return {
        "inputs": [{"name": "text", "datatype": "BYTES", "shape": ["N"]}],
        "nodes": [
            {
                "op": "Tokenize",
                "inputs": ["text"],
                "outputs": ["ids", "mask"],
                "attributes": {"tokenizer": tokenizer, "max_length": 256},
            },
            {"op": "Mul", "inputs": ["mask", 0], "outputs": ["segments"]},
            {
                "model": "minilm",
                "inputs": {"input_ids": "ids", "attention_mask": "mask", "token_type_ids": "segments"},
                "outputs": {"last_hidden_state": "tokens"},
            },
            {
                "op": "MeanPool",
                "inputs": ["tokens", "mask"],
                "outputs": ["embedding"],
                "attributes": {"normalize": 1},
            },
        ],
        "outputs": ["embedding"],
    }


if __name__ == "__main__":
    client = Client(*sys.argv[1:])
    client.upload("minilm", Path(hf_hub_download(REPOSITORY, "onnx/model.onnx")))
    client.upload(
        "embed_text", pipeline(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_text("utf-8"))
    )
