"""Expected answers. The oracle is the library that trained the model, or NumPy."""

import json

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier

from opserve import BadRequest, Client, InvalidModel
from support.models import parse
from support.servers import run_cli
from support.specs import node, spec
from support.stores import write_tree
from support.versions import ask, times

LINES = [json.dumps({"inputs": {"x": [[n, 1]]}, "outputs": {"y": [[2 * n, 2]]}}) for n in range(3)]


@pytest.fixture
def client(server):
    with Client(server.url) as connected:
        yield connected


def validate(server, model, checks, **query):
    files = {"model": model.SerializeToString(), "checks": ("checks.jsonl", checks)}
    return server.http.post("/validate", files=files, params=query)


def test_the_labels_that_an_export_changes_are_listed(server, client):
    rng = np.random.default_rng(0)
    # Doubles that are too close for FP32 to tell apart.
    rows = 1000 + rng.normal(size=(2000, 2)) * 0.002
    forest = RandomForestClassifier(10, random_state=0).fit(rows[:500], rng.integers(0, 2, 500))
    model = to_onnx(forest, rows[:1].astype(np.float32))
    served = client.upload("forest", model)["version"]
    changed = np.flatnonzero(client.infer("forest", {"X": rows})["output_label"] != forest.predict(rows))
    assert 0 < len(changed) < 1000

    checks = [{"inputs": {"X": rows}, "outputs": {"output_label": forest.predict(rows)}}]
    checked = client.validate(model, checks=checks)["checks"]
    assert [difference["row"] for difference in checked["differences"]] == changed.tolist()
    assert (checked["passed"], checked["rows"], checked["differing"]) == (False, 2000, len(changed))
    with pytest.raises(InvalidModel, match=f"{len(changed)} of 2,000 rows differ"):
        client.upload("forest", model, checks=checks)
    assert client.upload("forest", model, checks=checks, min_agreement=0.5)["version"] == served


@pytest.mark.parametrize("as_maps", [False, True])
def test_probabilities_may_be_a_matrix_or_maps(client, as_maps):
    rows = np.random.default_rng(0).integers(0, 9, (50, 2)).astype(np.float32)
    forest = RandomForestClassifier(5, random_state=0).fit(rows, np.arange(50) % 3)
    scores = forest.predict_proba(rows)
    scores[7] = scores[7] + [0, 0.25, 0]
    expected = [dict(reversed(list(enumerate(row)))) for row in scores.tolist()] if as_maps else scores
    checks = [{"inputs": {"X": rows}, "outputs": {"output_probability": expected}}]
    checked = client.validate(to_onnx(forest, rows[:1]), checks=checks)["checks"]
    assert (checked["differing"], checked["worst"]["row"]) == (1, 7)
    assert checked["worst"]["error"] == pytest.approx(0.25, abs=1e-6)


def test_a_refusal_has_the_report_and_stores_nothing(server):
    server.upload("double", times(2))
    files = {"model": times(2.1).SerializeToString(), "checks": ("checks.jsonl", "\n".join(LINES))}
    reply = server.http.put("/models/double", files=files)
    assert (reply.status_code, ask(server, "double")) == (422, (1, 2))
    worst = reply.json()["checks"]["worst"]
    assert (worst["place"], worst["expected"], worst["error"]) == (
        "Line 3 of checks.jsonl",
        4,
        pytest.approx(0.2, 1e-5),
    )
    for query in ({"rtol": 0.06}, {"atol": 0.21}, {"force": True}):
        assert server.http.put("/models/double", files=files, params=query).is_success
    assert server.describe("double")["files"] == ["model.onnx"]


def test_a_spec_takes_checks(client):
    checks = list(map(json.loads, LINES))
    assert client.upload("spec", spec(node("Mul", ["x", 2])), checks=checks)["checks"]["rows"] == 3
    assert not client.validate(spec(node("Mul", ["x", 3])), checks=checks)["valid"]


