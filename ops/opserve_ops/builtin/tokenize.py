"""The Tokenize op, which turns texts into token ids. Runs in a worker."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from opserve_ops.declarations import OPSERVE_DOMAIN
from opserve_ops.python_ops import op
from opserve_ops.tokenizing import joined, shared_encoder

_TOKENS = {"datatype": "INT64", "shape": ["rows", None], "doc": "[rows, tokens]"}


# Not rowwise: the longest text of a call sets the length of every row.
@op(
    domain=OPSERVE_DOMAIN,
    inputs=[
        {"datatype": "BYTES", "shape": ["rows"], "doc": "[rows]"},
        {"datatype": "BYTES", "shape": ["rows"], "doc": "[rows]: the second text of each pair"},
        {"datatype": "BYTES", "shape": [], "doc": "One text, which is put before each of the first"},
    ],
    outputs=[
        {"name": "ids", **_TOKENS},
        {"name": "mask", **_TOKENS},
        {"name": "segments", **_TOKENS, "optional": True, "doc": "[rows, tokens]: BERT's token_type_ids"},
    ],
)
class Tokenize:
    """Turns texts into token ids and an attention mask, padded to the longest. Needs the `text` extra."""

    def __init__(
        self,
        *,
        tokenizer: Annotated[str, "The text of a Hugging Face tokenizer.json."],
        max_length: Annotated[int, "Longer texts are cut. 0 takes the tokenizer's own limit, if any."] = 0,
    ) -> None:
        self._encoder = shared_encoder(tokenizer, max_length)

    def __call__(
        self, texts: NDArray[Any], pairs: NDArray[Any] | None = None, prompt: NDArray[Any] | None = None
    ) -> tuple[NDArray[np.int64], ...]:
        rows = self._encoder.encode(joined(texts, pairs, prompt))
        length = max(map(len, rows), default=0)
        ids = np.full((len(rows), length), self._encoder.pad_id, np.int64)
        mask, segments = np.zeros_like(ids), np.zeros_like(ids)
        for index, row in enumerate(rows):
            place = index, slice(length - len(row), None) if self._encoder.pads_left else slice(len(row))
            ids[place], mask[place], segments[place] = row.ids, 1, row.type_ids
        return ids, mask, segments
