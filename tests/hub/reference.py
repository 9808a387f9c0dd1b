"""The reference libraries' answers. It runs where PyTorch is installed, and reads its job from stdin."""

import json
import sys

import sentence_transformers
import transformers
from PIL import Image, ImageOps
from sentence_transformers.sentence_transformer import modules as models


def embedding(repository, inputs, **options):
    return (
        sentence_transformers.SentenceTransformer(repository, device="cpu").encode(inputs, **options).tolist()
    )


def rerank(repository, inputs):
    return sentence_transformers.CrossEncoder(repository, device="cpu").predict(inputs).tolist()


def text_classification(repository, inputs):
    return transformers.pipeline("text-classification", repository)(inputs, top_k=None, truncation=True)


def image_classification(repository, inputs):
    photos = [ImageOps.exif_transpose(Image.open(file)) for file in inputs]
    return transformers.pipeline("image-classification", repository)(photos, top_k=5)


def save_with_every_module(repository, inputs):
    """A tiny model with random weights, in the folder `inputs`."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(initializer_range=0.5, **sizes)).save_pretrained(inputs)
    transformers.AutoTokenizer.from_pretrained(repository).save_pretrained(inputs)
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    modules = [
        models.Transformer(inputs, max_seq_length=24),
        models.Pooling(16, pooling_mode=modes),
        models.Dense(96, 20),
        models.Normalize(),
    ]
    prompts = {"query": "Query: ", "document": "Passage: "}
    model = sentence_transformers.SentenceTransformer(
        modules=modules, prompts=prompts, default_prompt_name="document"
    )
    model.save(inputs, create_model_card=False)


job = json.load(sys.stdin)
answer = globals()[job.pop("task").replace("-", "_")](**job)
print(json.dumps(answer))
