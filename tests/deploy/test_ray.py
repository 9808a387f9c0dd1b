from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from deploy.ray_cluster import RayCluster
from deploy.remote import TOKEN, Remote
from opserve import Client
from support.minio import Minio
from support.models import parse
from support.servers import ROOT, wait_for
from support.versions import ask, times, times_with_data, traffic

pytestmark = pytest.mark.slow

APP = "opserve.ray_serve:app"
CUSTOM = parse("(float[N, 2] x) => (float[N, 2] y) { c = user.Cube(x) y = ai.opserve.AddVectors(c, x) }")


@pytest.fixture
def ray(tmp_path):
    with RayCluster(tmp_path) as cluster:
        yield cluster


def successes_by_replica(server, name):
    answers = (server.http.get(f"/v2/models/{name}/stats").json()["model_stats"][0] for _ in range(40))
    return {stats["replica"]: stats["inference_stats"]["success"]["count"] for stats in answers}


def test_two_nodes_serve_and_one_is_enough(ray, tmp_path):
    with Minio(tmp_path / "minio") as minio:
        ray.env |= minio.env
        ray.boot()
        ray.serve(APP, f"store={minio.url}", f"ops={ROOT}/models/ops/cube.py", f"models={ROOT}/models")
        server = Remote(8000, TOKEN)
        assert httpx.put(f"{server.url}/models/m", content=b"").status_code == 401
        assert server.infer("svm", {"point": [[1, 1]]})["label"] == ["same"]

        server.upload("custom", CUSTOM)
        assert [server.infer("custom", {"x": [[2, 3]]}) for _ in range(40)] == [{"y": [[10, 30]]}] * 40
        counts = successes_by_replica(server, "custom")
        assert len(counts) == 2  # a node has one CPU, and so one replica
        assert min(counts.values()) > 0
        assert sum(counts.values()) == 40

        files = times_with_data(10, "k.bin")
        server.http.put("/models/m", files=[("files", item) for item in files.items()]).raise_for_status()
        with traffic(server, "m") as answers:
            wait_for(lambda: min(successes_by_replica(server, "m").values()) > 20)
            ray.kill_second_node()
        # A request that the node had already taken may be lost.
        assert answers <= {(1, 10), 500}

        assert [ask(server, "m") for _ in range(40)] == [(1, 10)] * 40
        assert len(successes_by_replica(server, "m")) == 1
        assert server.infer("custom", {"x": [[2, 3]]}) == {"y": [[10, 30]]}
        assert server.upload("m", times(20))["version"] == 2


def test_arguments_a_route_prefix_batching_and_large_tensors(ray, tmp_path):
    ray.boot()
    store = f"store={tmp_path}/store"
    for arguments, complaint in [
        ([], "store that all nodes share"),
        ([store, "admin_token=visible"], "'admin_token' is unknown"),
        ([store, "threads=many"], "'threads' is not valid"),
        ([store, "replicas=0"], "'replicas' is not valid"),
    ]:
        with pytest.raises(AssertionError, match=f"BadRequest: .*{complaint}"):
            ray.serve(APP, *arguments)

    ray.serve("--route-prefix=/onnx", APP, store, "replicas=1", "allowed_hosts=ray.example")
    with Client("http://127.0.0.1:8000/onnx", token=TOKEN) as client:
        client.upload("m", times(10))
        large = np.random.default_rng(0).random((1 << 20, 2), np.float32)
        np.testing.assert_array_equal(client.infer("m", {"x": large})["y"], large * 10)

        client.configure("m", max_batch_rows=16, max_delay_ms=20_000)
        with ThreadPoolExecutor(16) as pool:
            url = "http://127.0.0.1:8000/onnx/models/m/infer?timings=true"
            replies = list(
                pool.map(lambda k: httpx.post(url, json={"inputs": {"x": [[k, k]]}}, timeout=60), range(16))
            )
    assert [reply.json()["outputs"]["y"] for reply in replies] == [[[k * 10] * 2] for k in range(16)]
    assert {reply.json()["timings"]["batch_rows"] for reply in replies} == {16}
    hosts = {
        name: httpx.get("http://127.0.0.1:8000/onnx/models", headers={"host": name})
        for name in ("ray.example", "other.example")
    }
    assert [reply.status_code for reply in hosts.values()] == [200, 403]
