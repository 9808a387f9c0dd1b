"""ONNX Runtime with no server around it: the ceiling for speed, and the judge of answers."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

from harness.load import Sample
from harness.models import Feed


def open_session(file: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


def run_for(
    session: onnxruntime.InferenceSession, row: Feed, callers: int, batch: int, seconds: int
) -> Sample:
    """The rate counts rows, and the latencies are those of whole runs."""
    feed = {name: array.repeat(batch, axis=0) for name, array in row.items()}

    def call(_: int) -> np.ndarray:
        session.run(None, feed)  # warms up
        moments = [time.perf_counter()]
        while moments[-1] - moments[0] < seconds:
            session.run(None, feed)
            moments.append(time.perf_counter())
        return np.diff(moments)

    with ThreadPoolExecutor(callers) as pool:
        durations = list(pool.map(call, range(callers)))
    p50_ms, p99_ms = 1000 * np.percentile(np.concatenate(durations), [50, 99])
    return Sample(float(sum(batch / runs.mean() for runs in durations)), 0, float(p50_ms), float(p99_ms))
