"""Execution providers. The slow tests install other builds of the runtime, and need no device."""

import json
import subprocess
import sys

import numpy as np
import pytest

from support.models import oracle, parse
from support.servers import ROOT
from support.stores import write_tree
from support.versions import ask, times

CPU, CUDA, OPENVINO = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "OpenVINO"))
ON_GPU = {"m/config.pbtxt": "instance_group { kind: KIND_GPU gpus: 1 }", "m/1/model.onnx": times(2)}


def configure(server, name, **settings):
    return server.http.patch(f"/models/{name}/settings", json=settings)


def warnings_of(server, name):
    return {each["code"]: each["message"] for each in server.describe(name)["warnings"]}


def providers_of(server, name):
    return {each["name"]: each["nodes"] for each in server.describe(name)["providers"]}


def with_build(package, folder):
    """The variables that put it before the usual build."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", folder / package, package], check=True)
    return {"PYTHONPATH": str(folder / package)}


def test_a_build_without_cuda(start_server, tmp_path):
    server = start_server("--models", write_tree(tmp_path / "models", ON_GPU))
    assert (ask(server, "m"), providers_of(server, "m")) == ((1, 2), {CPU: 1})
    assert "serves on the CPU" in warnings_of(server, "m")["gpu_ignored"]
    assert "asks for a GPU" in server.log
    for providers in ([CUDA], [CPU, CUDA], ["CUDA", CPU]):
        assert "has no provider 'CUDA" in configure(server, "m", providers=providers).json()["error"]
    assert configure(server, "m", providers=[CUDA, CPU], provider_options={CUDA: {"device_id": 1}}).is_success
    assert list(warnings_of(server, "m")) == ["provider_fell_back"]
    assert server.http.get("/v2/models/m/config").json()["instance_group"][0]["kind"] == "KIND_CPU"
    assert configure(server, "m", providers=[CPU]).is_success
    assert warnings_of(server, "m") == {}
    assert "names 'CUDA'" in configure(server, "m", provider_options={"CUDA": {}}).json()["error"]
    assert configure(server, "m", provider_options={CUDA: {"device_id": [1]}}).status_code == 400


@pytest.mark.slow
def test_a_cuda_build_without_its_device(start_server, tmp_path):
    variables = with_build("onnxruntime-gpu", tmp_path) | {"CUDA_VISIBLE_DEVICES": ""}
    server = start_server("--models", write_tree(tmp_path / "models", ON_GPU), env=variables)
    error = server.describe("m")["error"]
    assert f"{CUDA} did not start" in error
    assert "cannot open shared object file" in error or "CUDA failure" in error
    assert configure(server, "m", providers=[CUDA, CPU]).is_success
    assert (ask(server, "m"), providers_of(server, "m")) == ((1, 2), {CPU: 1})
    assert f"{CUDA} did not start" in warnings_of(server, "m")["provider_fell_back"]
    assert "onnxruntime and onnxruntime-gpu" in configure(server, "m", providers=[OPENVINO]).json()["error"]


@pytest.mark.slow
def test_openvino(start_server, tmp_path):
    ops = ("--ops", ROOT / "models/ops/cube.py")
    server, rng = (
        start_server(*ops, env=with_build("onnxruntime-openvino", tmp_path)),
        np.random.default_rng(0),
    )
    weights, x = rng.standard_normal((4, 3), np.float32), rng.standard_normal((5, 4), np.float32)
    model = parse("(float[N, 4] x) => (float[N, 3] y) { t = MatMul(x, w)  y = Relu(t) }", 17, w=weights)
    options = {
        OPENVINO: {
            "device_type": "CPU",
            "load_config": json.dumps({"CPU": {"INFERENCE_PRECISION_HINT": "f32"}}),
        }
    }
    server.upload("m", model, providers=[OPENVINO], provider_options=options, memory_mb=1)
    assert providers_of(server, "m") == {OPENVINO: 2, CPU: 0}
    assert server.describe("m")["batching"]["enabled"]
    reply = server.post("m", {"x": x.tolist()}, timings="true").json()
    np.testing.assert_allclose(reply["outputs"]["y"], oracle(model, {"x": x})["y"], atol=1e-5)
    assert reply["timings"]["nodes"] or "cannot profile single runs" in reply["timings"]["unavailable"]

    (fork_server,) = set(server.processes()) - set(server.workers())
    assert not any("providers_openvino" in each.path for each in fork_server.memory_maps())
    for wrong, cause in (
        ({"device_type": "NPU"}, "Device NPU is not available"),
        ({"nope": "1"}, "option: nope"),
    ):
        assert cause in configure(server, "m", provider_options={OPENVINO: wrong}).json()["error"]
    assert providers_of(server, "m")[OPENVINO] == 2

    mixed = parse("(float[N, 4] x) => (float[N, 3] y) { t = MatMul(x, w)  y = user.Cube(t) }", 17, w=weights)
    server.upload("mixed", mixed, providers=[OPENVINO], provider_options=options)
    assert providers_of(server, "mixed") == {OPENVINO: 1, CPU: 1}
    np.testing.assert_allclose(server.infer("mixed", {"x": x.tolist()})["y"], (x @ weights) ** 3, rtol=1e-4)
