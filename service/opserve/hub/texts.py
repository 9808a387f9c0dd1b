"""Reads a repository's tokenizer and its longest input, and puts them before the network."""

import json
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from opserve.hub.choices import Choices
from opserve.hub.pipeline import Pipeline
from opserve.hub.repository import Repository, unfit

_NO_LIMIT = 1 << 30  # transformers writes 1e30 for a tokenizer that has none
_POSITIONS_AFTER_PADDING = ("camembert", "mpnet", "roberta", "xlm-roberta")  # they start counting at 2


class Tokenizing(NamedTuple):
    tokenizer: str
    max_length: int


def read_tokenizing(
    repository: Repository,
    choices: Choices,
    file: str | None,
    root: str = "",
    settings: dict[str, Any] | None = None,
) -> Tokenizing:
    """`file` is the network's, and `settings` are sentence-transformers' own for the model at `root`."""
    settings = settings or {}
    config, saved = repository.json(f"{root}config.json"), repository.json(f"{root}tokenizer_config.json")
    places = [
        f"{root}tokenizer.json",
        str(PurePosixPath(file or "").with_name("tokenizer.json")) if file else "",
    ]
    if found := next((place for place in places if place in repository.files), None):
        tokenizer = repository.json(found)
    else:
        from opserve.hub.exporting import convert_tokenizer

        tokenizer = json.loads(convert_tokenizer(repository, root))
    _follow_settings(tokenizer, saved)
    if settings.get("do_lower_case"):
        earlier = [tokenizer["normalizer"]] if tokenizer.get("normalizer") else []
        tokenizer["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *earlier]}
    limit = _max_length(repository, choices.max_length or settings.get("max_seq_length"), config, saved)
    if limit < (choices.max_length or 0):
        raise unfit(f"{repository.name} has positions for only {limit} tokens; lower --max-length.")
    tokenizer["truncation"] = {
        "direction": saved.get("truncation_side", "right").title(),
        "max_length": limit,
        "strategy": "LongestFirst",
        "stride": 0,
    }
    return Tokenizing(json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":")), limit)


def add_tokenizer(pipeline: Pipeline, tokenizing: Tokenizing, *texts: str | None) -> dict[str, str]:
    """Gives what a network may ask for, by transformers' names."""
    names = ["input_ids", "attention_mask", "token_type_ids"]
    pipeline.add("Tokenize", *texts, outputs=names, **tokenizing._asdict())
    offered = dict(zip(names, names, strict=True))
    if any(port.name == "position_ids" for port in pipeline.network.graph.input):
        offered["position_ids"] = pipeline.add("CumSum", "attention_mask", 1, exclusive=1)
    return offered


def _follow_settings(tokenizer: dict[str, Any], saved: dict[str, Any]) -> None:
    """transformers lets tokenizer_config.json override these parts of tokenizer.json."""
    normalizer = tokenizer.get("normalizer") or {}
    if normalizer.get("type") == "BertNormalizer":
        names = {
            "do_lower_case": "lowercase",
            "strip_accents": "strip_accents",
            "tokenize_chinese_chars": "handle_chinese_chars",
        }
        normalizer.update({theirs: saved[ours] for ours, theirs in names.items() if ours in saved})
    # Padding on the right leaves every token its position, so a text's answer is the one that it gets alone.
    if tokenizer.get("padding"):
        tokenizer["padding"]["direction"] = "Right"


def _max_length(
    repository: Repository, stated: int | None, config: dict[str, Any], saved: dict[str, Any]
) -> int:
    positions = config.get("max_position_embeddings") or config.get("n_positions") or _NO_LIMIT
    positions = (
        _NO_LIMIT if positions < 0 else positions - 2 * (config.get("model_type") in _POSITIONS_AFTER_PADDING)
    )
    limit = min(stated or saved.get("model_max_length") or _NO_LIMIT, positions)
    if limit >= _NO_LIMIT - 2:
        raise unfit(
            f"{repository.name} does not say how many tokens it takes; give `opserve pull` --max-length."
        )
    return int(limit)
