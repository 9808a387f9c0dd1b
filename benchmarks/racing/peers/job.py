"""What a peer is to serve, and how. The programs in this folder run in the peers' own environments."""

import json
import os
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import onnxruntime

JOB = SimpleNamespace(**json.loads(os.environ["PEER_JOB"]))  # from racing/launch.py
BATCH_WINDOW_MS = 1  # for batchers that need one


class Model:
    """Every model of the race has one FP32 output."""

    def __init__(self) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = JOB.threads
        self.session = onnxruntime.InferenceSession(JOB.file, options, ["CPUExecutionProvider"])
        self.output = self.session.get_outputs()[0].name

    def run(self, feed: dict[str, np.ndarray]) -> np.ndarray:
        return self.session.run(None, feed)[0]

    def run_together(self, feeds: Sequence[dict[str, np.ndarray]]) -> list[np.ndarray]:
        """Each feed is one row."""
        if len(feeds) == 1:
            return [self.run(feeds[0])]
        merged = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        return list(self.run(merged)[:, np.newaxis])
