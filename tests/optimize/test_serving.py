"""Optimising through a server. Where a step must be kept, the model is made so that it gains severalfold."""

import json
import runpy

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnxruntime.quantization import QuantType, quantize_dynamic

from opserve import BadRequest, Client, Conflict, NotFound
from support.holding import FAULTY_OPS
from support.merging import GATHER
from support.models import bare_session, minilm_file, oracle, parse
from support.raw_http import Connection, request_bytes, together
from support.servers import ROOT, Server, run_cli, wait_for
from support.versions import times

rng = np.random.default_rng(0)
WIDTH = 1024  # so that the weights of one row's run come from memory, which 8 bits relieve on any processor


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def perceptron(first="Identity", end="", **weights):
    weights = {name: floats(WIDTH, WIDTH) / 32 for name in ("w1", "w2", "w3")} | weights
    return parse(
        f"""(float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{
            start = {first}(x)  [first] a = MatMul(start, w1)  b = Relu(a)  [second] c = MatMul(b, w2)
            [third] {"d" if end else "y"} = MatMul(c, w3)  {end} }}""",
        **weights,
    )


def wasteful(rows="N", last="y = Relu(x)"):
    """Nearly all of its time goes to nodes that reach no output."""
    graph = f"(float[{rows}, 64] x) => (float[{rows}, 64] y) {{ a = Tile(x, many)  b = Sin(a)  {last} }}"
    return parse(graph, many=[1, 1000])


def rows(count):
    return [{"inputs": {"x": floats(1, WIDTH)}} for _ in range(count)]


def kept(reply):
    return [step["name"] for step in reply["optimization"]["steps"] if step["kept"]]


def errors(new, old):
    return np.linalg.norm(new - old, axis=1) / np.linalg.norm(old, axis=1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimize")
    (folder / "models").mkdir()
    onnx.save(wasteful(), folder / "models" / "shelved.onnx")
    with Server(folder, "--models", "models", "--ops", FAULTY_OPS) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.url) as connected:
        yield connected


def test_a_result_is_an_ordinary_version_and_not_the_default(server, client):
    server.upload("lean", wasteful())
    reply = server.http.post("/models/lean/optimize")
    body = reply.json()
    assert (reply.status_code, body["version"], body["default_version"]) == (201, 2, 1)
    assert (kept(body), body["derived_from"]) == (["dead nodes"], {"name": "lean", "version": 1})
    assert body["optimization"]["outputs"] == [
        {"name": "y", "mean_error": 0, "max_error": 0, "agreement": None}
    ]
    assert body["optimization"]["examples"]["source"] == "made up"
    stored = client.model("lean", 2)
    assert (stored["derived_from"], stored["optimization"]) == (body["derived_from"], body["optimization"])
    assert [node["op"] for node in client.spec("lean", 2)["nodes"]] == ["Relu"]
    again = server.http.post("/models/lean/versions/1/optimize", json={"activate": True})
    assert (again.status_code, again.json()["version"], again.json()["default_version"]) == (200, 2, 2)


def test_without_a_gain_nothing_is_stored(server):
    server.upload("plain", times(2))
    reply = server.http.post("/models/plain/optimize", json={})
    assert (reply.status_code, reply.json()["version"]) == (200, None)
    assert reply.json()["optimization"]["reason"] == "No rewrite applies to this graph."
    assert server.describe("plain")["versions"] == [1]


def test_a_fixed_batch_is_freed_only_if_its_rows_are_independent(server, client):
    server.upload("fixed", parse("(float[1, 2] x) => (float[1, 2] y) { y = Softmax(x) }"), strict=True)
    reply = client.optimize("fixed", activate=True)
    assert (kept(reply), reply["batching"]["enabled"]) == (["batch axis"], True)
    assert reply["warnings"] == []
    assert_allclose(server.infer("fixed", {"x": [[0, 0], [9, 9]]})["y"], [[0.5, 0.5]] * 2)
    server.upload("mixing", parse("(float[1, 2] x) => (float[1, 2] y) { y = Softmax<axis = 0>(x) }"))
    reply = client.optimize("mixing")
    assert reply["version"] is None
    assert "across the batch axis" in reply["optimization"]["steps"][1]["reason"]


def test_a_folders_model_needs_another_name_and_passes_on_its_labels(client):
    with pytest.raises(Conflict, match="--into NAME"):
        client.optimize("shelved")
    client.configure("shelved", labels={"y": list(map(str, range(64)))})
    reply = client.optimize("shelved", into="unshelved")
    assert (reply["name"], reply["derived_from"]["name"], reply["state"]) == ("unshelved", "shelved", "ready")
    assert reply["optimization"]["outputs"][0]["agreement"] == 1
    assert len(reply["settings"]["labels"]["y"]) == 64


