"""Triton's own clients, unchanged."""

import asyncio

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException

from support.models import parse
from support.oip import triton_inputs, triton_outputs

X = np.float32([[0.25, -1, 2], [3, 1, 2]])
MODEL = parse(
    "(float[N, 3] x) => (float[N, 3] same, float[N, 3] negated) { same = Identity(x) negated = Neg(x) }"
)


@pytest.fixture
def client(either):
    either.upload("pair", MODEL)
    with triton.InferenceServerClient(either.address) as opened:
        yield opened


def test_health_metadata_and_config(client):
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("pair", "1")) == (
        True,
    ) * 3
    assert not client.is_model_ready("absent")
    assert {"binary_tensor_data", "statistics"} <= set(client.get_server_metadata()["extensions"])
    metadata = client.get_model_metadata("pair")
    assert (metadata["versions"], metadata["platform"]) == (["1"], "onnxruntime_onnx")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    config = client.get_model_config("pair")
    assert (config["max_batch_size"] > 0, config["input"][0]["dims"]) == (True, [3])
    assert "sequence_batching" not in config


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_inference(client, binary, compression):
    wanted = [triton.InferRequestedOutput("negated", binary), triton.InferRequestedOutput("same", not binary)]
    options = {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
    result = client.infer("pair", triton_inputs({"x": X}, binary), "1", wanted, "mine", **options)
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("mine", "1")
    assert {name: array.tolist() for name, array in triton_outputs(result).items()} == {
        "negated": (-X).tolist(),
        "same": X.tolist(),
    }


def test_a_reply_is_compressed_for_a_client_that_names_one_encoding(either, client):
    for accepted, expected in (("gzip", "gzip"), ("gzip, deflate, br", None)):
        headers = {"accept-encoding": accepted}
        reply = either.http.post("/models/pair/infer", json={"inputs": {"x": X.tolist()}}, headers=headers)
        assert (reply.headers.get("content-encoding"), reply.json()["outputs"]["same"]) == (
            expected,
            X.tolist(),
        )


def test_classification(either, client):
    either.upload("pair", MODEL, labels={"same": ["cat", "dog", "eel"]})
    wanted = [
        triton.InferRequestedOutput("same", class_count=2),
        triton.InferRequestedOutput("negated", class_count=9),
    ]
    outputs = triton_outputs(client.infer("pair", triton_inputs({"x": X}), outputs=wanted))
    assert outputs["same"].tolist() == [
        ["2.000000:2:eel", "0.250000:0:cat"],
        ["3.000000:0:cat", "2.000000:2:eel"],
    ]
    assert outputs["negated"][0].tolist() == ["1.000000:1", "-0.250000:0", "-2.000000:2"]


def test_statistics_count_rows_runs_and_requests(client):
    def counts():
        (stats,) = client.get_inference_statistics("pair")["model_stats"]
        stages = {name: stage["count"] for name, stage in stats["inference_stats"].items()}
        assert (
            stages["queue"] == stages["compute_input"] == stages["compute_infer"] == stages["compute_output"]
        )
        return np.array(
            [stats["inference_count"], stats["execution_count"], stages["success"], stages["fail"]]
        )

    before = counts()
    for _ in range(3):
        client.infer("pair", triton_inputs({"x": X}))
    with pytest.raises(InferenceServerException, match="must have the datatype FP32"):
        client.infer("pair", triton_inputs({"x": X.astype(np.float64)}))
    assert (counts() - before).tolist() == [6, 3, 3, 1]
    assert "pair" in {stats["name"] for stats in client.get_inference_statistics()["model_stats"]}


def test_the_asyncio_client(either, client):
    async def ask_many():
        async with triton_aio.InferenceServerClient(either.address) as aio:
            assert await aio.is_model_ready("pair")
            requests = (triton_inputs({"x": X + index}, index % 2 == 0, triton_aio) for index in range(40))
            return await asyncio.gather(*(aio.infer("pair", inputs) for inputs in requests))

    for index, result in enumerate(asyncio.run(ask_many())):
        np.testing.assert_array_equal(result.as_numpy("negated"), -(X + index))
