"""What the graph cannot show is found by running requests both alone and merged."""

from dataclasses import replace

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from opserve.ipc.merging import Verdict
from opserve.worker.probes.solos import Solo, changed_output
from support.holding import answer, ask, obedient
from support.merging import GATHER, ask_together, run_together
from support.models import parse
from support.servers import wait_for

WORDS = np.array([["red", "north"], ["green", "south"], ["blue", "north"], ["red", "süd"]], object)
CODES = np.array([[1010, 3, 700], [2020, 5, 700], [1010, 8, 900], [3030, 1, 900]])


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        ("MixesAlways", "merged"),
        ("LeaksNaN", "NaN"),
        ("LeaksInfinity", "infinite"),
        ("LeaksExtremes", "extreme"),
    ],
)
def test_the_probe_catches_an_op_that_is_wrongly_declared_rowwise(faulty, op, cause):
    batching = faulty.upload(op, obedient(op))["batching"]
    assert not batching["enabled"]
    assert "probe" in batching["reason"]
    assert cause in batching["reason"]


def test_magnified_rounding_is_not_taken_for_mixing():
    """A variance from two sums that nearly cancel, as in Magika. The runs stand in for the runtime's."""
    x = np.float32([[1], [2], [3]])
    verdict = Verdict(True, "", batched_inputs=frozenset("x"), is_plain=True)

    def changed(run, verdict=verdict):
        batch = Solo({"x": x}, run({"x": x}))
        return changed_output(run, batch, verdict, (1, 2, 0), run({"x": x[1:2]}))

    def by_rows(error):
        return lambda inputs, _=None: {"y": inputs["x"] * np.float32(1 + error * (len(inputs["x"]) > 1))}

    assert changed(by_rows(0.01)) is None
    assert changed(by_rows(0.1)) == "y"
    assert changed(by_rows(0.01), replace(verdict, is_plain=False)) == "y"
    assert changed(lambda inputs, _=None: {"y": inputs["x"] + inputs["x"].max() / 100}) == "y"


def test_a_model_that_refuses_nan_is_still_batched(faulty):
    assert faulty.upload("choosy", obedient("RefusesNaN"))["batching"]["enabled"]


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "double"])
def test_every_float_type_gets_its_own_extremes(faulty, kind):
    casts = "a = Cast <to = 1> (x) y = user.LeaksNaN(a)"
    batching = faulty.upload(kind, parse(f"({kind}[N, 1] x) => (float[N, 1] y) {{ {casts} }}"))["batching"]
    assert (batching["enabled"], "NaN" in batching["reason"]) == (False, True)


def test_a_live_check_catches_what_the_probe_missed_before_anybody_is_answered(faulty):
    assert faulty.upload("rare", obedient("MixesRarely"), **GATHER)["batching"]["enabled"]
    connections = [ask(faulty, "rare", value) for value in (1, 5e5)]
    assert [answer(connection) for connection in connections] == [1, 1e6]
    batching = faulty.describe("rare")["batching"]
    assert (batching["enabled"], "live request" in batching["reason"]) == (False, True)


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_a_live_check_catches_a_split_that_changes_the_answer(faulty, limit):
    name, x = f"split-{limit}", np.float32([[5e5], [1], [2], [3], [4], [5]])
    assert faulty.upload(name, obedient("MixesRarely"), max_batch_rows=limit, instances=1)["batching"][
        "enabled"
    ]
    assert faulty.infer(name, {"x": x.tolist()})["y"] == (x + x.sum()).tolist()
    batching = faulty.describe(name)["batching"]
    assert (batching["enabled"], "live request" in batching["reason"]) == (False, True)


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_a_harmless_split_passes_its_live_checks(faulty, limit):
    name, x = f"harmless-{limit}", np.float32([[1], [2], [3], [4], [5], [6], [7]])
    faulty.upload(name, obedient(), max_batch_rows=limit)
    assert faulty.infer(name, {"x": x.tolist()})["y"] == (2 * x).tolist()
    assert faulty.describe(name)["batching"]["enabled"]


