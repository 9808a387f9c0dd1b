"""Memory, threads, processes and descriptors level off."""

import contextlib

import numpy as np
import psutil
import pytest

from support.models import parse
from support.servers import wait_for

MEGABYTE = 1 << 20


def usage(server):
    processes = [psutil.Process(server.process.pid), *server.processes()]
    totals = {"memory": 0, "threads": 0, "descriptors": 0, "processes": 0}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            totals["memory"] += process.memory_info().rss
            totals["threads"] += process.num_threads()
            totals["descriptors"] += process.num_fds()
            totals["processes"] += 1
    return totals


def assert_level(before, after):
    # The server's pools may still add a thread or two, and a connection may be open or closed.
    allowed = {"memory": 24 * MEGABYTE, "threads": 3, "descriptors": 3, "processes": 0}
    assert all(after[kind] - before[kind] <= most for kind, most in allowed.items()), (before, after)


@pytest.mark.parametrize(
    ("megabytes", "rounds"),
    [(8, 10), pytest.param(64, 30, marks=[pytest.mark.slow, pytest.mark.timeout(900)])],
)
def test_a_model_loaded_and_deleted_again_and_again(start_server, megabytes, rounds):
    server = start_server()
    table = np.ones((megabytes * 1024, 256), np.float32)
    model = parse(
        "(int64[N] i) => (float[N,256] y) { y = Gather(table, i) }", table=table
    ).SerializeToString()

    def usage_after(times):
        for _ in range(times):
            server.upload("passing", model)
            assert server.infer("passing", {"i": [1]}) == {"y": [[1] * 256]}
            assert server.http.put("/models/passing", content=model[:-100]).status_code == 422
            assert server.http.delete("/models/passing").is_success
        wait_for(lambda: not server.workers())
        return usage(server)

    assert_level(usage_after(3), usage_after(rounds - 3))


def test_two_thousand_different_input_lengths(start_server):
    server = start_server()
    graph = """(float[N,L] x) => (float[N,1] y) <int64[2] times = {1, 64}, int64[1] axis = {1}> {
        wide = Tile(x, times) positive = Abs(wide) y = ReduceSum(positive, axis)
    }"""
    server.upload("lengths", parse(graph))
    lengths = (np.random.default_rng(0).permutation(2000) + 1).tolist()

    def usage_after(some):
        for length in some:
            assert server.infer("lengths", {"x": [[1] * length]}) == {"y": [[64 * length]]}
        return usage(server)

    assert_level(usage_after(lengths[:500]), usage_after(lengths[500:]))
