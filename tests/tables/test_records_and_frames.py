"""Default exports of scikit-learn and LightGBM, called with records and frames, against the bare runtime."""

import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from onnxmltools.convert.common.data_types import FloatTensorType

from opserve import BadRequest, Client
from opserve.client.frames import score_table
from support import churn
from support.specs import node, spec

FRAME = churn.customers(700, seed=1)


@pytest.fixture(scope="module")
def client(served):
    with Client(served.url) as connected:
        yield connected


@pytest.fixture(scope="module")
def boosted(served):
    rows = FRAME[churn.NUMBERS].to_numpy(np.float32)
    model = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1).fit(
        rows, churn.churned(FRAME) == "yes"
    )
    model._classes = np.array([0, 1])
    exported = onnxmltools.convert_lightgbm(model, initial_types=[("input", FloatTensorType([None, 3]))])
    served.upload("boosted", exported, columns={"input": churn.NUMBERS})
    return model.predict_proba(rows)[:, 1]


def post(served, name, records):
    return served.http.post(f"/models/{name}/infer", json={"records": records})


def test_records_on_both_routes(served):
    labels, yes = churn.bare_answers(FRAME)
    reply = post(served, "churn", churn.records(FRAME)).json()
    assert (reply["version"], reply["ignored"]) == (1, ["id"])
    assert [record["output_label"] for record in reply["records"]] == labels
    assert_allclose([record["output_probability"]["yes"] for record in reply["records"]], yes, atol=1e-6)
    predicted = served.http.post("/v1/models/churn:predict", json={"instances": churn.records(FRAME)}).json()
    assert predicted == {"predictions": reply["records"], "ignored": ["id"]}
    assert post(served, "churn", []).json()["records"] == []


def test_a_matrix_is_called_by_the_names_of_its_columns(served, client, boosted):
    reply = post(served, "boosted", churn.records(FRAME)).json()
    assert_allclose([record["probabilities"]["1"] for record in reply["records"]], boosted, atol=1e-5)
    assert_allclose(client.score("boosted", FRAME)["probabilities_1"], boosted, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("boosted", {"columns": {"x": ["a"]}}, "inputs are"),
        ("boosted", {"columns": {"input": ["a"]}}, "names 1 for input"),
        ("churn", {"fill": {"regoin": ""}}, "the fields are"),
        ("churn", {"fill": {"age": "old"}}, "not a number"),
    ],
)
def test_settings_that_do_not_fit(client, boosted, name, settings, message):
    with pytest.raises(BadRequest, match=message):
        client.configure(name, **settings)


def test_columns_of_unequal_length_are_named(served):
    columns = {
        name.replace(" ", "_"): each.tolist() for name, each in churn.features(FRAME.dropna()[:3]).items()
    }
    reply = served.post("churn", columns | {"plan": ["plus"]})
    assert (reply.status_code, "'plan' has 1, but 'age' has 3" in reply.json()["error"]) == (400, True)


@pytest.mark.parametrize(
    "make",
    [
        lambda frame: frame,
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype({"region": "category", "plan": object}),
        pl.from_pandas,
        lambda frame: pl.from_pandas(frame).cast(
            {"region": pl.Categorical, "monthly charge": pl.Decimal(9, 2)}
        ),
        pa.Table.from_pandas,
    ],
)
def test_a_frame_comes_back_as_its_own_kind(client, make):
    scored, (labels, yes) = client.score("churn", table := make(FRAME)), churn.bare_answers(FRAME)
    assert (type(scored), np.asarray(scored["output_label"]).tolist()) == (type(table), labels)
    assert_allclose(np.asarray(scored["output_probability_yes"]), yes, atol=1e-6)
    assert len(client.score("churn", table[:0])["output_label"]) == 0


def test_the_index_and_a_column_with_an_outputs_name_are_kept(client):
    frame = FRAME.set_axis(np.arange(700)[::-1] // 2).assign(output_label="mine")
    scored = client.score("churn", frame, outputs="output_label")
    pd.testing.assert_frame_equal(scored.iloc[:, :-1], frame)
    assert scored["output_label_predicted"].tolist() == churn.bare_answers(FRAME)[0]


def test_a_field_in_the_index_and_one_that_is_only_filled(client):
    assert (
        client.score("churn", FRAME.set_index("region"))["output_label"].tolist()
        == churn.bare_answers(FRAME)[0]
    )
    with pytest.warns(UserWarning, match="no 'region'"):
        client.score("churn", FRAME.rename(columns={"region": "Region"}))


def test_a_category_is_not_taken_for_its_code(client, boosted):
    with pytest.raises(BadRequest, match="'tenure' is categorical"):
        client.score("boosted", FRAME.astype({"tenure": "category"}))


def test_a_list_of_records(served, client):
    records = FRAME.to_dict("records")
    scored, answered = (
        client.score("churn", records),
        post(served, "churn", churn.records(FRAME)).json()["records"],
    )
    for given, got, expected in zip(records, scored, answered, strict=True):
        assert (got["id"], got["output_label"]) == (given["id"], expected["output_label"])
        assert got["output_probability"] == pytest.approx(expected["output_probability"], abs=1e-6)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (FRAME.rename(columns={"tenure": "Tenure "}), "no column 'tenure' .* is 'Tenure ' meant"),
        (FRAME.assign(plan=FRAME["plan"].where(FRAME.index != 600)), "Row 600, column 'plan' is empty"),
        (FRAME.assign(plan=FRAME["plan"].where(FRAME.index != 601, "gold")), "Row 601: .*category"),
        (FRAME.assign(age=FRAME["age"].where(FRAME.index != 5, 1e50)), "Row 5, column 'age' .* out of range"),
        ([*churn.records(FRAME[:2]), {"plan": "plus"}], "Record 2, column 'age' is absent"),
        (np.zeros((2, 2)), "is no table"),
    ],
)
def test_faults_of_a_table(client, table, message):
    with pytest.raises(BadRequest, match=message):
        client.score("churn", table)


def test_all_chunks_go_to_one_version(served, client):
    def adding(amount):
        return spec(node("Add", ["x", amount]))

    served.upload("moving", adding(1))
    scorer = client._scorer("moving", None, None)
    served.upload("moving", adding(2))
    assert set(score_table(scorer, pl.DataFrame({"x": [[0, 5]] * 2000}))["y_1"]) == {6}


@pytest.mark.parametrize(("name", "output"), [("churn", "output_probability"), ("boosted", "probabilities")])
def test_a_threshold_on_a_default_export(served, client, boosted, name, output):
    inputs = served.describe(name)["inputs"]

    def threshold(tensor):
        inner = {"model": name, "inputs": {p["name"]: p["name"] for p in inputs}, "outputs": {tensor: "p"}}
        picked = node("Gather", ["p", 1], "yes", axis=1) | {"doc": "The second class."}
        return spec(inner, picked, node("Greater", ["yes", 0.3], "flag"), inputs=inputs, outputs=["flag"])

    [problem] = served.http.put("/models/flag/spec", json=threshold(output)).json()["problems"]
    assert "Cast" not in problem["message"]
    settings = {key: served.describe(name)["settings"][key] for key in ("columns", "fill")}
    served.upload(f"{name}-flag", threshold(problem["message"].split("take '")[1].split("'")[0]), **settings)
    yes = boosted if name == "boosted" else np.array(churn.bare_answers(FRAME)[1], np.float32)
    assert client.score(f"{name}-flag", FRAME)["flag"].tolist() == (yes > 0.3).tolist()
    assert "The second class." in served.http.get(f"/models/{name}-flag/spec").text
