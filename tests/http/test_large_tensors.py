"""Bodies and replies that go through the arena, in slices and off the event loop."""

import gzip
import json
import mmap
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opserve.errors import TooLarge
from opserve.ipc.arena import Arena
from opserve.ipc.mailbox import Mailbox
from opserve.ipc.pages import create_memory
from support.models import parse
from support.raw_http import Connection, request_bytes
from support.servers import wait_for

NEGATE = parse("(float[N] x) => (float[N] y) { y = Neg(x) }")
WHOLE = parse("(float[N] x) => (float[N] y) <int64 a = {0}> { n = Neg(x) y = CumSum(n, a) }")
MIXED = parse("(uint8[N] a, double[N] b) => (uint8[N] c, double[N] d) { c = Identity(a) d = Neg(b) }")
NAMES = {"float32": "FP32", "float64": "FP64", "uint8": "UINT8"}


def binary_request(name, compressed=False, **arrays):
    inputs = [
        {
            "name": key,
            "datatype": NAMES[x.dtype.name],
            "shape": x.shape,
            "parameters": {"binary_data_size": x.nbytes},
        }
        for key, x in arrays.items()
    ]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = text + b"".join(x.tobytes() for x in arrays.values())
    return request_bytes(
        f"/v2/models/{name}/infer",
        gzip.compress(body, 1) if compressed else body,
        inference_header_content_length=len(text),
        content_encoding="gzip" if compressed else None,
    )


def tensor_bytes(reply):
    assert reply.status == 200, reply.body
    return reply.body[int(reply.headers["inference-header-content-length"]) :]


def values(count, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, count).astype("f")


def shared_bytes(server):
    files = (
        path for path in Path(f"/proc/{server.process.pid}/fd").iterdir() if "memfd" in str(path.resolve())
    )
    return sum(512 * file.stat().st_blocks for file in files)


@pytest.mark.parametrize("count", [16_000, 17_000, 70_000, 300_001, 3_000_000])
def test_tensors_of_every_size_whether_split_or_not(either, count):
    either.upload("negate", NEGATE)
    either.upload("whole", WHOLE)
    x = values(count)
    with Connection(either) as connection:
        for compressed in (False, True):
            assert (
                tensor_bytes(connection.send(binary_request("negate", compressed, x=x)).reply())
                == (-x).tobytes()
            )
        summed = np.frombuffer(tensor_bytes(connection.send(binary_request("whole", x=x)).reply()), "f")
    np.testing.assert_array_equal(summed, np.cumsum(-x))


def test_a_tensor_that_the_one_before_it_leaves_unaligned(either):
    either.upload("mixed", MIXED)
    a, b = values(100_003).astype(np.uint8), values(100_003, 1).astype(float)
    with Connection(either) as connection:
        reply = connection.send(binary_request("mixed", a=a, b=b)).reply()
    assert tensor_bytes(reply) == a.tobytes() + (-b).tobytes()


