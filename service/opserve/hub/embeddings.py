"""Reads the modules of a sentence-transformers repository, and writes them as nodes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper

from opserve.codecs.tasks import PROMPT_PREFIX
from opserve.errors import OpserveError
from opserve.extras import need
from opserve.hub.choices import Choices
from opserve.hub.pipeline import Pipeline
from opserve.hub.repository import Repository, unfit
from opserve.hub.tasks import base_of
from opserve.hub.texts import Tokenizing, add_tokenizer

# In the order in which sentence-transformers joins them.
_OLD_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Identity": "Identity", "ReLU": "Relu", "Sigmoid": "Sigmoid", "Tanh": "Tanh"}
_LOWEST = -1e30


class Dense(NamedTuple):
    weight: Any
    bias: Any
    activation: str


class Modules(NamedTuple):
    root: str  # where the network's files lie, with a slash unless that is the top
    settings: dict[str, Any]
    pooling: Sequence[str]
    after: list[Dense | None]  # None scales to length 1
    prompts: dict[str, str]
    default_prompt: str
    dimensions: int  # that are kept; 0 for all
    notes: list[str]


def read_modules(repository: Repository, choices: Choices) -> Modules:
    source, notes = repository, []
    is_stated = choices.pooling and choices.normalize is not None
    if "modules.json" not in repository.files and (base := base_of(repository)):
        try:
            source = Repository(base)
            notes.append(
                f"Its settings, such as the longest input, are those of {base}, from which it was converted."
            )
        except OpserveError:
            if not is_stated:
                raise
            notes.append(f"{base}, from which it was converted, cannot be read; check --max-length yourself.")
    listed = [
        (str(each["type"]).rpartition(".")[2], _prefix(each["path"]))
        for each in source.json("modules.json", list)
    ]
    if not listed and not is_stated:
        raise unfit(
            f"{repository.name} does not say how its tokens become one vector; give `opserve pull` --pooling "
            "(such as mean or cls) with --normalize or --no-normalize, or --task raw."
        )
    kinds = [kind for kind, _ in listed]
    if listed and (kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}):
        raise unfit(
            f"{source.name} has the modules {', '.join(kinds)}, "
            "and only Transformer and Pooling followed by Dense "
            "or Normalize are known; give `opserve pull` --task raw."
        )
    after = [_read_dense(source, path) if kind == "Dense" else None for kind, path in listed[2:]]
    if choices.normalize is not None:
        after = [*(after[:-1] if after and after[-1] is None else after), *[None] * choices.normalize]
    root, pooling = (
        listed[0][1] if listed else "",
        source.json(f"{listed[1][1]}config.json") if listed else {},
    )
    saved = source.json("config_sentence_transformers.json")
    prompts = {name: text or "" for name, text in (saved.get("prompts") or {}).items()}
    if any(prompts.values()) and not pooling.get("include_prompt", True):
        raise unfit(
            f"{source.name} leaves its prompts out of the pooling, which is not supported; "
            "give `opserve pull` --task raw."
        )
    return Modules(
        root if source is repository else "",
        source.json(f"{root}sentence_bert_config.json"),
        [choices.pooling] if choices.pooling else _pooling_modes(source, pooling),
        after,
        prompts,
        prompts.get(saved.get("default_prompt_name"), ""),
        int(saved.get("truncate_dim") or 0),
        notes,
    )


def add_embedding(pipeline: Pipeline, tokenizing: Tokenizing, modules: Modules) -> None:
    texts: list[str | None] = [pipeline.text_input("text")]
    pipeline.metadata |= {PROMPT_PREFIX + name: text for name, text in modules.prompts.items()}
    if any(modules.prompts.values()):
        default = numpy_helper.from_array(np.array(modules.default_prompt, object))
        pipeline.inputs.append({"name": "prompt", "datatype": "BYTES", "shape": [], "default": default})
        texts += [None, "prompt"]
    tokens = pipeline.run_network(
        add_tokenizer(pipeline, tokenizing, *texts), ["last_hidden_state", "token_embeddings"]
    )
    pooled = [_pool(pipeline, mode, tokens, "attention_mask") for mode in modules.pooling]
    vector = pipeline.add("Concat", *pooled, axis=1) if pooled[1:] else pooled[0]
    for number, dense in enumerate(modules.after):
        if dense is None:
            vector = pipeline.add("LpNormalization", vector, axis=1)
            continue
        weight, bias = (
            pipeline.constant(f"dense{number}/{part}", getattr(dense, part)) for part in ("weight", "bias")
        )
        vector = pipeline.add(dense.activation, pipeline.add("Gemm", vector, weight, bias, transB=1))
    if modules.dimensions:
        vector = pipeline.add("Slice", vector, [0], [modules.dimensions], [1])
    pipeline.output("embedding", vector)


def _prefix(path: str) -> str:
    return f"{path.strip('/')}/" if path.strip("/.") else ""


def _pooling_modes(source: Repository, config: dict[str, Any]) -> list[str]:
    stated = config.get("pooling_mode") or [
        mode for key, mode in _OLD_POOLING_KEYS.items() if config.get(key)
    ]
    modes = [stated] if isinstance(stated, str) else list(stated)
    if not modes or not set(modes) <= set(_OLD_POOLING_KEYS.values()):
        raise unfit(
            f"{source.name} names no known pooling; give `opserve pull` --pooling, such as mean or cls."
        )
    return modes


def _read_dense(source: Repository, path: str) -> Dense:
    config = source.json(f"{path}config.json")
    activation = _ACTIVATIONS.get(config.get("activation_function", "Tanh").rpartition(".")[2])
    names = {config.get(f"module_{side}_name") or "sentence_embedding" for side in ("input", "output")}
    if activation is None or config.get("use_residual") or names != {"sentence_embedding"}:
        raise unfit(
            f"The dense layer in {path} of {source.name} is of a kind that is not supported; "
            "give `opserve pull` --task raw."
        )
    if f"{path}model.safetensors" not in source.files:
        raise unfit(
            f"The dense layer in {path} of {source.name} has no model.safetensors, "
            "and pickles are never loaded; save the model again."
        )
    library = need("safetensors.numpy", "hub", "A dense layer")
    file = source.path(f"{path}model.safetensors")
    try:
        weights = library.load_file(file)
    except Exception as error:  # its error has no base but this
        raise unfit(
            f"{path}model.safetensors of {source.name} cannot be read ({error}); download it again."
        ) from None
    weight = weights["linear.weight"].astype(np.float32)
    return Dense(weight, weights.get("linear.bias", np.zeros(len(weight))).astype(np.float32), activation)


def _pool(pipeline: Pipeline, mode: str, tokens: str, mask: str) -> str:
    add = pipeline.add
    if mode == "cls":
        return add("Gather", tokens, 0, axis=1)
    if mode == "max":
        is_real = add("Unsqueeze", add("Cast", mask, to=TensorProto.BOOL), [2])
        return pipeline.largest(add("Where", is_real, tokens, _LOWEST), 1)
    if mode == "weightedmean":
        mask = add("Mul", add("CumSum", mask, 1), mask)
    elif mode == "lasttoken":
        is_last = add("Equal", add("CumSum", mask, 1), add("ReduceSum", mask, [1]))
        mask = add("Mul", add("Cast", is_last, to=TensorProto.INT64), mask)
    mean = add("MeanPool", tokens, mask)
    if mode == "mean_sqrt_len_tokens":
        return add("Mul", mean, add("Sqrt", add("ReduceSum", add("Cast", mask, to=TensorProto.FLOAT), [1])))
    return mean
