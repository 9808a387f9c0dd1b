import json

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from support.models import bare_session, minilm_feeds, minilm_file, oracle
from support.oip import post, refusal, tensor, triton_infer
from support.raw_http import together


@pytest.mark.parametrize("names", [[0, 1, 2], ["setosa", "versicolor", "virginica"]])
def test_a_scikit_learn_classifier_as_exported_by_default(either, names):
    features, classes = load_iris(return_X_y=True)
    features = features.astype(np.float32)
    model = to_onnx(LogisticRegression(max_iter=300).fit(features, np.array(names)[classes]), features[:1])
    assert either.upload("iris", model)["batching"]["enabled"]
    rows = features[::50]
    expected = oracle(model, {"X": rows})
    maps = [{str(key): value for key, value in row.items()} for row in expected["output_probability"]]

    assert either.infer("iris", {"X": rows.tolist()}) == {"output_label": names, "output_probability": maps}
    probabilities = post(either, "iris", tensor("X", [3, 4], rows.tolist())).json()["outputs"][1]
    assert (probabilities["shape"], json.loads(probabilities["parameters"]["labels"])) == ([3, 3], names)
    assert triton_infer(either, "iris", {"X": rows})["output_probability"].tolist() == [
        [*m.values()] for m in maps
    ]
    predictions = either.http.post("/v1/models/iris:predict", json={"instances": rows.tolist()}).json()
    assert predictions["predictions"][2] == {"output_label": names[2], "output_probability": maps[2]}


def test_a_column_transformer_which_refuses_unknown_categories(server):
    table = np.array([["a", 3], ["b", 30], ["c", 5], ["a", 50]], object)
    columns = ColumnTransformer([("city", OneHotEncoder(), [0]), ("age", StandardScaler(), [1])])
    pipeline = make_pipeline(columns, LogisticRegression()).fit(table, [0, 1, 0, 1])
    model = to_onnx(
        pipeline, initial_types=[("city", StringTensorType([None, 1])), ("age", FloatTensorType([None, 1]))]
    )

    uploaded = server.upload("columns", model)
    assert uploaded["problems"] == []
    assert uploaded["batching"]["enabled"], "the probe's categories come from the graph"
    assert "category" in refusal(server.post("columns", {"city": ["z"], "age": [3]}))
    for city, age in table.tolist():
        label = server.infer("columns", {"city": [city], "age": [age]})["output_label"]
        assert label == pipeline.predict(np.array([[city, age]], object)).tolist()
    rows = [{"city": "a", "age": 3}, {"city": "b", "age": 30}]
    predictions = server.http.post("/v1/models/columns:predict", json={"instances": rows}).json()[
        "predictions"
    ]
    assert [row["output_label"] for row in predictions] == [0, 1]
    assert server.describe("columns")["batching"]["enabled"]

    server.upload("columns-by-example", model, example={"inputs": {"city": ["a"], "age": [3]}})
    described = server.describe("columns-by-example")
    assert (described["problems"], described["batching"]["enabled"]) == ([], True)


def test_minilm_answers_as_the_bare_runtime_alone_and_padded_together(server):
    batching = server.upload("minilm", minilm_file().read_bytes(), max_delay_ms=200)["batching"]
    assert (batching["enabled"], batching["padding_mask"]) == (True, "attention_mask")
    rng, session = np.random.default_rng(0), bare_session(minilm_file())
    requests = [minilm_feeds(rng, length) for length in (9, 10, 11, 12, 12, 40, 10)]
    requests[-1]["attention_mask"][:] = 0  # attends to everything, so padding would change it
    bodies = [{"inputs": {name: array.tolist() for name, array in feeds.items()}} for feeds in requests]
    replies = [reply.json() for reply in together(server, "/models/minilm/infer?timings=true", bodies)]
    for feeds, reply in zip(requests, replies, strict=True):
        expected = oracle(session, feeds)["last_hidden_state"]
        np.testing.assert_allclose(reply["outputs"]["last_hidden_state"], expected, atol=1e-4)
    assert replies[0]["timings"]["batch_rows"] > 1
    assert [reply["timings"]["batch_rows"] for reply in replies[-2:]] == [1, 1]
    server.http.delete("/models/minilm")