def test_callers_never_see_each_others_bytes_though_some_hang_up(either):
    either.upload("negate", NEGATE)

    def call(seed):
        rng = np.random.default_rng(seed)
        for turn in range(10):
            x = values(rng.integers(20_000, 1_500_000), 100 * seed + turn)
            request = binary_request("negate", x=x)
            with Connection(either) as connection:
                if rng.random() < 0.3:
                    connection.send(request[: rng.choice([len(request) // 2, len(request)])])
                else:
                    assert tensor_bytes(connection.send(request).reply()) == (-x).tobytes()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(call, range(6)))
    assert "Traceback" not in either.log


def test_a_large_request_that_arrives_slowly_with_others_behind_it(either):
    either.upload("negate", NEGATE)
    tensors = [values(500_000), values(3, 1), values(400_000, 2)]
    stream = b"".join(binary_request("negate", x=x) for x in tensors)

    def send():
        for start in range(0, len(stream), 150_001):
            connection.send(stream[start : start + 150_001])
            time.sleep(0.002)  # so that the parts arrive apart

    with Connection(either) as connection, ThreadPoolExecutor(1) as pool:
        pool.submit(send)
        assert [tensor_bytes(connection.reply()) for _ in tensors] == [(-x).tobytes() for x in tensors]


def test_a_version_that_is_replaced_while_its_body_arrives(server):
    server.upload("swapped", WHOLE)
    request = binary_request("swapped", x=(x := values(1_000_000)))
    with Connection(server) as connection:
        connection.send(request[:2_000_000])
        server.upload("swapped", NEGATE)
        assert tensor_bytes(connection.send(request[2_000_000:]).reply()) == (-x).tobytes()


def test_bodies_past_the_budget_are_refused_and_their_connections_stay_usable(start_server):
    server = start_server("--max-body-mb", 16)  # so 64 MiB may be under way
    server.upload("negate", NEGATE)
    request = binary_request("negate", x=(x := values(4_000_000)))
    connections = [Connection(server).send(request[:-1]) for _ in range(6)]
    replies = [connection.send(request[-1:]).reply() for connection in connections]
    assert {reply.status for reply in replies} == {200, 503}
    for connection in connections:
        with connection:
            assert tensor_bytes(connection.send(request).reply()) == (-x).tobytes()


def test_shared_memory_is_reused_and_then_given_back(start_server):
    server = start_server()
    server.upload("whole", WHOLE)
    request = binary_request("whole", x=values(10_000_000))
    with Connection(server) as connection:
        for _ in range(5):
            tensor_bytes(connection.send(request).reply())
        assert 2 * len(request) < shared_bytes(server) < 5 * len(request)
        wait_for(lambda: shared_bytes(server) < len(request) / 2)


@pytest.mark.parametrize("fate", ["invalid", "refused", "abandoned"])
def test_the_memory_of_a_request_that_fails_is_given_back(start_server, fate):
    server = start_server("--max-body-mb", 32)
    server.upload("whole", WHOLE, batching="off")
    path = "/models/whole/infer" + "?timeout_ms=100" * (fate == "refused")
    name = b"z" if fate == "invalid" else b"x"
    request = request_bytes(path, b'{"inputs":{"%b":[1%b]}}' % (name, b",1" * 6_000_000))

    def call(_):
        with Connection(server) as connection:
            connection.send(request)
            return fate == "abandoned" or connection.reply().status != 200

    with ThreadPoolExecutor(8) as pool:
        assert any(list(pool.map(call, range(16))))
    wait_for(lambda: shared_bytes(server) <= 20 << 20)  # each of five regions may keep 4 MiB


def test_tensors_that_do_not_fit_an_instance_touch_none_of_its_memory():
    memory = create_memory("test", 1 << 20, parts=2)
    with socket.socket() as connection, pytest.raises(TooLarge):
        Mailbox(connection, memory, mmap.mmap(-1, 1)).send((), {"a": values(200_000), "b": values(200_000)})
    assert os.fstat(memory).st_blocks == 0
    os.close(memory)


@given(st.lists(st.integers(0, 300_000) | st.sampled_from(["drop", "trim"]), max_size=40), st.randoms())
def test_blocks_of_an_arena_keep_their_content(steps, random):
    memory = create_memory("test", 8 << 20)
    arena = Arena(memory)
    os.close(memory)
    blocks = [(arena.allocate(4 << 20), 0)]  # the first 4 MiB are never trimmed
    blocks[0][0][:] = 0
    for mark, step in enumerate(steps, 1):
        if step == "drop":
            index = random.randint(1, len(blocks))
            del blocks[index : index + 1]
        elif step == "trim":
            arena.start_period()
            while arena.trim():
                pass
        else:
            blocks.append((arena.allocate(step), mark))
            blocks[-1][0][:] = mark
    assert all((block == mark).all() for block, mark in blocks)
    del blocks
    assert arena.offset_of(arena.allocate(8 << 20)) == 0
    assert arena.offset_of(arena.allocate(9 << 20)) is None
