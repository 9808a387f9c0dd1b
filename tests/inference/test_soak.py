"""Mixed models and shapes under cancellations, swaps and killed workers: no answer wrong, none missing."""

import contextlib
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from support.models import bare_session, oracle, parse
from support.raw_http import Connection, request_bytes

GRAPHS = {
    "rowwise": "(float[N, L] x) => (float[N, L] y) { h = Mul(x, k) y = Softmax <axis = 1> (h) }",
    "mixing": "(float[N, L] x) => (float[N, L] y) { h = Mul(x, k) y = Softmax <axis = 0> (h) }",
    "capped": "(float[N, L] x) => (float[N, L] y) { h = Mul(x, k) y = ai.opserve.AddVectors(h, x) }",
}


def version_of(name, number):
    return parse(GRAPHS[name], k=np.float32(number))


@pytest.mark.parametrize("rounds", [12, pytest.param(300, marks=pytest.mark.slow)])
def test_soak(start_server, rounds):
    server, done, sessions = start_server(), threading.Event(), {}
    for name in GRAPHS:
        server.upload(
            name, version_of(name, 1), **({"max_batch_rows": 4, "instances": 2} if name == "capped" else {})
        )

    def call(seed):
        rng, outcomes = np.random.default_rng(seed), Counter()
        while not done.is_set():
            name, x = rng.choice(list(GRAPHS)), rng.standard_normal(rng.integers(1, [7, 4])).astype("f")
            query = "timeout_ms=1" if rng.random() < 0.1 else ""
            with Connection(server) as connection:
                connection.send(request_bytes(f"/models/{name}/infer?{query}", {"inputs": {"x": x.tolist()}}))
                if rng.random() < 0.1:
                    continue
                reply = connection.reply()
            outcomes[reply.status] += 1
            if reply.status == 200:
                key = name, reply.json()["version"]
                session = sessions.get(key) or sessions.setdefault(key, bare_session(version_of(*key)))
                np.testing.assert_allclose(
                    reply.json()["outputs"]["y"], oracle(session, {"x": x})["y"], 1e-4, 1e-6
                )
            else:
                assert query, reply.body
        return outcomes

    chaos = random.Random(0)
    with ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(call, seed) for seed in range(8)]
        try:
            for _ in range(rounds):
                name = chaos.choice(list(GRAPHS))
                server.upload(name, version_of(name, server.describe(name)["version"] + 1))
                with contextlib.suppress(psutil.NoSuchProcess):
                    chaos.choice(server.workers()).kill()
                for name in GRAPHS:  # two kills of one request would make it the culprit
                    server.infer(name, {"x": [[1]]})
                done.wait(0.1)
        finally:
            done.set()
        outcomes = sum((caller.result() for caller in callers), Counter())
    print(dict(outcomes))
    assert outcomes[200] > rounds
    assert set(outcomes) <= {200, 504}
    assert "Traceback" not in server.log