def by_column(*transformers):
    return ColumnTransformer([(f"t{n}", *pair) for n, pair in enumerate(transformers)], sparse_threshold=0)


@pytest.mark.parametrize(
    ("encoder", "table", "kind"),
    [
        (OneHotEncoder(), WORDS, StringTensorType),
        (
            make_pipeline(SimpleImputer(missing_values="", strategy="most_frequent"), OneHotEncoder()),
            WORDS,
            StringTensorType,
        ),
        (OneHotEncoder(drop="first"), CODES, Int64TensorType),
        (by_column((OneHotEncoder(), [2, 0]), (StandardScaler(), [1])), CODES.astype("f"), FloatTensorType),
    ],
    ids=["strings", "imputed", "integers", "some columns"],
)
def test_an_encoder_that_refuses_unknown_categories_is_batched_at_once(server, encoder, table, kind):
    pipeline = make_pipeline(encoder, LinearRegression()).fit(table, [1, 2, 4, 8])
    model = to_onnx(pipeline, initial_types=[("x", kind([None, table.shape[1]]))])
    assert run_together(server, "strict", model, [{"x": table[:1]}, {"x": table[1:]}]) == [4, 4]
    assert server.http.post("/validate", content=model.SerializeToString()).json()["problems"] == []


def test_each_input_gets_its_own_categories(server):
    encoders = by_column((OneHotEncoder(), [1]), (OneHotEncoder(), [0]))
    pipeline = make_pipeline(encoders, LinearRegression()).fit(WORDS, [1, 2, 4, 8])
    model = to_onnx(pipeline, initial_types=[(name, StringTensorType([None, 1])) for name in "ab"])
    requests = [{"a": rows[:, :1], "b": rows[:, 1:]} for rows in (WORDS[:1], WORDS[1:])]
    assert run_together(server, "columns", model, requests) == [4, 4]


def choosy_pooling(pooling):
    """It takes only ids from 1000 to 1009, which no made-up input has."""
    graph = f"""(int64[N, L] ids, float[N, L] attention_mask) => (float[N, 1] y)
        <int64[1] a = {{1}}, int64 first = {{1000}}, int64 zero = {{0}}> {{
        pad = Equal(ids, zero) i = Sub(ids, first) j = Where(pad, zero, i)
        e = Gather(table, j) h = Mul(e, attention_mask) y = {pooling}(h, a) }}"""
    return parse(graph, table=np.arange(1, 11, dtype=np.float32))


def text(*ids):
    return {"ids": 1000 + np.int64([ids]), "attention_mask": np.ones((1, len(ids)), np.float32)}


@pytest.mark.parametrize(
    ("pooling", "mask", "rows"), [("ReduceSum", "attention_mask", 2), ("ReduceMean", None, 1)]
)
def test_the_first_requests_decide_on_padding_too(server, pooling, mask, rows):
    model = choosy_pooling(pooling)
    assert not server.upload(pooling, model, **GATHER)["batching"]["enabled"]
    ask_together(server, pooling, model, [text(1, 2, 3), text(4, 5, 6), text(7, 8, 9)])
    wait_for(lambda: server.describe(pooling)["batching"]["enabled"])
    assert server.describe(pooling)["batching"]["padding_mask"] == mask
    assert ask_together(server, pooling, model, [text(1, 2), text(3, 4, 5)]) == [rows, rows]


def test_an_example_is_enough_to_decide_on_padding(server):
    example = {"inputs": {"ids": [[1001, 1002], [1004, 1005]], "attention_mask": [[1, 1], [1, 1]]}}
    requests = [text(1, 2), text(3, 4, 5)]
    assert run_together(server, "shown", choosy_pooling("ReduceSum"), requests, example=example) == [2, 2]
