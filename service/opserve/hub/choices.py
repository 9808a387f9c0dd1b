"""Holds what the user has said of a repository, which wins over what its files say."""

from dataclasses import dataclass
from typing import Literal

Task = Literal["embedding", "rerank", "text-classification", "image-classification", "raw"]
Pooling = Literal["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"]


@dataclass(frozen=True)
class Choices:
    revision: str | None = None
    file: str | None = None
    task: Task | None = None
    pooling: Pooling | None = None
    normalize: bool | None = None
    max_length: int | None = None
