"""Pipelines as skl2onnx exports them."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
from sklearn import cluster, decomposition, ensemble, linear_model, naive_bayes, neighbors, preprocessing, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.mixture import GaussianMixture
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline, make_union

from batching.truth import check_claims, merging_is_harmless
from opserve.batching.analysis import analyse_rows

pytestmark = pytest.mark.filterwarnings("ignore")

FEATURES = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
CLASSES = np.arange(60) % 4
TEXTS = np.array(
    ["the cat sat", "dogs bark at the cat all day", "rain", "a wet day of rain", "c# rain", "sat"]
)
CUTS = (slice(0, 1), slice(1, 4), slice(4, 6))

ESTIMATORS = {
    "logistic": linear_model.LogisticRegression(),
    "ridge": linear_model.Ridge(),
    "ridge classifier": linear_model.RidgeClassifier(),
    "sgd": linear_model.SGDClassifier(loss="log_loss", random_state=0),
    "forest": ensemble.RandomForestClassifier(3, random_state=0),
    "boosting": ensemble.GradientBoostingClassifier(n_estimators=3),
    "boosted regression": ensemble.GradientBoostingRegressor(n_estimators=3),
    "adaboost": ensemble.AdaBoostClassifier(n_estimators=3),
    "bagging": ensemble.BaggingClassifier(n_estimators=2, random_state=0),
    "isolation forest": ensemble.IsolationForest(n_estimators=2, random_state=0),
    "voting": ensemble.VotingClassifier(
        [("a", linear_model.LogisticRegression()), ("b", naive_bayes.GaussianNB())],
        voting="soft",
        flatten_transform=False,
    ),
    "svc": svm.SVC(),
    "linear svc": svm.LinearSVC(),
    "svr": svm.SVR(),
    "bayes": naive_bayes.GaussianNB(),
    "neighbours": neighbors.KNeighborsClassifier(3),
    "neighbours regression": neighbors.KNeighborsRegressor(3, weights="distance"),
    "perceptron": MLPClassifier((4,), max_iter=5, random_state=0),
    "calibrated": CalibratedClassifierCV(linear_model.LogisticRegression(), cv=2),
    "one against the rest": OneVsRestClassifier(linear_model.LogisticRegression()),
    "k-means": cluster.KMeans(3, random_state=0),
    "mixture": GaussianMixture(2, random_state=0),
    "preprocessing": make_pipeline(
        SimpleImputer(),
        preprocessing.RobustScaler(),
        make_union(decomposition.PCA(2), preprocessing.PolynomialFeatures(2), preprocessing.Binarizer()),
        SelectKBest(k=5),
        preprocessing.Normalizer(),
    ),
    "bins": preprocessing.KBinsDiscretizer(3, encode="onehot-dense"),
}


def check_passes(model, columns):
    requests = [{name: column[cut] for name, column in columns.items()} for cut in CUTS]
    verdict = analyse_rows(model)
    assert verdict.independent, verdict.reason
    assert (verdict.batched_inputs, verdict.shared_outputs) == (set(columns), set())
    assert merging_is_harmless(model, requests)
    check_claims(model, requests, set(columns))


@pytest.mark.parametrize("labels", [CLASSES, CLASSES % 2], ids=["four classes", "two classes"])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators(name, labels):
    opsets = {"": 21, "ai.onnx.ml": 3}
    model = to_onnx(ESTIMATORS[name].fit(FEATURES, labels), FEATURES[:1], target_opset=opsets)
    check_passes(model, {"X": FEATURES})


def test_a_column_transformer_with_an_input_for_each_column():
    table = np.array([["a", "x", 1.0, 3], ["b", "y", 2.0, 5], ["c", "x", np.nan, 3]] * 2, object)
    columns = ColumnTransformer(
        [
            ("city", preprocessing.OneHotEncoder(), [0]),
            ("kind", preprocessing.OrdinalEncoder(), [1]),
            ("age", make_pipeline(SimpleImputer(), preprocessing.StandardScaler()), [2]),
            ("rooms", preprocessing.OneHotEncoder(drop="first"), [3]),
        ]
    )
    pipeline = make_pipeline(columns, linear_model.LogisticRegression()).fit(table, ["no", "yes", "no"] * 2)
    kinds = {
        "city": StringTensorType,
        "kind": StringTensorType,
        "age": FloatTensorType,
        "rooms": Int64TensorType,
    }
    model = to_onnx(pipeline, initial_types=[(name, kind([None, 1])) for name, kind in kinds.items()])
    dtypes = (object, object, np.float32, np.int64)
    check_passes(model, {name: table[:, [i]].astype(dtypes[i]) for i, name in enumerate(kinds)})


@pytest.mark.parametrize("shape", [(None,), (None, 1)])
@pytest.mark.parametrize(
    "vectoriser",
    [
        TfidfVectorizer(),
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        CountVectorizer(stop_words=["rain"]),
    ],
)
def test_text(vectoriser, shape):
    pipeline = make_pipeline(vectoriser, naive_bayes.MultinomialNB()).fit(TEXTS, [0, 1] * 3)
    types = [("text", StringTensorType(list(shape)))]
    model = to_onnx(pipeline, initial_types=types, options={id(vectoriser): {"locale": "C"}})
    check_passes(model, {"text": TEXTS.astype(object).reshape(-1, *shape[1:])})
