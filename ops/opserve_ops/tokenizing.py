"""Encodes and counts tokens with Hugging Face's tokenizers, for Tokenize and for a worker's scheduler.

Its release 1 changed the interface, and transformers still needs the releases before that.
"""

import os
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from opserve_ops.declarations import OpError
from opserve_ops.extras import import_extra

Text = str | tuple[str, str]

_PAD_TOKENS = ("[PAD]", "<pad>")
_in_use: "WeakValueDictionary[tuple[str, int], TextEncoder]" = WeakValueDictionary()


def shared_encoder(tokenizer: str, max_length: int) -> "TextEncoder":
    """A multilingual vocabulary takes hundreds of megabytes, so a process holds each once."""
    encoder = _in_use.get((tokenizer, max_length)) or TextEncoder(tokenizer, max_length)
    _in_use[tokenizer, max_length] = encoder
    return encoder


class TextEncoder:
    """It never pads. A saved tokenizer often pads to a fixed length, which only wastes the model's time."""

    def __init__(self, tokenizer: str, max_length: int) -> None:
        self._library = tokenizers = import_extra("tokenizers", "text", "Tokenize")
        if max_length < 0:
            raise OpError(f"max_length must not be negative, but is {max_length}")
        try:
            saved = tokenizers.Tokenizer.from_str(tokenizer.removeprefix("\ufeff"))
            self._is_compiled = hasattr(saved, "compile")
            self._tokenizer = saved.compile() if self._is_compiled else saved
        except Exception as error:  # the older releases raise nothing narrower
            raise OpError(
                f"attribute 'tokenizer' must hold the contents of a tokenizer.json ({error})"
            ) from None
        padding, truncation = saved.padding, saved.truncation
        known = [id_ for id_ in map(self._tokenizer.token_to_id, _PAD_TOKENS) if id_ is not None]
        self.pad_id: int = _field(padding, "pad_id", known[0] if known else 0)
        self.pads_left: bool = _field(padding, "direction", "right") == "left"
        self.limit: int = max_length or _field(truncation, "max_length", 0)
        strategy = "longest_first" if max_length else _field(truncation, "strategy", "longest_first")
        self._cutting = {"strategy": strategy, "direction": _field(truncation, "direction", "right")}
        # Its own pool of threads would ignore the model's budget.
        if self._is_compiled:
            tokenizers.set_max_threads(1)
            return
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        saved.no_padding()
        if self.limit:
            saved.enable_truncation(self.limit, **self._cutting)

    def encode(self, texts: Sequence[Text], spare: int = 0) -> list[Any]:
        if not self._is_compiled:
            return list(self._tokenizer.encode_batch(texts))
        truncation = self._library.Truncation(self.limit + spare, **self._cutting) if self.limit else None
        return list(self._tokenizer.encode_batch(texts, padding=None, truncation=truncation))

    def count(self, texts: Sequence[Text]) -> tuple[list[int], list[int]]:
        """How many tokens of each text reach the model, and the positions of the texts that are cut."""
        rows = self.encode(texts, spare=1)
        cut = [
            at
            for at, row in enumerate(rows)
            if 0 < self.limit < len(row) or getattr(row, "overflowing", None)
        ]
        return [min(len(row), self.limit or len(row)) for row in rows], cut


def joined(texts: Any, pairs: Any = None, prompt: Any = None) -> list[Text]:
    """Tokenize's inputs, as the library takes them."""
    firsts = texts.tolist() if prompt is None else [prompt.item() + text for text in texts.tolist()]
    return list(firsts if pairs is None else zip(firsts, pairs.tolist(), strict=True))


def _field(settings: Any, name: str, default: Any) -> Any:
    if not settings:
        return default
    return settings[name] if isinstance(settings, dict) else getattr(settings, name)
