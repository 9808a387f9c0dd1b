"""Exports DistilBERT for SST-2, with its published weights."""

import torch
import transformers
from saving import save_all, token_ids


def export(file):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    feed = {"input_ids": (ids := token_ids()), "attention_mask": (ids > 0).astype(ids.dtype)}
    axes = {0: "batch", 1: "tokens"}
    torch.onnx.export(
        model,
        f=file,
        kwargs={key: torch.from_numpy(value) for key, value in feed.items()},
        output_names=["logits"],
        dynamic_shapes=dict.fromkeys(feed, axes),
        external_data=False,
    )
    return feed


save_all([("sst2", export)])
