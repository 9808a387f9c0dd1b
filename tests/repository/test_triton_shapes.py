"""/config is completed as Triton completes it, and /v2 serves what it says. Through Triton's own client."""

import numpy as np
import pytest
from tritonclient import http as triton
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import InferenceServerException

from support.holding import FAULTY_OPS, answer, ask, held, obedient, wait_for_queue
from support.models import oracle, parse
from support.oip import triton_inputs, triton_outputs
from support.servers import Server
from support.stores import write_tree
from support.triton import checked_config, feeds_for
from support.versions import times


def tensor(side, name, dims, more=""):
    return f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: {dims} {more} }}\n'


def queue_policy(text):
    return f"instance_group {{ count: 1 }} dynamic_batching {{ default_queue_policy {{ {text} }} }}"


TOTAL = parse("(float[N, 3] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }")
SCALAR = parse("(float x) => (float y) { y = Neg(x) }")
BEST = parse("(float[N, 3] x) => (int64[N] y) { y = ArgMax<axis = 1, keepdims = 0>(x) }")
VECTOR = parse("(float[N] x) => (float[N] y) { y = Neg(x) }")
WIDE = parse("(float[N, M] x) => (float[N, M] y) { y = Neg(x) }")
CUBE = parse("(float[N, A, B] x) => (float[N, A, B] y) { y = Neg(x) }")
FIXED = parse("(float[1, 5] x) => (float[1, 5] y) { y = Identity(x) }")
MIXING = parse("(float[N, 3] x) => (float[N, 3] y) { y = Softmax<axis = 0>(x) }")
PAIR = parse("(float[N, 2] x) => (float[N, 2] y, float[N, 2] z) { y = Neg(x) z = Abs(x) }")
MINUS = parse("(float[N, 2] a, float[N, 2] b) => (float[N, 2] y) { y = Sub(a, b) }")
FOUR = "max_batch_size: 4\n"
FOLDERS = {
    "total": (TOTAL, tensor("input", "x", [-1, 3]) + tensor("output", "y", [1])),
    "total-bare": (TOTAL, ""),
    "scalar": (SCALAR, tensor("input", "x", [1, 1]) + tensor("output", "y", [1, 1, 1])),
    "names": (BEST, 'input { name: "x" } output { name: "y" }'),
    "names-batched": (BEST, FOUR + 'input { name: "x" } output { name: "y" }'),
    "best": (BEST, FOUR),
    "best-bare": (BEST, 'backend: "onnxruntime" model_transaction_policy {}'),
    "vector": (VECTOR, FOUR),
    "half": (WIDE, tensor("input", "x", [5])),
    "half-whole": (WIDE, tensor("input", "x", [-1, 5])),
    "half-reshaped": (BEST, tensor("input", "x", [1, 3], "reshape { shape: 3 }")),
    "narrow": (WIDE, FOUR + tensor("input", "x", [5]) + tensor("output", "y", [-1])),
    "cube": (CUBE, FOUR + tensor("input", "x", [2, 3]) + tensor("output", "y", [-1, -1])),
    "folded": (CUBE, FOUR + tensor("input", "x", [-1, 1, 3], "reshape { shape: [-1, 3] }")),
    "fixed": (
        FIXED,
        "max_batch_size: 0" + "\n" + tensor("input", "x", [1, 5]) + tensor("output", "y", [1, 5]),
    ),
    "fixed-four": (FIXED, FOUR),
    "unbatched": (WIDE, tensor("input", "x", [-1, -1]) + tensor("output", "y", [-1, -1])),
    "mixing": (MIXING, ""),
    "one-of-two": (PAIR, FOUR + tensor("input", "x", [2]) + tensor("output", "z", [2])),
    "minus": (MINUS, FOUR + tensor("input", "b", [2])),
    "no-count": (WIDE, "instance_group { kind: KIND_CPU }"),
    "groups": (WIDE, 'instance_group [ { name: "a" kind: KIND_MODEL count: 1 }, { kind: KIND_CPU } ]'),
    "cp1252": (
        WIDE,
        "# café\n".encode("cp1252") + rb'parameters { key: "by" value { string_value: "\351" } }',
    ),
    "slow": (obedient("Sleeps"), queue_policy("default_timeout_microseconds: 100000")),
    "reject": (obedient(), queue_policy("default_timeout_microseconds: 100000")),
    "delay": (obedient(), queue_policy("default_timeout_microseconds: 1 timeout_action: DELAY")),
}
UPLOADS = {
    "up-total": TOTAL,
    "up-scalar": SCALAR,
    "up-best": BEST,
    "up-vector": VECTOR,
    "up-fixed": FIXED,
    "up-mixing": MIXING,
    "up-text": parse("(string[N] x) => (string[N] y) { y = Identity(x) }"),
    "up-running": parse("(float[N] x) => (float[N] y) { y = CumSum(x, axis) }", axis=np.int64(0)),
    "up-weights": parse(
        "(float[N, 4] x, int64[3] to) => (float[N, 2, 2] y) { y = Reshape(x, to) }", to=np.int64([-1, 2, 2])
    ),
}
# Whether there is a batch axis, then the dims of `x` and `y`, and the shape of `y` in a reply.
EXPECTED = {
    "total": (False, [-1, 3], [1], (1,)),
    "total-bare": (False, [-1, 3], [1], (1,)),
    "scalar": (False, [1, 1], [1, 1, 1], (1, 1, 1)),
    "names": (False, [-1, 3], [-1], (2,)),
    "names-batched": (True, [3], [1], (3, 1)),
    "best": (True, [3], [1], (3, 1)),
    "best-bare": (True, [3], [1], (3, 1)),
    "vector": (True, [1], [1], (3, 1)),
    "half": (True, [5], [-1], (3, 5)),
    "half-whole": (False, [-1, 5], [-1, -1], (2, 5)),
    "half-reshaped": (True, [1, 3], [1], (3, 1)),
    "narrow": (True, [5], [-1], (3, 5)),
    "folded": (True, [-1, 1, 3], [-1, -1], (3, 2, 3)),
    "fixed": (False, [1, 5], [1, 5], (1, 5)),
    "fixed-four": (False, [1, 5], [1, 5], (1, 5)),
    "mixing": (True, [3], [3], (3, 3)),
    "cp1252": (True, [-1], [-1], (3, 2)),
    "up-total": (False, [-1, 3], [1], ()),
    "up-scalar": (False, [1], [1], ()),
    "up-best": (True, [3], [1], (3,)),
    "up-vector": (True, [1], [1], (3,)),
    "up-fixed": (False, [1, 5], [1, 5], (1, 5)),
    "up-mixing": (True, [3], [3], (3, 3)),
    "up-text": (True, [1], [1], (3,)),
    "up-running": (True, [1], [1], (3,)),
    "up-weights": (True, [4], [2, 2], (3, 2, 2)),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    files = {"broken/config.pbtxt": FOUR, "broken/2/model.onnx": times(2), "broken/10/model.onnx": b"cut off"}
    for name, (model, config) in FOLDERS.items():
        files |= {f"{name}/config.pbtxt": config, f"{name}/1/model.onnx": model}
    repository = write_tree(folder / "repository", files)
    with Server(folder, "--models", repository, "--ops", FAULTY_OPS) as running:
        for name, model in UPLOADS.items():
            running.upload(name, model)
        running.repository = repository
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as connected:
        yield connected


def infer(client, name, x, **options):
    return triton_outputs(client.infer(name, triton_inputs({"x": np.array(x, np.float32)}), **options))


def bare_tensor(server, name, x):
    headers = {"inference-header-content-length": "0"}
    reply = server.http.post(f"/v2/models/{name}/infer", content=np.float32(x).tobytes(), headers=headers)
    if not reply.is_success:
        return reply.status_code
    length = int(reply.headers["inference-header-content-length"])
    return triton_outputs(triton.InferResult.from_response_body(reply.content, header_length=length))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_request_made_from_the_config_alone_is_answered(client, name):
    config = checked_config(client, name)
    (x,), (y,) = config["input"], config["output"]
    feeds = feeds_for(config)
    result = client.infer(name, triton_inputs(feeds), outputs=[triton.InferRequestedOutput("y")])
    actual = triton_outputs(result)["y"]
    assert (config["max_batch_size"] >= 4, x["dims"], y["dims"], actual.shape) == EXPECTED[name]

    model = UPLOADS.get(name) or FOLDERS[name][0]
    rank, sent = len(model.graph.input[0].type.tensor_type.shape.dim), feeds["x"]
    expected = oracle(model, {"x": sent if sent.ndim == rank else sent.squeeze()})["y"]
    assert actual.ravel().tolist() == expected.ravel().tolist()


def test_a_row_of_one_number_has_a_reshape_and_keeps_its_own_shape_too(client):
    for name in ("best", "up-best"):
        config = client.get_model_config(name)
        assert (config["output"][0]["reshape"], "reshape" in config["input"][0]) == ({"shape": []}, False)
    assert client.get_model_config("best")["max_batch_size"] == 4
    assert infer(client, "up-vector", [1, 2])["y"].tolist() == [-1, -2]
    assert infer(client, "vector", [1, 2])["y"].tolist() == [[-1], [-2]]
    assert [infer(client, "scalar", x)["y"].tolist() for x in (2, [2])] == [[[[-2]]]] * 2


def test_a_model_that_is_not_merged_has_no_dynamic_batcher(server, client):
    assert not server.describe("up-mixing")["batching"]["enabled"]
    assert "dynamic_batching" not in client.get_model_config("up-mixing")
    assert "dynamic_batching" in client.get_model_config("up-best")


def test_every_plain_field_of_tritons_schema_is_given(client):
    """Triton's image_client, for one, reads an input's `format` without looking first."""
    config, schema = client.get_model_config("reject"), model_config_pb2
    for given, message in (
        (config, schema.ModelConfig),
        (config["input"][0], schema.ModelInput),
        (config["output"][0], schema.ModelOutput),
        (config["instance_group"][0], schema.ModelInstanceGroup),
        (config["dynamic_batching"], schema.ModelDynamicBatching),
        (config["dynamic_batching"]["default_queue_policy"], schema.ModelQueuePolicy),
    ):
        assert {field.name for field in message.DESCRIPTOR.fields if not field.has_presence} <= given.keys()
    assert config["version_policy"] == {"latest": {"num_versions": 1}}


def test_instance_groups_are_those_that_run(server, client):
    def groups(name):
        return [(group["name"], group["count"]) for group in checked_config(client, name)["instance_group"]]

    for name, group in (("best", "best"), ("up-best", "up-best"), ("no-count", "no-count_0")):
        assert groups(name) == [(group, server.describe(name)["worker"]["instances"])]
    assert (groups("groups"), server.describe("groups")["worker"]["instances"]) == (
        [("a", 1), ("groups_1", 2)],
        3,
    )
    server.http.patch("/models/groups/settings", json={"instances": 1, "max_delay_ms": 2}).raise_for_status()
    assert groups("groups") == [("a", 1)]
    assert client.get_model_config("groups")["dynamic_batching"]["max_queue_delay_microseconds"] == 2000


@pytest.mark.parametrize(
    ("name", "shape"),
    [("narrow", (1, 2)), ("narrow", (5,)), ("half", (1, 2)), ("folded", (1, 2, 4)), ("scalar", (2, 1))],
)
def test_an_input_must_fit_the_config(client, name, shape):
    with pytest.raises(InferenceServerException, match=r"\[400\] Input 'x'.*config"):
        infer(client, name, np.ones(shape))


def test_a_bare_tensor_takes_its_shape_from_the_config(server):
    assert bare_tensor(server, "cube", np.ones(6))["y"].shape == (1, 2, 3)
    assert bare_tensor(server, "narrow", np.ones(2)) == 400


def test_only_v2_heeds_the_configs_shapes(server):
    assert server.infer("narrow", {"x": [[1, 2]]}) == {"y": [[-1, -2]]}
    assert server.infer("best", {"x": [[1, 3, 2]]}) == {"y": [1]}
    assert server.infer("total", {"x": [[1, 3, 2]]}) == {"y": 6}


def test_only_v2_hides_an_output_that_the_config_does_not_list(server, client):
    assert [output["name"] for output in checked_config(client, "one-of-two")["output"]] == ["z"]
    assert (
        list(infer(client, "one-of-two", [[1, 2]]))
        == list(bare_tensor(server, "one-of-two", [1, 2]))
        == ["z"]
    )
    named = infer(client, "one-of-two", [[1, 2]], outputs=[triton.InferRequestedOutput("y")])
    assert named["y"].tolist() == [[-1, -2]]
    assert list(server.infer("one-of-two", {"x": [[1, 2]]})) == ["y", "z"]
    predicted = server.http.post("/v1/models/one-of-two:predict", json={"instances": [[1, 2]]})
    assert list(predicted.json()["predictions"][0]) == ["y", "z"]


def test_inputs_that_the_config_leaves_out_follow_its_own(client):
    assert [(each["name"], each["dims"]) for each in checked_config(client, "minus")["input"]] == [
        ("b", [2]),
        ("a", [2]),
    ]


@pytest.mark.parametrize(
    ("name", "x", "classes"),
    [
        ("fixed", [[1, 5, 2, 4, 3]], ["5.000000:1", "4.000000:3"]),
        ("up-fixed", [[1, 5, 2, 4, 3]], ["5.000000:1", "4.000000:3"]),
        ("unbatched", [[-1, -5], [-4, -2]], ["5.000000:1", "4.000000:2"]),
        ("vector", [[-1], [-5]], [["1.000000:0"], ["5.000000:0"]]),
        ("up-vector", [-1, -5, -2], ["5.000000:1", "2.000000:2"]),
        ("total", [[1, 2, 3]], ["6.000000:0"]),
    ],
)
def test_classification_has_rows_only_with_a_batch_axis(client, name, x, classes):
    top = [triton.InferRequestedOutput("y", class_count=2)]
    assert infer(client, name, x, outputs=top)["y"].tolist() == classes


def test_the_queues_timeout_does_not_limit_the_run(client):
    assert infer(client, "slow", [[1]])["y"].tolist() == [[2]]


def test_a_request_that_waits_too_long_is_refused_unless_it_is_to_be_delayed(server, client):
    with held(server, "reject"), pytest.raises(InferenceServerException, match=r"\[504\]"):
        infer(client, "reject", [[1]])
    with held(server, "delay"):
        late = ask(server, "delay", 1)
        wait_for_queue(server, "delay", 1)
    assert answer(late) == 2
    assert infer(client, "delay", [[2]])["y"].tolist() == [[4]]


def test_a_broken_newest_version_says_how_to_serve_the_older_one(server, client):
    remedy = "version_policy { specific { versions: 2 } }"
    with pytest.raises(InferenceServerException, match="version 10") as refusal:
        infer(client, "broken", [[1, 1]])
    (entry,) = (entry for entry in client.get_model_repository_index() if entry["name"] == "broken")
    assert all(
        remedy in text for text in (str(refusal.value), entry["reason"], server.describe("broken")["error"])
    )

    write_tree(server.repository, {"broken/config.pbtxt": FOUR + remedy})
    client.load_model("broken")
    assert infer(client, "broken", [[1, 1]])["y"].tolist() == [[2, 2]]


def test_an_output_with_rows_of_its_own_is_not_shown_as_batched(server):
    server.upload(
        "flat", parse("(float[N, 4] x) => (float[K] y) { y = Reshape(x, all) }", all=np.int64([-1]))
    )
    config = server.http.get("/v2/models/flat/config").json()
    assert (config["max_batch_size"], config["input"][0]["dims"], config["output"][0]["dims"]) == (
        0,
        [-1, 4],
        [-1],
    )
