"""Requests that are queued at the same moment."""

import numpy as np

from support.models import oracle
from support.raw_http import together

GATHER = {"max_delay_ms": 150}  # long enough for a test's requests to meet


def run_together(server, name, model, requests, **settings):
    server.upload(name, model, **GATHER, **settings)
    return ask_together(server, name, model, requests)


def ask_together(server, name, model, requests):
    """Checks each answer against the oracle, and gives the rows of each request's run, or its status."""
    bodies = [{"inputs": {key: array.tolist() for key, array in feeds.items()}} for feeds in requests]
    outcomes, replies = [], together(server, f"/models/{name}/infer?timings=true", bodies)
    for feeds, reply in zip(requests, replies, strict=True):
        for key, expected in oracle(model, feeds).items() if reply.status == 200 else ():
            np.testing.assert_allclose(np.ravel(reply.json()["outputs"][key]), expected.ravel(), 1e-6)
        outcomes.append(reply.json()["timings"]["batch_rows"] if reply.status == 200 else reply.status)
    return outcomes
