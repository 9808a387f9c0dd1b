"""Reads from a repository's files which task its model serves."""

from typing import Any

from opserve.hub.choices import Choices, Task
from opserve.hub.repository import Repository, unfit

_EMBEDDING_TAGS = ("feature-extraction", "sentence-similarity")
_CROSS_ENCODER_KEYS = {"sentence_transformers", "sbert_ce_default_activation_function"}


def read_task(repository: Repository, choices: Choices) -> Task:
    if choices.task or choices.pooling:
        return choices.task or "embedding"
    config, tag = repository.json("config.json"), repository.card["pipeline_tag"]
    kind = repository.json("config_sentence_transformers.json").get("model_type", "SentenceTransformer")
    if "modules.json" in repository.files and kind == "SentenceTransformer":
        return "embedding"
    if "ForImageClassification" in architecture(config):
        return "image-classification"
    if not architecture(config).endswith("ForSequenceClassification"):
        is_embedding = kind == "SentenceTransformer" and (tag in _EMBEDDING_TAGS or base_of(repository))
        return (
            "embedding"
            if is_embedding and architecture(config).endswith("Model") and _takes_text(repository)
            else "raw"
        )
    if len(labels_of(config)) > 1:
        return "text-classification"
    if tag == "text-ranking" or kind == "CrossEncoder" or _CROSS_ENCODER_KEYS & config.keys():
        return "rerank"
    raise unfit(
        f"{repository.name} gives one score, and does not say whether for a pair of texts or for one; "
        "give `opserve pull` --task rerank or --task text-classification."
    )


def architecture(config: dict[str, Any]) -> str:
    return str(next(iter(config.get("architectures") or ()), ""))


def labels_of(config: dict[str, Any]) -> list[str]:
    """transformers leaves its default of two out of the file."""
    names = {int(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    return [names.get(index, f"LABEL_{index}") for index in range(len(names) or config.get("num_labels", 2))]


def base_of(repository: Repository) -> str | None:
    """The repository that this one is a conversion of. Such a copy leaves out the files about pooling."""
    base = repository.card.get("base_model")
    base = base[0] if isinstance(base, list) and len(base) == 1 else base
    return (
        base if isinstance(base, str) and repository.card.get("library_name") == "transformers.js" else None
    )


def _takes_text(repository: Repository) -> bool:
    return "preprocessor_config.json" not in repository.files
