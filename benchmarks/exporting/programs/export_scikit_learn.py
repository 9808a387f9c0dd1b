"""Exports scikit-learn estimators and pipelines, fitted to random data."""

from functools import partial

import numpy as np
import pandas as pd
from saving import ROWS, rng, save_all
from skl2onnx import to_onnx
from sklearn import (
    cluster,
    compose,
    cross_decomposition,
    decomposition,
    discriminant_analysis,
    ensemble,
    gaussian_process,
    impute,
    linear_model,
    mixture,
    multioutput,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
)
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_extraction import text
from sklearn.pipeline import make_pipeline

COUNT = 90
LABELS, TARGETS = np.arange(COUNT) % 3, rng.normal(size=(COUNT, 2)).astype(np.float32)
TABLE = rng.normal(size=(COUNT, 5)).astype(np.float32)
PIXELS = rng.random((COUNT, 64), np.float32)
WORDS = ["rain", "sun", "the", "cat", "sat", "on", "a", "wet", "day"]
TEXTS = np.array([" ".join(rng.choice(WORDS, rng.integers(2, 9))) for _ in range(COUNT)])
CATEGORIES = rng.choice(["red", "green", "blue"], (COUNT, 2))
RECORDS = pd.DataFrame({"colour": CATEGORIES[:, 0].astype(object), "age": TABLE[:, 0], "rooms": LABELS[::-1]})
Logistic = linear_model.LogisticRegression


def by_column():
    numbers = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    return compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["colour"]),
        (numbers, ["age"]),
        (preprocessing.OrdinalEncoder(), ["rooms"]),
    )


CLASSIFIERS = {
    "logistic": Logistic(),
    "forest": ensemble.RandomForestClassifier(5),
    "boosting": ensemble.GradientBoostingClassifier(n_estimators=5),
    "adaboost": ensemble.AdaBoostClassifier(n_estimators=5),
    "stacking": ensemble.StackingClassifier([("a", Logistic()), ("b", naive_bayes.GaussianNB())]),
    "calibrated": CalibratedClassifierCV(svm.LinearSVC(), method="isotonic", cv=2),
    "neighbours": neighbors.KNeighborsClassifier(),
    "quadratic": discriminant_analysis.QuadraticDiscriminantAnalysis(),
    "isolation-forest": ensemble.IsolationForest(n_estimators=3),
    "outlier-factor": neighbors.LocalOutlierFactor(5, novelty=True),
    "one-class": svm.OneClassSVM(),
    "mixture": mixture.BayesianGaussianMixture(n_components=2),
    "powers": make_pipeline(preprocessing.PowerTransformer(), preprocessing.PolynomialFeatures(), Logistic()),
    "imputed": make_pipeline(impute.KNNImputer(), Logistic()),
}
REGRESSORS = {
    "adaboost-regression": ensemble.AdaBoostRegressor(n_estimators=5),
    "gaussian-process": gaussian_process.GaussianProcessRegressor(),
    "radius-neighbours": neighbors.RadiusNeighborsRegressor(9.0),
    "poisson": linear_model.PoissonRegressor(),
}
MODELS = {
    **{f"tabular-{name}": (model, TABLE, LABELS) for name, model in (CLASSIFIERS | REGRESSORS).items()},
    "tabular-several-targets": (multioutput.MultiOutputRegressor(svm.SVR()), TABLE, TARGETS),
    "tabular-least-squares": (cross_decomposition.PLSRegression(), TABLE, TARGETS),
    "tabular-strict-categories": (
        make_pipeline(preprocessing.OneHotEncoder(), Logistic()),
        CATEGORIES,
        LABELS,
    ),
    "tabular-records": (make_pipeline(by_column(), ensemble.ExtraTreesClassifier(5)), RECORDS, LABELS),
    "text-tf-idf": (make_pipeline(text.TfidfVectorizer(ngram_range=(1, 2)), Logistic()), TEXTS, LABELS),
    "text-bayes": (make_pipeline(text.CountVectorizer(), naive_bayes.BernoulliNB()), TEXTS, LABELS),
    "text-topics": (
        make_pipeline(text.TfidfVectorizer(), decomposition.TruncatedSVD(), cluster.KMeans(3)),
        TEXTS,
        None,
    ),
    "vision-eigenfaces": (make_pipeline(decomposition.PCA(8, whiten=True), svm.SVC()), PIXELS, LABELS),
    "vision-perceptron": (neural_network.MLPClassifier((8,), max_iter=20), PIXELS, LABELS),
    "vision-kernel-pca": (decomposition.KernelPCA(4, kernel="rbf"), PIXELS, None),
}


def export(model, rows, targets, file):
    np.random.seed(0)
    options = {id(model[0]): {"locale": "C"}} if rows is TEXTS else None
    graph = to_onnx(
        model.fit(rows, targets), rows[:1], options=options, target_opset={"": 21, "ai.onnx.ml": 3}
    )
    file.write_bytes(graph.SerializeToString())
    if rows is RECORDS:
        return {
            name: np.array(column[:ROWS].tolist(), column.dtype if name != "colour" else str)[:, None]
            for name, column in rows.items()
        }
    return {"X": rows[:ROWS]}


save_all((name, partial(export, *model)) for name, model in MODELS.items())
