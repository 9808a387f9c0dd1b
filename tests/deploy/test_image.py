import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from deploy.containers import BASE_IMAGE, Builder, Podman
from deploy.manual import example
from deploy.remote import TOKEN, Remote
from support.models import parse
from support.servers import ROOT, wait_for

pytestmark = pytest.mark.slow

WRITABLE = "--volume=data:/data", f"--env=OPSERVE_ADMIN_TOKEN={TOKEN}"


def one_op(op, datatype, shape, **attributes):
    node = {"op": op, "inputs": ["x"], "outputs": ["y"], "attributes": attributes}
    return {
        "inputs": [{"name": "x", "datatype": datatype, "shape": shape}],
        "nodes": [node],
        "outputs": ["y"],
    }


def test_it_is_small_and_has_no_compiler(image, podman):
    added = podman.inspect(image)["Size"] - podman.inspect(BASE_IMAGE)["Size"]
    print(f"{added / 1e6:.0f} MB above its base")
    assert added < 500e6
    search = "find /usr /opt -type f -executable | grep -E '/(cc1.*|gcc.*|clang.*|ld|cmake)$' || true"
    assert podman("run", "--rm", "--entrypoint=sh", image, "-c", search) == ""


def test_it_serves_with_a_read_only_root_and_no_privileges(image, podman):
    server = podman.serve(image, *WRITABLE, f"--volume={ROOT}/models:/models:ro", token=TOKEN)
    assert server.infer("add_vectors", {"a": [[1, 2, 3]], "b": [[10, 20, 30]]}) == {"c": [[11, 22, 33]]}
    assert podman.is_healthy("server")
    assert set(podman("top", "server", "huser").split()[1:]) == {"10001"}
    assert podman("exec", "server", "printenv", "ORT_DISABLE_TELEMETRY") == "1"

    lower = '(string[N] x) => (string[N] y) { y = StringNormalizer<case_change_action = "LOWER">(x) }'
    server.upload("locale", parse(lower))  # without a locale attribute, the runtime needs en_US.UTF-8
    assert server.infer("locale", {"x": ["ÉCOLE"]}) == {"y": ["école"]}

    pixels, png = np.arange(18, dtype=np.uint8).reshape(2, 3, 3), io.BytesIO()
    Image.fromarray(pixels).save(png, "png")
    server.upload("picture", one_op("DecodeImage", "BYTES", ["N"], height=2, width=3))
    assert server.infer("picture", {"x": [base64.b64encode(png.getvalue()).decode()]})["y"] == [
        pixels.tolist()
    ]
    podman("exec", "server", "python", "-c", "import tokenizers")


def test_the_manuals_run_command(image, podman, tmp_path):
    command, log = example("docker build -t").partition("\ndocker")[2], tmp_path / "run.log"
    podman.env["OPSERVE_ADMIN_TOKEN"] = TOKEN
    podman.start("sh", "-ec", f"podman {command}", log=log)
    server = Remote(8000, TOKEN, log.read_text)
    assert server.upload("m", one_op("Neg", "FP32", ["N"]))["version"] == 1
    assert server.describe("svm")["state"] == "ready"


def test_without_a_token_or_a_volume_it_serves_and_refuses_changes(image, podman):
    server = podman.serve(image, f"--volume={ROOT}/models:/models:ro")
    assert server.infer("svm", {"point": [[1, 1]]})["label"] == ["same"]
    assert server.http.put("/models/m", content=b"").json()["code"] == "admin_token_needed"


def test_sigterm_fails_the_health_check_finishes_requests_and_exits_cleanly(image, podman):
    server = podman.serve(image, *WRITABLE, "--env=OPSERVE_SHUTDOWN_DELAY_S=8", token=TOKEN)
    server.upload("m", one_op("Neg", "FP32", ["N"]), max_delay_ms=12_000)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.infer, "m", {"x": [1]})
        wait_for(lambda: 'opserve_queue_depth{model="m",version="1"} 1' in server.http.get("/metrics").text)
        podman("kill", "--signal=TERM", "server")
        wait_for(lambda: not server.is_ready())
        assert not podman.is_healthy("server")
        assert waiting.result() == {"y": [-1]}
    assert podman("wait", "server") == "0"


def test_containers_that_start_together_make_one_token(image, podman):
    race = "for n in 1 2 3 4 5 6 7 8; do admin-token & done; wait; stat -c %a /data/*"
    *tokens, mode = podman("run", "--rm", "--volume=data:/data", "--entrypoint=sh", image, "-c", race).split()
    assert tokens == [tokens[0]] * 8
    assert (len(tokens[0]), mode) == (48, "600")
    assert podman("run", "--rm", *WRITABLE, "--entrypoint=admin-token", image) == TOKEN


def test_a_derived_image_has_ones_own_ops(image, tmp_path):
    with Builder(tmp_path) as builder:
        builder.build("my-opserve", "--file=docker/custom-ops.Dockerfile", "models/ops")
    with Podman(tmp_path) as podman:
        server = podman.serve("my-opserve", *WRITABLE, token=TOKEN)
        server.upload("python", one_op("Cube", "FP32", ["N"]))
        assert server.infer("python", {"x": [2, 3]}) == {"y": [8, 27]}
        server.upload("compiled", one_op("Bincount", "INT64", ["N", 4], bins=3))
        assert server.infer("compiled", {"x": [[0, 2, 2, 7]]}) == {"y": [[1, 0, 2]]}


def test_a_build_argument_adds_opencl(image, tmp_path):
    with Builder(tmp_path) as builder:
        arguments = f"--build-arg=BASE_IMAGE={BASE_IMAGE}", "--build-arg=OPENCL_DRIVER=pocl-opencl-icd"
        builder.build("opserve:opencl", *arguments, ROOT)
    with Podman(tmp_path) as podman:
        server = podman.serve("opserve:opencl", *WRITABLE, "--env=OPSERVE_ALLOW_KERNELS=true", token=TOKEN)
        server.upload("kernel", json.loads((ROOT / "models/pipelines/opencl_add.json").read_text()))
        a = np.arange(9.0).reshape(1, 1, 3, 3)
        assert server.infer("kernel", {"a": a.tolist(), "b": (a * 10).tolist()}) == {"c": (a * 11).tolist()}


def test_a_build_argument_chooses_the_runtime(image, tmp_path):
    """Without NVIDIA's libraries, which take gigabytes and would still find no device."""
    with Builder(tmp_path) as builder:
        builder.build(
            "opserve:gpu", f"--build-arg=BASE_IMAGE={BASE_IMAGE}", "--build-arg=RUNTIME=onnxruntime-gpu", ROOT
        )
    with Podman(tmp_path) as podman:
        server = podman.serve("opserve:gpu", *WRITABLE, token=TOKEN)
        server.upload(
            "m", one_op("Neg", "FP32", ["N"]), providers=["CUDAExecutionProvider", "CPUExecutionProvider"]
        )
        assert server.infer("m", {"x": [1]}) == {"y": [-1]}
        assert "CUDAExecutionProvider did not start" in server.describe("m")["warnings"][0]["message"]
