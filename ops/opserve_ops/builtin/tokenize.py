"""The Tokenize op, which turns texts into token ids. Runs in a worker."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from opserve_ops.declarations import OPSERVE_DOMAIN, OpError
from opserve_ops.extras import import_extra
from opserve_ops.python_ops import op

_TOKENS = {"datatype": "INT64", "shape": ["rows", None], "doc": "[rows, tokens]"}
_PAD_TOKENS = ("[PAD]", "<pad>")


# Not rowwise: the longest text of a call sets the length of every row.
@op(
    domain=OPSERVE_DOMAIN,
    inputs=[{"datatype": "BYTES", "shape": ["rows"], "doc": "[rows]"}],
    outputs=[{"name": "ids", **_TOKENS}, {"name": "mask", **_TOKENS}],
)
class Tokenize:
    """Turns texts into token ids and an attention mask, padded to the longest. Needs the `text` extra."""

    def __init__(
        self,
        *,
        tokenizer: Annotated[str, "The text of a Hugging Face tokenizer.json."],
        max_length: Annotated[int, "Longer texts are cut. 0 takes the tokenizer's own limit, if any."] = 0,
    ) -> None:
        tokenizers = import_extra("tokenizers", "text", "Tokenize")
        tokenizers.set_max_threads(1)  # its own pool would ignore the model's thread budget
        if max_length < 0:
            raise OpError(f"max_length must not be negative, but is {max_length}")
        try:
            settings = tokenizers.Tokenizer.from_str(tokenizer.removeprefix("\ufeff"))
            self._tokenizer = settings.compile()
        except ValueError as error:
            raise OpError(
                f"attribute 'tokenizer' must hold the contents of a tokenizer.json ({error})"
            ) from None
        self._truncation = settings.truncation
        if max_length:
            side = self._truncation.direction if self._truncation else "right"
            self._truncation = tokenizers.Truncation(max_length, direction=side)
        # A saved tokenizer often pads to a fixed length, which only wastes the model's time.
        if saved := settings.padding:
            self._padding = tokenizers.Padding(saved.direction, saved.pad_id)
        else:
            known = [id_ for id_ in map(self._tokenizer.token_to_id, _PAD_TOKENS) if id_ is not None]
            self._padding = tokenizers.Padding(pad_id=known[0] if known else 0)

    def __call__(self, texts: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        rows = self._tokenizer.encode_batch(
            texts.tolist(), padding=self._padding, truncation=self._truncation
        )
        shape = len(rows), len(rows[0]) if rows else 0
        return (
            np.array([row.ids for row in rows], np.int64).reshape(shape),
            np.array([row.attention_mask for row in rows], np.int64).reshape(shape),
        )
