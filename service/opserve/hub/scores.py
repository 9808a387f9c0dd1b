"""Turns a network's logits into a reranker's score, or into a classifier's label and probabilities."""

import json

import numpy as np

from opserve.codecs.tasks import LABELS
from opserve.graph.value_types import shape_of
from opserve.hub.pipeline import Pipeline
from opserve.hub.repository import Repository, unfit
from opserve.hub.tasks import labels_of

_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh")


def rerank_activation(repository: Repository) -> str:
    """As sentence-transformers' CrossEncoder chooses it."""
    config = repository.json("config.json")
    if (count := len(labels_of(config))) != 1:
        raise unfit(f"{repository.name} gives {count} scores, and a reranker gives one; leave --task out.")
    named = (
        repository.json("config_sentence_transformers.json").get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if (activation := str(named).rpartition(".")[2]) not in _ACTIVATIONS:
        raise unfit(
            f"{repository.name} passes its score through {named}, which is not supported; "
            "give `opserve pull` --task raw."
        )
    return activation


def add_score(pipeline: Pipeline, logits: str, activation: str) -> None:
    _check_width(pipeline, 1)
    pipeline.output("score", pipeline.add(activation, pipeline.add("Gather", logits, 0, axis=1)))


def add_labels(pipeline: Pipeline, logits: str, labels: list[str], problem: str | None) -> None:
    """As transformers' pipelines do."""
    _check_width(pipeline, len(labels))
    pipeline.metadata[LABELS] = json.dumps({"probabilities": labels})
    is_sigmoid = problem == "multi_label_classification" or len(labels) == 1
    scores = pipeline.add(
        "Identity" if problem == "regression" else "Sigmoid" if is_sigmoid else "Softmax", logits
    )
    names = pipeline.constant("labels", np.array(labels, object))
    pipeline.output(
        "label", pipeline.add("Gather", names, pipeline.add("ArgMax", scores, axis=1, keepdims=0))
    )
    pipeline.output("score", pipeline.largest(scores, 1))
    pipeline.output("probabilities", scores)


def _check_width(pipeline: Pipeline, labels: int) -> None:
    [shape] = (shape_of(port.type) for port in pipeline.network.graph.output if port.name == "logits")
    if shape and isinstance(shape[-1], int) and shape[-1] != labels:
        raise unfit(
            f"The network gives {shape[-1]} scores, and config.json has labels for {labels}; correct it."
        )
