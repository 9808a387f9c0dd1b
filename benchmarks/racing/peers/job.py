"""What a peer is to serve, and how. The programs in this folder run in the peers' own environments."""

import json
import os
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import onnxruntime

JOB = SimpleNamespace(**json.loads(os.environ["PEER_JOB"]))  # from racing/launch.py
BATCH_WINDOW_MS = 1

Tensors = dict[str, np.ndarray]


class Model:
    def __init__(self, name: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = JOB.threads
        self.session = onnxruntime.InferenceSession(JOB.files[name], options, ["CPUExecutionProvider"])
        self.outputs = [output.name for output in self.session.get_outputs()]
        self.takes_tokens = any(port.name == "attention_mask" for port in self.session.get_inputs())

    def run(self, feed: Tensors) -> Tensors:
        return dict(zip(self.outputs, self.session.run(self.outputs, feed), strict=True))

    def run_together(self, feeds: Sequence[Tensors]) -> list[Tensors]:
        """Each feed is one row."""
        if len(feeds) == 1:
            return [self.run(feeds[0])]
        if self.takes_tokens:
            return self._run_padded(feeds)
        results = self.run(
            {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        ).items()
        return [{name: array[row : row + 1] for name, array in results} for row in range(len(feeds))]

    def _run_padded(self, feeds: Sequence[Tensors]) -> list[Tensors]:
        """Zeros in the mask hide the padding from the model, and the outputs are cut back to each length."""
        lengths = [feed["attention_mask"].shape[1] for feed in feeds]
        padded = {name: np.zeros((len(feeds), max(lengths)), np.int64) for name in feeds[0]}
        for row, feed in enumerate(feeds):
            for name, array in feed.items():
                padded[name][row, : lengths[row]] = array[0]
        results = self.run(padded).items()
        return [
            {name: array[row : row + 1, :length] for name, array in results}
            for row, length in enumerate(lengths)
        ]
