"""ONNX Runtime with no server around it: the ceiling for speed, and the judge of answers."""

import itertools
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession, SessionOptions

from harness.models import Feed, model_file
from harness.samples import Sample
from opserve_ops import library_path
from racing.workloads import Workload

Batch = tuple[InferenceSession, Feed]


def open_sessions(home: Path, workload: Workload, threads: int) -> dict[str, InferenceSession]:
    options = SessionOptions()
    options.intra_op_num_threads = threads
    options.register_custom_ops_library(library_path())  # for an optimised model
    return {
        model: InferenceSession(model_file(home, model), options, ["CPUExecutionProvider"])
        for model in workload.models
    }


def make_batches(sessions: Mapping[str, InferenceSession], workload: Workload, rows: int) -> list[Batch]:
    """Only a workload of one model and one shape may have more than one row in a batch."""
    calls, batches = list(workload.calls(workload.different)), []
    for start in range(0, len(calls), rows):
        models, feeds = zip(*calls[start : start + rows], strict=True)
        merged = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        batches.append((sessions[models[0]], merged))
    return batches


def run_for(batches: Sequence[Batch], rows: int, callers: int, seconds: int) -> Sample:
    """The rate counts rows, and the latencies are those of whole runs."""
    upcoming = itertools.cycle(batches)

    def call(_: int) -> np.ndarray:
        session, feed = batches[0]
        session.run(None, feed)  # warms up
        moments = [time.perf_counter()]
        while moments[-1] - moments[0] < seconds:
            session, feed = next(upcoming)
            session.run(None, feed)
            moments.append(time.perf_counter())
        return np.diff(moments)

    with ThreadPoolExecutor(callers) as pool:
        durations = list(pool.map(call, range(callers)))
    p50_ms, p99_ms = 1000 * np.percentile(np.concatenate(durations), [50, 99])
    return Sample(float(sum(rows / runs.mean() for runs in durations)), 0, float(p50_ms), float(p99_ms))
