"""The check that a server answers a workload's requests as the bare runtime does."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

from harness.requests import Traffic
from racing.bare import open_sessions
from racing.workloads import Workload

CHECKED_REQUESTS = 8

Outputs = dict[str, np.ndarray]


class ContestantError(Exception):
    """A contestant did not start, or answered wrongly."""


@functools.cache
def right_answers(home: Path, workload: Workload) -> list[Outputs]:
    sessions, answers = open_sessions(home, workload, threads=1), []
    for model, feed in workload.calls(CHECKED_REQUESTS):
        names = [output.name for output in sessions[model].get_outputs()]
        answers.append(dict(zip(names, sessions[model].run(names, feed), strict=True)))
    return answers


def outputs_of(reply: httpx.Response) -> Outputs:
    outputs = reply.json()["outputs"]
    if isinstance(outputs, dict):  # from opserve's own route
        return {name: np.array(values) for name, values in outputs.items()}
    return {output["name"]: np.reshape(output["data"], output["shape"]) for output in outputs}


def agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """Triton and MLServer give a row's single value, such as a label, an axis of its own."""
    found, expected = np.atleast_2d(found, expected)
    return found.shape == expected.shape and np.allclose(found, expected, rtol=1e-3, atol=1e-4)


def verify(url: str, traffic: Traffic, home: Path, workload: Workload) -> None:
    """Sends different requests at once, so that a server that mixes up a batch is caught."""
    requests = traffic.requests[:CHECKED_REQUESTS]
    with httpx.Client(base_url=url, trust_env=False) as client, ThreadPoolExecutor(len(requests)) as pool:
        try:
            replies = list(pool.map(lambda request: request.send(client), requests))
        except httpx.HTTPError as error:
            raise ContestantError(f"A request to {url} failed: {error}") from error
    if not workload.is_checked:
        return
    for reply, expected in zip(replies, right_answers(home, workload), strict=True):
        found = outputs_of(reply)
        if found.keys() != expected.keys() or not all(agree(found[name], expected[name]) for name in found):
            raise ContestantError(f"An answer from {reply.url} differs from the bare runtime's.")
