"""The Compose files, run by Docker Compose against Podman's Docker API."""

import contextlib
import json
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from deploy.containers import Builder
from deploy.manual import example
from deploy.remote import TOKEN, Remote
from support.over_grpc import grpc_infer
from support.servers import require_program, wait_for
from support.stores import write_tree
from support.versions import ask, times, traffic

REPLICAS = "-f", "compose.yaml", "-f", "compose.replicas.yaml"
UP = "up", "--detach", "--no-build", "--pull=never"
PUBLISHED, ONES = SimpleNamespace(grpc_address="127.0.0.1:8001"), {"x": np.ones((1, 2), np.float32)}


def read_services(namespaces, *files):
    command = require_program("docker-compose"), *files, "config", "--format=json"
    return json.loads(namespaces.run(*command))["services"]


@pytest.mark.parametrize(
    ("files", "published"),
    [((), ["8000", "8001"]), ((*REPLICAS, "--profile=grafana"), ["3000", "8000", "8001", "9090"])],
)
def test_the_files_need_no_editing_and_publish_only_on_loopback(namespaces, files, published):
    services = read_services(namespaces, *files).values()
    ports = [
        (port["host_ip"], port["published"]) for service in services for port in service.get("ports", [])
    ]
    assert sorted(ports) == [("127.0.0.1", port) for port in published]
    for service in services:
        assert service["read_only"]
        assert all(
            Path(volume["source"]).exists() for volume in service["volumes"] if volume["type"] == "bind"
        )


@pytest.fixture(scope="module")
def stand_ins(image, tmp_path_factory):
    with Builder(tmp_path_factory.mktemp("build")) as builder:
        services = read_services(builder, *REPLICAS)
        builder.make_stand_in(services["proxy"]["image"], "haproxy")
        builder.make_stand_in(
            services["prometheus"]["image"], "prometheus", "install -d -o nobody /prometheus"
        )


@pytest.fixture
def compose(image, podman):
    socket = "/run/engine.sock"
    podman.start(
        "podman", "system", "service", "--time=0", f"unix://{socket}", log=podman.folder / "engine.log"
    )
    wait_for(podman.path(socket).exists)
    podman.env |= {"DOCKER_HOST": f"unix://{socket}", "COMPOSE_PROJECT_NAME": "test"}
    return lambda *arguments: podman.run(require_program("docker-compose"), *arguments).strip()


@pytest.mark.slow
def test_one_server_has_the_examples_a_lasting_token_and_lasting_uploads(compose, podman, tmp_path):
    compose(*UP)
    anyone = Remote(8000, read_log=lambda: compose("logs"))
    states = {model["name"]: model["state"] for model in anyone.http.get("/models").json()["models"]}
    assert set(states.values()) == {"ready"}, states
    assert anyone.http.put("/models/m", content=b"").status_code == 401
    assert anyone.http.get("/models", headers={"host": "other.example"}).json()["code"] == "unknown_host"
    assert podman.is_healthy("test-opserve-1")

    token = compose("exec", "opserve", "admin-token")
    assert token not in compose("logs")
    after_up = example("docker compose up").partition("\n")[2].replace("docker compose", "docker-compose")
    model = write_tree(tmp_path, {"model.onnx": times(10)}) / "model.onnx"
    assert '"c":[[5.0,7.0,9.0]]' in podman.run("sh", "-ec", after_up.replace("model.onnx", str(model)))
    compose("down")
    compose(*UP)
    again = Remote(8000, token)
    assert ask(again, "demo") == (1, 10)
    assert grpc_infer(PUBLISHED, "demo", ONES)["y"].tolist() == [[10, 10]]
    assert again.upload("demo", times(20))["version"] == 2


def scraped_successes():
    """By replica."""
    query = {"query": 'sum by (instance) (opserve_requests_total{model="m", outcome="success"})'}
    with contextlib.suppress(httpx.TransportError, httpx.HTTPStatusError):
        reply = httpx.get("http://127.0.0.1:9090/api/v1/query", params=query).raise_for_status()
        return {row["metric"]["instance"]: float(row["value"][1]) for row in reply.json()["data"]["result"]}
    return {}


def successes(replica):
    return replica.http.get("/v2/models/m/stats").json()["model_stats"][0]["inference_stats"]["success"][
        "count"
    ]


def wait_for_requests(replicas, count):
    before = [successes(replica) for replica in replicas]
    wait_for(lambda: all(successes(r) >= was + count for r, was in zip(replicas, before, strict=True)))


@pytest.mark.slow
def test_replicas_behind_the_proxy(stand_ins, compose, podman):
    podman.env["OPSERVE_API_TOKEN"] = TOKEN
    compose(*REPLICAS, *UP)
    Remote(8000, read_log=lambda: compose(*REPLICAS, "logs"))
    names = [f"test-opserve-{number}" for number in (1, 2, 3)]
    addresses = [podman.inspect(n)["NetworkSettings"]["Networks"]["test_default"]["IPAddress"] for n in names]
    replicas = [Remote(8000, TOKEN, host=address) for address in addresses]

    token = compose(*REPLICAS, "exec", "opserve", "admin-token")
    proxy = Remote(8000, token)
    proxy.upload("m", times(10))
    assert [ask(replica, "m") for replica in replicas] == [(1, 10)] * 3
    assert len({replica.replica("m") for replica in replicas}) == 3
    wait_for(lambda: scraped_successes() == {f"{address}:8000": 1 for address in addresses})

    bearer = {"authorization": f"Bearer {TOKEN}"}
    assert grpc_infer(PUBLISHED, "m", ONES, headers=bearer)["y"].tolist() == [[10, 10]]

    rows = [[1, 2]] * 500_000  # more than the proxy's buffer
    assert proxy.infer("m", {"x": rows}) == {"y": [[10, 20]] * len(rows)}

    # Requests then wait inside the replicas, so that the kill is sure to catch some.
    proxy.http.patch("/models/m/settings", json={"max_delay_ms": 50}).raise_for_status()
    with traffic(proxy, "m", callers=12) as answers:
        wait_for_requests(replicas, 100)
        podman("kill", names[0])
        wait_for_requests(replicas[1:], 200)
        podman("stop", names[1])
        wait_for_requests(replicas[2:], 200)
    assert answers == {(1, 10)}
    assert podman.inspect(names[1])["State"]["ExitCode"] == 0

    compose(*REPLICAS, "down")
    compose(*REPLICAS, *UP)
    again = Remote(8000, token)
    assert ask(again, "m") == (1, 10)
    assert again.describe("m")["settings"]["max_delay_ms"] == 50
