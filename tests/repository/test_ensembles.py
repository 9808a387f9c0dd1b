"""Triton's ensembles, against their members run one by one in the bare runtime."""

import numpy as np
import pytest
import tritonclient.grpc as triton

from support.ensembles import MEMBERS, REPOSITORY, ensemble, scale, step, tensors
from support.models import oracle, parse
from support.over_grpc import grpc_infer, grpc_inputs
from support.servers import Server, wait_for
from support.stores import write_tree
from support.timings import sampled

X = np.random.default_rng(1).standard_normal((5, 4), np.float32)
IN, OUT, PLAIN = {"a": 4}, {"b": 4}, ({"x": "a"}, {"y": "b"})
SOUND = {
    "nested": ensemble(
        IN, {"b": 1}, step("scale", {"x": "a"}, {"y": "s"}, 1), step("pipeline", {"x": "s"}, {"top": "b"})
    ),
    "twice": ensemble(IN, OUT, step("scale", {"x": "a"}, {"y": "s"}), step("scale", {"x": "s"}, {"y": "b"})),
    "unbatched": ensemble(IN, OUT, step("scale", *PLAIN), batch=0),
    "optional": ensemble(IN | {"k": 4}, OUT, step("shift", {"x": "a", "k": "k"}, {"y": "b"}), batch=0)
    .replace("dims: 4", "dims: [-1, 4]")
    .replace('name: "k"', 'name: "k" optional: true'),
    "reshaped": ensemble({"a": [-1, -1]}, {"b": [-1, -1]}, step("padded", *PLAIN)),
}
BROKEN = {
    "missing": (step("nobody", *PLAIN), "step 1 ('nobody'). There is no model 'nobody'"),
    "foreign": (
        step("script", *PLAIN),
        "step 1 ('script'). Model 'script' is not ready: config.pbtxt asks for too much: backend 'python'",
    ),
    "old": (step("scale", *PLAIN, 7), "has no version 7"),
    "itself": (step("itself", *PLAIN), "'itself' inlines itself"),
    "ping": (step("pong", {"a": "a"}, {"b": "b"}), "inlines itself through"),
    "pong": (step("ping", {"a": "a"}, {"b": "b"}), "inlines itself through"),
    "loop": (
        f"{step('scale', {'x': 'b'}, {'y': 'c'})}, {step('twice', {'a': 'c'}, {'b': 'b'})}",
        "a cycle, from step 1 ('scale') to step 2 ('twice')",
    ),
    "typo": (step("scale", {"X": "a"}, {"y": "b"}), "step 1 ('scale') has no input 'X'"),
    "unfed": (step("scale", {}, {"y": "b"}), "needs its input 'x'"),
    "unmade": (step("scale", {"x": "c"}, {"y": "b"}), "reads 'c', which is no input"),
    "idle": (step("scale", {"x": "a"}, {"y": "c"}), "No step gives the ensemble's output 'b'"),
    "double": (f"{step('scale', *PLAIN)}, {step('dense', *PLAIN)}", "both give 'b'"),
    "narrow": (step("best", *PLAIN), "takes [-1, 3] for 'x', but is given 'a', which is [-1, 4]"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ensembles")
    reshape = "dims: [-1, -1] reshape { shape: [1, -1, -1] }"
    files = {
        **REPOSITORY,
        "shift/1/model.onnx": parse(
            "(float[N, 4] x, float[M, 4] k) => (float[N, 4] y) { y = Add(x, k) }", k=X[:1]
        ),
        "script/config.pbtxt": 'backend: "python"',
        "padded/1/model.onnx": parse(
            "(float[N, 1, H, W] x) => (float[N, 1, W, H] y) { y = Transpose<perm = [0, 1, 3, 2]>(x) }"
        ),
        "padded/config.pbtxt": f"max_batch_size: 8 {tensors('input', x=0)} {tensors('output', y=0)}".replace(
            "dims: 0", reshape
        ),
        **{f"{name}/config.pbtxt": config for name, config in SOUND.items()},
        **{f"{name}/config.pbtxt": ensemble(IN, OUT, steps) for name, (steps, _) in BROKEN.items()},
    }
    with Server(folder, "--models", write_tree(folder / "repository", files), "--grpc-port", 0) as running:
        yield running


def one_by_one(x, *names):
    for name in names:
        x = oracle(MEMBERS[name], {"x": x})["y"]
    return x


def test_it_answers_as_its_members_do(server):
    outputs = grpc_infer(server, "pipeline", {"x": X})
    np.testing.assert_allclose(outputs["y"], one_by_one(X, "scale", "dense"), atol=1e-6)
    np.testing.assert_allclose(outputs["top"], one_by_one(X, *MEMBERS)[:, None], atol=1e-6)


def test_it_is_one_run_that_batches_and_has_timings(server):
    server.infer("pipeline", {"x": X.tolist()})
    assert server.describe("pipeline")["batching"]["enabled"]
    assert {node["name"].split("/")[0] for node in sampled(server, "pipeline")["nodes"]} >= {"dense", "best"}
    assert server.http.get("/v2/models/dense/stats").json()["model_stats"][0]["execution_count"] == 0


def test_its_config_and_its_members_labels(server):
    with triton.InferenceServerClient(server.grpc_address) as client:
        config = client.get_model_config("pipeline").config
        best = client.infer(
            "pipeline", grpc_inputs({"x": X[:1]}), outputs=[triton.InferRequestedOutput("y", 1)]
        )
    assert (config.platform, config.max_batch_size, list(config.instance_group)) == ("ensemble", 8, [])
    assert dict(config.ensemble_scheduling.step[0].output_map) == {"y": "top"}
    assert [each.model_version for each in config.ensemble_scheduling.step] == [1, 1, 1]
    label = ["cat", "dog", "fox"][one_by_one(X[:1], "scale", "dense").argmax()]
    assert best.as_numpy("y").item().decode().endswith(label)


def test_nesting_repeating_and_reshaping(server):
    expected = one_by_one(X, "scale", *MEMBERS)[:, None]
    np.testing.assert_allclose(grpc_infer(server, "nested", {"a": X})["b"], expected, atol=1e-6)
    np.testing.assert_equal(grpc_infer(server, "twice", {"a": X})["b"], 4 * X)
    np.testing.assert_array_equal(grpc_infer(server, "unbatched", {"a": X[0]})["b"], 2 * X[0], strict=True)
    cube = X.reshape(2, 5, 2)
    np.testing.assert_array_equal(
        grpc_infer(server, "reshaped", {"a": cube})["b"], cube.swapaxes(1, 2), strict=True
    )


def test_an_optional_input_has_its_members_default(server):
    np.testing.assert_array_equal(grpc_infer(server, "optional", {"a": X})["b"], X + X[:1])
    np.testing.assert_array_equal(grpc_infer(server, "optional", {"a": X, "k": X})["b"], X + X)


@pytest.mark.parametrize("name", BROKEN)
def test_a_fault_is_named(server, name):
    described = wait_for(lambda: (found := server.describe(name))["state"] == "failed" and found)
    assert BROKEN[name][1] in described["error"]


def test_it_follows_its_members(start_server, tmp_path):
    files = {"inner/config.pbtxt": ensemble(IN, OUT, step("scale", *PLAIN))}
    files["outer/config.pbtxt"] = ensemble(IN, OUT, step("inner", {"a": "a"}, {"b": "b"}))
    server = start_server("--models", root := write_tree(tmp_path / "repository", files))
    assert server.post("outer", {"a": [[1] * 4]}).status_code == 503
    write_tree(root, {"scale/1/model.onnx": scale(2)})
    wait_for(lambda: server.post("outer", {"a": [[1] * 4]}).is_success)
    write_tree(
        root, {"scale/2/model.onnx": scale(3), "scale/config.pbtxt": "instance_group { kind: KIND_GPU }"}
    )
    wait_for(lambda: server.infer("outer", {"a": [[1] * 4]}) == {"b": [[3] * 4]})
    wait_for(lambda: "gpu_ignored" in [warning["code"] for warning in server.describe("outer")["warnings"]])
    server.http.patch("/models/scale/settings", json={"labels": {"y": list("abcd")}}).raise_for_status()
    wait_for(lambda: server.describe("outer")["labels"] == {"b": list("abcd")})
    server.http.patch(
        "/models/scale/settings", json={"providers": ["CPUExecutionProvider"]}
    ).raise_for_status()
    wait_for(lambda: server.describe("outer")["warnings"] == [])
