"""The ops of scikit-learn pipelines."""

import numpy as np
import onnx

from opserve.batching.step import MICROSOFT, ML, rule_for

_FEATURES = 3


def _table(g):
    return g.single(*g.either(["a", _FEATURES], ["a", _FEATURES], [_FEATURES, "a"], ["a"]))


def _transform(g):
    return g.either("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def _per_feature(g):
    dims = g.dims(1, 3)
    x, count = g.single(*dims), g.either(1, g.size(dims[:2][-1]))
    if g.op == "Scaler":
        return g.call(x, offset=g.floats(count), scale=g.floats(count))
    if g.op == "Imputer":
        return g.call(x, imputed_value_floats=g.floats(count), replaced_value_float=float("nan"))
    return g.call(x, norm=g.either("MAX", "L1", "L2"))


def _linear(g):
    count = g.either(1, 2, 3)
    weights = {"coefficients": g.floats(count * _FEATURES), "intercepts": g.floats(count)}
    if g.op == "LinearRegressor":
        return g.call(_table(g), targets=count, post_transform=_transform(g), **weights)
    labels = list(range(max(2, count)))
    return g.call(_table(g), classlabels_ints=labels, post_transform=_transform(g), outputs=2, **weights)


def _support_vectors(g):
    classes = g.either(2, 3, 4)
    pairs = classes * (classes - 1) // 2
    attributes = {
        "kernel_type": g.either("LINEAR", "POLY", "RBF", "SIGMOID"),
        "kernel_params": [0.5, 1.0, 2.0],
        "support_vectors": g.floats(classes * _FEATURES),
        "post_transform": _transform(g),
    }
    if g.op == "SVMRegressor":
        return g.call(_table(g), n_supports=classes, coefficients=g.floats(classes), rho=[0.1], **attributes)
    attributes |= g.either({}, {"prob_a": g.floats(pairs), "prob_b": g.floats(pairs)})
    attributes |= {
        "coefficients": g.floats(2 * pairs),
        "rho": g.floats(pairs),
        "vectors_per_class": [1] * classes,
    }
    return g.call(_table(g), classlabels_ints=list(range(classes)), outputs=2, **attributes)


def _stumps(g):
    """Trees of one branch and two leaves."""
    trees, count = g.either(1, 3), g.either(1, 2, 3)
    leaves = "class" if g.op == "TreeEnsembleClassifier" else "target"
    attributes = {
        "nodes_treeids": np.repeat(range(trees), 3),
        "nodes_nodeids": [0, 1, 2] * trees,
        "nodes_featureids": g.rng.integers(_FEATURES, size=3 * trees),
        "nodes_values": g.floats(3 * trees),
        "nodes_modes": [g.either("BRANCH_LEQ", "BRANCH_GT"), "LEAF", "LEAF"] * trees,
        "nodes_truenodeids": [1, 0, 0] * trees,
        "nodes_falsenodeids": [2, 0, 0] * trees,
        "nodes_missing_value_tracks_true": [g.either(0, 1), 0, 0] * trees,
        f"{leaves}_treeids": np.repeat(range(trees), 2),
        f"{leaves}_nodeids": [1, 2] * trees,
        f"{leaves}_ids": g.rng.integers(count, size=2 * trees),
        f"{leaves}_weights": g.floats(2 * trees),
        "post_transform": _transform(g),
    }
    if leaves == "class":
        return g.call(_table(g), classlabels_int64s=list(range(max(2, count))), outputs=2, **attributes)
    total = g.either("SUM", "AVERAGE", "MIN", "MAX")
    return g.call(_table(g), n_targets=count, aggregate_function=total, **attributes)


def _newer_stumps(g):
    tensor, count = onnx.numpy_helper.from_array, g.either(1, 2)
    return g.call(
        _table(g),
        n_targets=count,
        aggregate_function=g.either(0, 1, 2, 3),
        tree_roots=[0, 1],
        nodes_featureids=[0, 2],
        nodes_modes=tensor(np.uint8([0, g.either(1, 3)])),
        nodes_splits=tensor(np.float32(g.floats(2))),
        nodes_truenodeids=[0, 2],
        nodes_trueleafs=[1, 1],
        nodes_falsenodeids=[1, 3],
        nodes_falseleafs=[1, 1],
        leaf_targetids=g.rng.integers(count, size=4),
        leaf_weights=tensor(np.float32(g.floats(4))),
    )


def _extract_features(g):
    dims = g.dims(1, 3)
    return g.call(g.single(*dims), g.ints(*g.either(["m"], ["m", "n"], [1]), high=g.size(dims[-1])))


def _join_features(g):
    inputs = [g.single(*g.either("ab", "ab", "ac", "a", "abc")) for _ in range(g.either(1, 2))]
    return g.call(*inputs, inputdimensions=g.each(inputs, 1, 3, 6))


def _normalise_strings(g):
    x, action = g.texts(*g.either(["a"], [1, "a"])), g.either("LOWER", "UPPER", "NONE")
    return g.call(x, case_change_action=action, stopwords=g.either(None, None, ["rain"]), locale="C")


def _split_words(g, dims):
    if g.op == "StringSplit" or (g.op != "Tokenizer" and g.since(20, g.either(True, False))):
        return g.add("StringSplit", g.texts(*dims), delimiter=g.maybe(" "), maxsplit=g.maybe(2), outputs=2)
    rule = g.either({"separators": [" "]}, {"separators": [""]}, {"tokenexp": "[a-z]+"})
    attributes = {"mark": g.either(0, 1), "mincharnum": 1, "pad_value": "#", **rule}
    return g.add("Tokenizer", g.texts(*dims), domain=MICROSOFT, outputs=1, **attributes)


def _count_ngrams(g):
    g.opset = 21
    tokens = g.either(_split_words(g, "a")[0], g.texts(*g.dims(1, 2)))
    return g.call(
        tokens,
        mode=g.either("TF", "IDF", "TFIDF"),
        min_gram_length=1,
        max_gram_length=2,
        max_skip_count=g.either(0, 2),
        ngram_counts=[0, 2],
        ngram_indexes=[0, 1, 2, 3],
        pool_strings=[
            "rain",
            g.either("cat", "cat", "#", ""),
            "the",
            "cat",
            "cat",
            g.either("rain", "a", "#"),
        ],
    )


GENERATORS = {
    **rule_for("Imputer Normalizer Scaler", _per_feature, ML),
    **rule_for("LinearClassifier LinearRegressor", _linear, ML),
    **rule_for("SVMClassifier SVMRegressor", _support_vectors, ML),
    **rule_for("TreeEnsembleClassifier TreeEnsembleRegressor", _stumps, ML),
    **rule_for("TreeEnsemble", _newer_stumps, ML),
    **rule_for("ZipMap", lambda g: g.call(_table(g), classlabels_int64s=list(range(_FEATURES))), ML),
    **rule_for("OneHotEncoder", lambda g: g.call(g.ints(*g.dims()), cats_int64s=[0, 1, 3], zeros=1), ML),
    **rule_for("ArrayFeatureExtractor", _extract_features, ML),
    **rule_for("FeatureVectorizer", _join_features, ML),
    **rule_for("StringNormalizer", _normalise_strings),
    **rule_for("StringSplit", lambda g: _split_words(g, g.dims(1, 2))),
    **rule_for("Tokenizer", lambda g: _split_words(g, g.dims(1, 2)), MICROSOFT),
    **rule_for("TfIdfVectorizer", _count_ngrams),
}