def test_int8_with_external_data_and_a_custom_op(client, tmp_path):
    original, x = perceptron(), floats(20, WIDTH)
    onnx.save(
        perceptron("user.RefusesNaN", **weights_of(original)), tmp_path / "m.onnx", save_as_external_data=True
    )
    client.upload("dense", tmp_path / "m.onnx")
    stages = []
    reply = client.optimize("dense", precision="int8", examples=rows(20), progress=stages.append)
    report = reply["optimization"]
    assert (report["layers"], report["examples"]["judging"]) == ({"int8": 3, "fp32": []}, 10)
    assert 0.25 < report["size_ratio"] < 0.26
    assert "Judging the result" in stages
    found = errors(client.infer("dense", {"x": x}, version=2)["y"], oracle(original, {"x": x})["y"])
    assert report["outputs"][0]["mean_error"] == pytest.approx(found.mean(), rel=0.1)


def weights_of(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def test_the_most_sensitive_layer_stays_in_fp32(client):
    """The first layer's input lies far from zero, and its weights cancel that."""
    w1 = floats(WIDTH, WIDTH) / 32
    client.upload("touchy", original := perceptron(w1=w1 - w1.mean(axis=0)))
    examples = [{"inputs": {"x": floats(20, WIDTH) + 100}}]
    reply = client.optimize("touchy", precision="int8", examples=examples, activate=True)
    assert reply["optimization"]["layers"] == {"int8": 2, "fp32": ["first"]}
    feeds = {"x": floats(5, WIDTH) + 100}
    assert errors(client.infer("touchy", feeds)["y"], oracle(original, feeds)["y"]).max() < 0.05


def test_a_result_outside_the_tolerance_is_refused(client):
    client.upload("exacting", perceptron())
    reply = client.optimize("exacting", precision="int8", examples=rows(8), max_error=1e-4)
    assert (reply["version"], client.model("exacting")["versions"]) == (None, [1])
    assert "output 'y' has a mean error of 0.0" in reply["optimization"]["reason"]


def test_the_examples_that_judge_did_not_choose(client):
    """Quantising spoils only the far row. It is refused if that judges, and mended if that chooses."""
    w1 = floats(WIDTH, WIDTH) / 32
    client.upload("split", perceptron(w1=w1 - w1.mean(axis=0)))
    near, far = ({"inputs": {"x": floats(1, WIDTH) + shift}} for shift in (0, 100))
    orders = ([near, far, near, far], [far, near])
    reports = [client.optimize("split", precision="int8", examples=each)["optimization"] for each in orders]
    stored, refused = sorted(reports, key=lambda report: report["reason"] is not None)
    assert (stored["reason"], stored["layers"]["fp32"]) == (None, ["first"])
    assert refused["reason"].startswith("On examples that had no part in choosing it, output 'y'")


def test_a_dynamically_quantised_upload_becomes_batchable(client, tmp_path):
    quantize_dynamic(perceptron(), tmp_path / "m.onnx", weight_type=QuantType.QUInt8)
    assert not client.upload("dynamic", tmp_path / "m.onnx")["batching"]["enabled"]
    reply = client.optimize("dynamic", precision="int8", examples=rows(8))
    assert (kept(reply)[0], reply["batching"]["enabled"]) == ("scales by row", True)


@pytest.mark.slow
def test_minilm_in_int8_gives_equal_answers_alone_and_batched(server, client, tmp_path):
    lines = [line for line in (ROOT / "docs" / "architecture.md").read_text().split(". ") if len(line) < 90]
    texts = [line for line in lines if "\n" not in line]
    (tmp_path / "texts.txt").write_text("\n".join(texts[:8]))
    client.upload("minilm", minilm_file())
    pipeline = runpy.run_path(ROOT / "models" / "pipelines" / "embed_text.py")["pipeline"]
    server.upload("embed", pipeline(minilm_file("tokenizer.json").read_text()), **GATHER)
    result = run_cli("optimize", "embed", "--int8", "--examples", tmp_path / "texts.txt", "--url", server.url)
    assert "embed version 2 is serving. `opserve activate embed 2`" in result.stdout, (
        result.stdout + result.stderr
    )
    assert "36 in INT8, 0 left in FP32" in result.stdout
    assert "Trying INT8 matrix products" in result.stderr

    bodies = [{"inputs": {"text": [text]}} for text in texts[8:14]]
    path = "/models/embed/versions/2/infer?timings=true"
    alone = [server.http.post(path, json=body).json()["outputs"]["embedding"][0] for body in bodies]
    replies = [reply.json() for reply in together(server, path, bodies)]
    assert max(reply["timings"]["batch_rows"] for reply in replies) > 1
    assert [reply["outputs"]["embedding"][0] for reply in replies] == alone
    assert (client.infer("embed", {"text": texts[8:14]})["embedding"] * alone).sum(axis=1).min() > 0.99


def test_token_ids_in_int8_are_padded_together(client):
    """One layer of attention, whose padded positions hold garbage that must not count."""
    weights = {name: floats(512, 512) / 23 for name in ("wq", "wk", "wv")} | {"table": floats(50, 512)}
    original = parse(
        """(int64[N, T] ids, int64[N, T] attention_mask) => (float[N, T, 512] y) {
            x = Gather(table, ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
            turned = Transpose<perm = [0, 2, 1]>(k)  raw = MatMul(q, turned)  scores = Div(raw, root)
            real = Cast<to = 9>(attention_mask)  wide = Unsqueeze(real, one)
            masked = Where(wide, scores, low)  shares = Softmax(masked)  y = MatMul(shares, v) }""",
        root=np.float32(23), low=np.float32(-1e9), one=[1], **weights,
    )  # fmt: skip
    client.upload("tokens", original)
    examples = [{"inputs": {"ids": rng.integers(0, 50, (8, 6)), "attention_mask": np.tri(8, 6, 1, int)}}]
    reply = client.optimize("tokens", precision="int8", examples=examples)
    assert reply["batching"]["padding_mask"] == "attention_mask", reply["optimization"]


def test_a_result_can_be_downloaded_and_built_from_its_spec(client, tmp_path):
    client.upload("small", perceptron())
    client.optimize("small", precision="int8", examples=rows(4), activate=True)
    expected = client.infer("small", feeds := {"x": floats(2, WIDTH)})["y"]
    for model in (str(client.download("small", tmp_path)), client.build(client.spec("small"), portable=True)):
        assert errors(oracle(bare_session(model), feeds)["y"], expected).max() < 1e-3


@pytest.mark.parametrize(
    ("body", "code", "message"),
    [
        ({"precision": "int8"}, "examples_needed", "--examples FILE"),
        (
            {"precision": "int8", "examples": [{"inputs": {"x": [[1, 2]]}}] * 3},
            "examples_needed",
            "2 different",
        ),
        (
            {"examples": [{"inputs": {"x": [[1, 2]]}}, {"inputs": {"x": [[1]]}}]},
            "invalid_examples",
            "Example 1 does",
        ),
        ({"examples": [7]}, "invalid_examples", "Example 0 does"),
        ({"examples": "x"}, "invalid_examples", "must be a list"),
        ({"precision": "fp16"}, "bad_request", "'exact' or 'int8'"),
        ({"min_agreement": 99}, "bad_request", "'min_agreement' is not valid"),
        ({"max_errors": 1}, "bad_request", "the fields are precision"),
        ({"into": "../up"}, "invalid_name", "name"),
        ([], "invalid_json", "JSON object"),
    ],
)
def test_a_bad_request_names_its_fault(server, body, code, message):
    server.upload("plain", times(2))
    reply = server.http.post("/models/plain/optimize", json=body)
    assert (reply.status_code, reply.json()["code"]) == (400, code)
    assert message in reply.json()["error"]


def test_an_example_that_fails_is_named_by_its_index_and_its_line(server, client, tmp_path):
    server.upload("lookup", parse("(int64[N] at) => (float[N] y) { y = Gather(table, at) }", table=floats(3)))
    examples = [{"inputs": {"at": [at]}} for at in (0, 1, 7)]
    with pytest.raises(BadRequest, match=r"Example 2 does not fit.*Gather"):
        client.optimize("lookup", examples=examples)
    (tmp_path / "e.jsonl").write_text("\n\n".join(map(json.dumps, examples)))
    result = run_cli("optimize", "lookup", "--examples", "e.jsonl", "--url", server.url, cwd=tmp_path)
    assert (result.returncode, "Line 5 of e.jsonl (example 2) does not fit" in result.stderr) == (1, True)


@pytest.mark.parametrize("accept", ["application/json", "application/x-ndjson"])
def test_hanging_up_stops_the_work_and_leaves_nothing(server, accept):
    server.upload("held", wasteful(last="y = user.Obey(x)"))
    folder, before = server.store.parent, set(server.workers())
    files = set(server.store.rglob("*"))
    (folder / "holding").unlink(missing_ok=True)
    body = {"examples": [{"inputs": {"x": [[4e6] * 64]}}]}
    with Connection(server) as connection:
        connection.send(request_bytes("/models/held/optimize", body, accept=accept))
        wait_for((folder / "holding").exists)
        assert server.infer("held", {"x": [[1] * 64]})["y"] == [[2] * 64]
    wait_for(lambda: set(server.workers()) <= before)
    wait_for(lambda: not any(path.is_file() for path in set(server.store.rglob("*")) - files))
    assert server.describe("held")["versions"] == [1]


def test_strict_refuses_the_result_of_a_version_with_other_inputs(server):
    server.upload("guarded", wasteful())
    server.upload("guarded", times(2), strict=True)
    reply = server.http.post("/models/guarded/versions/1/optimize", json={"activate": True})
    assert (reply.status_code, reply.json()["problems"][0]["code"]) == (422, "signature_changed")


def test_with_batching_off_a_free_axis_is_no_gain(server, client):
    server.upload("single", parse("(float[1, 2] x) => (float[1, 2] y) { y = Relu(x) }"), batching="off")
    assert client.optimize("single")["version"] is None


def test_a_model_that_is_deleted_meanwhile_does_not_come_back(server, client):
    def delete(doing):
        if doing == "Trying dead nodes":
            server.http.delete("/models/doomed")

    server.upload("doomed", wasteful())
    with pytest.raises(NotFound, match="was removed while it was being optimised"):
        client.optimize("doomed", progress=delete)
    assert server.http.get("/models/doomed").status_code == 404
