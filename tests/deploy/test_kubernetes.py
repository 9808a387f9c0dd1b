"""The manifests against a real API server, and the server under their arguments. No pod runs."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from deploy.manual import example
from deploy.namespaces import Namespaces
from deploy.remote import TOKEN, Remote
from support.minio import Minio
from support.over_grpc import grpc_infer
from support.servers import OPSERVE, ROOT, require_program, wait_for
from support.stores import write_tree
from support.versions import ask, times, times_with_data


def manifest(path):
    return yaml.safe_load((ROOT / "docker" / path).read_text())


RUNTIME = manifest("kserve/serving-runtime.yaml")
SERVICE = manifest("kserve/inference-service.yaml")
POD = manifest("kubernetes/deployment.yaml")["spec"]["template"]["spec"]
_TEMPLATE = json.dumps({key: RUNTIME["spec"][key] for key in ("containers", "volumes")})
KSERVE_POD = json.loads(_TEMPLATE.replace("{{.Name}}", SERVICE["metadata"]["name"]))
(KSERVE_CONTAINER,) = KSERVE_POD["containers"]
TIMES_TEN = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": ["N", 2]}],
    "nodes": [{"op": "Mul", "inputs": ["x", 10], "outputs": ["y"]}],
    "outputs": ["y"],
}
SERVICE_LINKS = {
    "OPSERVE_PORT": "tcp://10.96.0.7:8000",
    "OPSERVE_GRPC_PORT": "tcp://10.96.0.8:8001",
    "OPSERVE_SERVICE_HOST": "10.96.0.7",
}


class Cluster(Namespaces):
    """etcd and an API server. Its default namespace admits only pods of the restricted security standard."""

    def __init__(self, folder):
        super().__init__({"HOME": str(folder)})
        self.folder = folder

    def boot(self):
        key, tokens, log = self.folder / "key.pem", self.folder / "tokens.csv", self.folder / "cluster.log"
        self.run(require_program("openssl"), "genrsa", "-out", key)
        tokens.write_text(f"{TOKEN},admin,1,system:masters")
        self.start(require_program("etcd"), "--data-dir=/run/etcd", log=log)
        flags = {
            "etcd-servers": "http://127.0.0.1:2379",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "cert-dir": "/run/certificates",
            "token-auth-file": tokens,
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.96.0.0/24",
        }
        self.start(require_program("kube-apiserver"), *(f"--{k}={v}" for k, v in flags.items()), log=log)
        self._write_kubeconfig()
        wait_for(self._is_ready, 120)
        modes = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        self.kubectl("label", "namespace", "default", *modes)
        self.kubectl("create", "serviceaccount", "default")

    def _write_kubeconfig(self):
        server = {
            "server": "https://127.0.0.1:6443",
            "certificate-authority": "/run/certificates/apiserver.crt",
        }
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        write_tree(self.folder, {".kube/config": json.dumps(config)})

    def _is_ready(self):
        try:
            return self.kubectl("get", "--raw=/readyz") and self.kubectl("get", "namespace", "default")
        except AssertionError:
            return False

    def kubectl(self, *arguments, **options):
        return self.run(require_program("kubectl"), "--warnings-as-errors", *arguments, **options)

    def admit(self, *arguments, **options):
        """What the API server would store."""
        strictly = "--dry-run=server", "--validate=strict", "--output=json"
        return json.loads(self.kubectl("apply", *strictly, *arguments, **options))

    def admit_pod(self, spec):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "test"}, "spec": spec}
        return self.admit("--filename=-", input=json.dumps(pod))


@pytest.fixture(scope="class")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as made:
        made.boot()
        yield made


class TestAgainstTheApiServer:
    def test_the_base_is_admitted_and_its_parts_name_each_other(self, cluster):
        parts = {item["kind"]: item["spec"] for item in cluster.admit("-k", "docker/kubernetes")["items"]}
        assert sorted(parts) == ["Deployment", "HorizontalPodAutoscaler", "PodDisruptionBudget", "Service"]
        template = parts["Deployment"]["template"]
        labels, (container,) = template["metadata"]["labels"], template["spec"]["containers"]
        assert (
            parts["Service"]["selector"] == parts["PodDisruptionBudget"]["selector"]["matchLabels"] == labels
        )
        assert [port["targetPort"] for port in parts["Service"]["ports"]] == [
            port["name"] for port in container["ports"]
        ]
        assert f"--grpc-port={container['ports'][1]['containerPort']}" in container["args"]
        target = parts["HorizontalPodAutoscaler"]["scaleTargetRef"]["name"]
        assert target == manifest("kubernetes/deployment.yaml")["metadata"]["name"]
        assert template["spec"]["enableServiceLinks"] is False

    def test_the_manuals_commands_apply_its_overlay(self, cluster, tmp_path):
        write_tree(tmp_path, {"my-cluster/kustomization.yaml": example("# my-cluster")})
        (tmp_path / "docker").symlink_to(ROOT / "docker")
        cluster.run("sh", "-ec", f'cd "$0"; {example("kubectl")}', tmp_path)
        deployment = json.loads(cluster.kubectl("get", "deployment/opserve", "--output=json"))
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        assert container["image"] == "registry.example.com/opserve:0.1.0"
        store = container["env"][0]["valueFrom"]["secretKeyRef"]
        assert cluster.kubectl("get", "secret", store["name"], f"--output=jsonpath={{.data.{store['key']}}}")
        assert cluster.kubectl("get", "secret", store["name"], "--output=jsonpath={.data.AWS_REGION}")

    @pytest.mark.parametrize("pod", [POD, KSERVE_POD], ids=["base", "kserve"])
    def test_the_pods_meet_the_restricted_standard(self, cluster, pod):
        assert cluster.admit_pod(pod)["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]

    @pytest.mark.parametrize(
        ("fault", "complaint"),
        [({"enableServiceLink": False}, "unknown field"), ({"hostPID": True}, "PodSecurity")],
    )
    def test_a_fault_would_be_noticed(self, cluster, fault, complaint):
        with pytest.raises(AssertionError, match=complaint):
            cluster.admit_pod(POD | fault)


def start_as_kserve(namespaces, tmp_path, files):
    write_tree(namespaces.path("/mnt/models"), files)
    namespaces.run("mount", "-o", "remount,ro", "/mnt")
    namespaces.env |= {"OPSERVE_HOST": "0.0.0.0", "TMPDIR": str(tmp_path), **SERVICE_LINKS}  # as in the image
    log = tmp_path / "server.log"
    namespaces.start(OPSERVE, *KSERVE_CONTAINER["args"], log=log)
    return Remote(KSERVE_CONTAINER["ports"][0]["containerPort"], None, log.read_text)


def check_probes(server, container):
    paths = [probe["httpGet"]["path"] for key, probe in container.items() if key.endswith("Probe")]
    assert {server.http.get(path).status_code for path in paths} == {200}


def check_kserve_routes(server):
    """The model must multiply by 10."""
    check_probes(server, KSERVE_CONTAINER)
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
    as_routed = {"host": "iris-predictor.default.svc.cluster.local", "x-forwarded-for": "10.0.0.1"}
    v2 = server.http.post("/v2/models/iris/infer", json={"inputs": [tensor]}, headers=as_routed)
    assert v2.json()["outputs"][0]["data"] == [10, 20]
    v1 = server.http.post("/v1/models/iris:predict", json={"instances": [[1, 2]]}, headers=as_routed)
    assert v1.json()["predictions"] == [[10, 20]]
    assert "opserve_requests_total" in server.http.get("/metrics").text
    assert server.http.put("/models/other", content=b"").status_code == 403


def test_the_inference_service_fits_the_runtime():
    model = SERVICE["spec"]["predictor"]["model"]
    assert model["runtime"] == RUNTIME["metadata"]["name"]
    assert model["protocolVersion"] in RUNTIME["spec"]["protocolVersions"]
    assert model["modelFormat"]["name"] in [
        known["name"] for known in RUNTIME["spec"]["supportedModelFormats"]
    ]


@pytest.mark.parametrize(
    "files",
    [
        times_with_data(10, "model.onnx.data"),
        {"exported.onnx": times(10)},
        {"model.json": json.dumps(TIMES_TEN).encode()},
        {"1/model.onnx": times(5), "2/model.onnx": times(10)},
        {"iris/config.pbtxt": 'backend: "onnxruntime"', "iris/1/model.onnx": times(10)},
    ],
    ids=["model", "other name", "spec", "versions", "triton"],
)
def test_the_runtimes_arguments_serve_kserves_folder(namespaces, tmp_path, files):
    check_kserve_routes(start_as_kserve(namespaces, tmp_path, files))
    over_grpc = SimpleNamespace(grpc_address="127.0.0.1:9000")
    assert grpc_infer(over_grpc, "iris", {"x": np.float32([[1, 2]])})["y"].tolist() == [[10, 20]]


@pytest.mark.parametrize(
    "files", [{"model.onnx": b"not a model"}, {"notes.txt": b""}], ids=["broken", "none"]
)
def test_a_pod_without_its_model_is_not_ready(namespaces, tmp_path, files):
    server = start_as_kserve(namespaces, tmp_path, files)
    assert server.http.get(KSERVE_CONTAINER["readinessProbe"]["httpGet"]["path"]).status_code in (404, 503)


@pytest.mark.slow
def test_the_image_as_kserve_starts_it(image, podman, tmp_path):
    folder = write_tree(tmp_path / "model", {"model.onnx": times(10)})
    options = [f"--volume={folder}:/mnt/models:ro", *(f"--env={k}={v}" for k, v in SERVICE_LINKS.items())]
    check_kserve_routes(podman.serve(image, *options, command=KSERVE_CONTAINER["args"], port=8080))


@pytest.mark.slow
def test_the_image_as_the_deployment_starts_it(image, podman, tmp_path):
    (container,) = POD["containers"]
    with Minio(tmp_path / "minio") as minio:
        secret = minio.env | {"OPSERVE_STORE": minio.url, "OPSERVE_ADMIN_TOKEN": TOKEN}
        # The "host" is this test's own network, on whose loopback MinIO listens.
        options = "--network=host", *(f"--env={k}={v}" for k, v in secret.items())
        server = podman.serve(image, *options, command=container["args"], token=TOKEN)
        check_probes(server, container)
        server.upload("m", times(10))

        podman("kill", "--signal=TERM", "server")
        wait_for(lambda: not server.is_ready())
        assert ask(server, "m") == (1, 10)  # while the Service is still sending requests here
        assert podman("wait", "server") == "0"
        podman("rm", "server")
        assert ask(podman.serve(image, *options, command=container["args"]), "m") == (1, 10)
