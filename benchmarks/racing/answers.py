"""A workload's requests, and the check that a server answers them as the bare runtime does."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

from harness.load import Request, inference
from harness.models import model_file, one_row
from racing.bare import open_session
from racing.workloads import Workload

DIFFERENT_REQUESTS = 8


class ContestantError(Exception):
    """A contestant did not start, or answered wrongly."""


@functools.cache
def questions(home: Path, workload: Workload) -> list[tuple[Request, np.ndarray]]:
    session = open_session(model_file(home, workload.model), threads=1)
    feeds = (one_row(workload.model, seed) for seed in range(DIFFERENT_REQUESTS))
    return [
        (inference(workload.model, feed, binary=workload.binary), session.run(None, feed)[0])
        for feed in feeds
    ]


def verify(url: str, home: Path, workload: Workload) -> None:
    """Sends different requests at once, so that a server that mixes up a batch is caught."""
    requests, answers = zip(*questions(home, workload), strict=True)
    with httpx.Client(base_url=url, trust_env=False) as client, ThreadPoolExecutor(len(requests)) as pool:
        try:
            replies = list(pool.map(lambda request: request.send(client), requests))
        except httpx.HTTPError as error:
            raise ContestantError(f"A request to {url} failed: {error}") from error
    for reply, expected in zip(replies, answers, strict=True):
        output = reply.json()["outputs"][0]
        found = np.reshape(output["data"], output["shape"])
        if found.shape != expected.shape or not np.allclose(found, expected, rtol=1e-3, atol=1e-4):
            raise ContestantError(f"An answer from {reply.url} differs from the bare runtime's.")
