"""The one inference entry, called with arrays and no HTTP, over real workers."""

import asyncio
import contextlib

import numpy as np
import onnx
import pytest

from opserve.errors import BadRequest, DeadlineExceeded, NotFound
from opserve.http.assembly import assembled
from opserve.inference.arrays import infer
from opserve.settings import ServerSettings
from opserve.supervisor.fork_client import ForkClient
from opserve.supervisor.supervisor import Supervisor
from support.models import oracle, parse

PAIR = parse("(float[N, 2] x) => (float[N, 2] a, float[N, 2] b) { a = Neg(x) b = Softmax <axis = 1> (x) }")
SPIN = parse(
    """(int64 turns) => (float y) <bool go = {1}, float zero = {0}, float one = {1}> {
        y = Loop(turns, go, zero) <body = turn (int64 i, bool c, float s) => (bool d, float t) {
            d = Identity(c) t = Add(s, one) }> }"""
)


@pytest.fixture
def with_entry(tmp_path):
    (models := tmp_path / "models").mkdir()
    onnx.save(PAIR, models / "pair.onnx")
    onnx.save(SPIN, models / "spin.onnx")
    settings = ServerSettings(models=[models], store=str(tmp_path / "store"))

    async def serve(use):
        with contextlib.closing(Supervisor(settings, ForkClient())) as supervisor:
            async with assembled(settings, supervisor, "127.0.0.1") as (parts, _):
                await use(parts.inference, parts.registry)

    return lambda use: asyncio.run(serve(use))


def test_callers_share_batches_and_get_their_own_tensors(with_entry):
    rows = np.random.default_rng(0).standard_normal((20, 1, 2)).astype("f")

    async def use(inference, registry):
        await infer(inference, "pair", {"x": rows[0]})
        answers = await asyncio.gather(*(infer(inference, "pair", {"x": x}, outputs=["b"]) for x in rows))
        for x, (version, outputs, _) in zip(rows, answers, strict=True):
            assert (version, list(outputs)) == (1, ["b"])
            np.testing.assert_allclose(outputs["b"], oracle(PAIR, {"x": x})["b"], 1e-6)
        statistics = registry.running("pair", None).statistics
        assert (statistics.successes, max(statistics.batch_counts) > 1) == (21, True)

    with_entry(use)


def test_arrays_pass_the_same_checks_as_bodies(with_entry):
    good = np.zeros((1, 2), "f")
    refused = [
        ("invalid_inputs", {"z": good}, ()),
        ("invalid_inputs", {}, ()),
        ("invalid_shape", {"x": np.zeros((1, 3), "f")}, ()),
        ("invalid_datatype", {"x": good.astype(float)}, ()),
        ("invalid_tensor", {"x": [[0, 0]]}, ()),
        ("invalid_outputs", {"x": good}, ["c"]),
    ]

    async def use(inference, _):
        for code, inputs, outputs in refused:
            with pytest.raises(BadRequest) as caught:
                await infer(inference, "pair", inputs, outputs=outputs)
            assert caught.value.code == code
        with pytest.raises(NotFound):
            await infer(inference, "pair", {"x": good}, version=2)

    with_entry(use)


def test_a_deadline_or_a_cancelled_task_withdraws_the_request(with_entry):
    endless = {"turns": np.array(10**15)}

    async def use(inference, registry):
        assert (await infer(inference, "spin", {"turns": np.array(3)})).outputs == {"y": 3}
        with pytest.raises(DeadlineExceeded):
            await infer(inference, "spin", endless, timeout=0.05)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(infer(inference, "spin", endless), 0.05)
        version = registry.running("spin", None)
        assert version.statistics.failures == {"deadline_exceeded": 1, "cancelled": 1}
        assert not version.runner.scheduler.has_callers

    with_entry(use)