@pytest.mark.parametrize(
    "saved",
    [
        "\r\n".join(LINES).encode("utf-8-sig"),
        "\r\n".join([*LINES, ""]).encode("utf-16"),
        "\n\n".join(["", *LINES, " "]).encode(),
        json.dumps(list(map(json.loads, LINES)), indent=2).encode(),
    ],
)
def test_a_file_as_people_save_it(server, saved):
    checked = validate(server, times(2), saved).json()["checks"]
    assert (checked["passed"], checked["rows"]) == (True, 3)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "checks.jsonl is empty"),
        (f"{LINES[0]}\n{LINES[1][:-1]}".encode(), "line 2"),
        (f'{LINES[0]}\n{{"inputs": {{}}}}'.encode(), "Line 2 of checks.jsonl is not a check"),
        (b'{"inputs": {"x": "caf\xe9"}}', "not UTF-8"),
    ],
)
def test_a_faulty_file_is_a_400(server, content, said):
    reply = validate(server, times(2), content)
    assert (reply.status_code, reply.json()["code"]) == (400, "invalid_checks")
    assert said in reply.json()["error"]


@pytest.mark.parametrize(
    ("x", "outputs", "said"),
    [
        ([[1, 2]], {"z": [[2, 4]]}, "has no output 'z'"),
        ([[1, 2, 3]], {"y": [[2, 4, 6]]}, "Input 'x'"),
        ([[1, 2]], {"y": [[2, 4, 6]]}, "has the shape [1, 2], and [1, 3] was expected"),
        ([[1, 2]], {"y": [["a", "b"]]}, "holds floats"),
        ([[1, 2], [3, 4]], {"y": [[2, 4], [6]]}, "differ in length"),
        ([[1, 2]], {"y": [[2, float("nan")]]}, "'y' is 4, not 'nan'"),
        ([[1, 2]], {"y": [[2, float("inf")]]}, "'y' is 4, not 'inf'"),
    ],
)
def test_a_line_that_cannot_hold_says_why(server, x, outputs, said):
    report = validate(server, times(2), json.dumps({"inputs": {"x": x}, "outputs": outputs})).json()
    assert (report["valid"], report["checks"]["agreement"]) == (False, 0)
    assert said in report["problems"][0]["message"]


def test_nan_equals_nan_and_large_integers_are_exact(client):
    checks = {"inputs": {"x": [[np.nan, np.inf]]}, "outputs": {"y": [[np.nan, np.inf]]}}
    assert client.validate(times(2), checks=[checks])["valid"]
    same = parse("(int64[N] x) => (int64[N] y) { y = Identity(x) }")
    checks = {"inputs": {"x": [2**62, 2**62]}, "outputs": {"y": [2**62, 2**62 + 1]}}
    assert client.validate(same, checks=[checks])["checks"]["agreement"] == 0.5


def test_onnxs_data_sets(client, tmp_path):
    files = {"model.onnx": times(2).SerializeToString()}
    for number, factor in ((0, 2), (2, 2), (10, 3)):
        for side, array in (("input", np.float32([[1, 2]])), ("output", np.float32([[1, 2]]) * factor)):
            files[f"test_data_set_{number}/{side}_0.pb"] = onnx.numpy_helper.from_array(
                array
            ).SerializeToString()
    write_tree(tmp_path, files)
    checked = client.validate(tmp_path / "model.onnx", checks=tmp_path)["checks"]
    assert (checked["rows"], [each["place"] for each in checked["differences"]]) == (3, ["test_data_set_10"])
    assert (
        run_cli("validate", tmp_path / "model.onnx", "--checks", tmp_path / "test_data_set_2").returncode == 0
    )

    outside = onnx.numpy_helper.from_array(np.float32([[1, 2]]))
    onnx.external_data_helper.set_external_data(outside, "model.onnx")
    (tmp_path / "test_data_set_0/output_0.pb").write_bytes(outside.SerializeToString())
    with pytest.raises(BadRequest, match=r"output_0\.pb in test_data_set_0 does not hold a whole tensor"):
        client.validate(tmp_path / "model.onnx", checks=tmp_path)
