"""Made-up customers, with text and missing values, and default exports of models that were fitted to them."""

import functools

import numpy as np
import onnxruntime
import pandas as pd
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

NUMBERS, TEXTS = ["age", "monthly charge", "tenure"], ["region", "plan"]
FILL = {"region": ""}


def customers(count, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": [f"{number:03}" for number in range(count)],
            "age": np.where(rng.random(count) < 0.1, np.nan, rng.integers(18, 80, count)),
            "monthly charge": rng.uniform(10, 120, count).round(2),
            "tenure": rng.integers(0, 72, count),
            "region": rng.choice(np.array(["north", "south", "Zürich", None], object), count),
            "plan": rng.choice(["basic", "plus"], count),
        }
    )


def features(frame):
    """With the glue that the bare runtime needs."""
    return frame[NUMBERS].astype("float32").join(frame[TEXTS].fillna(FILL).astype(object))


def churned(frame):
    return np.where(
        frame["monthly charge"] - frame["tenure"] + 20 * (frame["region"] == "north") > 35, "yes", "no"
    )


@functools.cache
def pipeline(trees=10):
    frame = customers(400)
    steps = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), NUMBERS), (OneHotEncoder(), TEXTS)
    )
    forest = RandomForestClassifier(trees, max_depth=6, random_state=0)
    return make_pipeline(steps, forest).fit(features(frame), churned(frame))


@functools.cache
def exported(trees=10):
    return to_onnx(pipeline(trees), features(customers(1))).SerializeToString()


def bare_answers(frame):
    """The label, and the probability of yes."""
    feed = {name.replace(" ", "_"): column.to_numpy()[:, None] for name, column in features(frame).items()}
    labels, maps = onnxruntime.InferenceSession(exported()).run(None, feed)
    return labels.tolist(), [row["yes"] for row in maps]


def records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")
