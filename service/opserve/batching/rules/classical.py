"""Batching rules for the ops of scikit-learn pipelines. They run in a worker.

These ops work on tables of features: trees, linear models and counts of words, among others.
"""

from dataclasses import dataclass

from opserve.batching.sizes import Kind, Mixing, Size, fresh, key_of, product, symbol
from opserve.batching.step import MICROSOFT, ML, Step, rule_for
from opserve.batching.values import AbstractValue, check_same_rows


@dataclass(frozen=True, eq=False)
class _Padding:
    """Marks an axis of tokens. Its padding adds to no count, unless the vocabulary has that token."""

    token: bytes


def _samples(step: Step, index: int = 0) -> Size:
    """These ops take a vector for the features of one sample."""
    shape = step.data(index).dims
    step.across(shape[1:] or shape, "combines features")
    return shape[0] if len(shape) > 1 else 1


def _per_feature(step: Step) -> AbstractValue:
    value = step.data(0)
    parameters = ("scale", "offset", "imputed_value_floats", "imputed_value_int64s")
    if step.op == "Normalizer" or any(len(step.attribute(name, ())) > 1 for name in parameters):
        _samples(step)
    return AbstractValue(value.dims)


def _count(step: Step, *names: str) -> int:
    return sum(len(step.attribute(name, ())) for name in names)


def _classify(step: Step) -> list[AbstractValue]:
    samples = _samples(step)
    classes = _count(step, "classlabels_ints", "classlabels_int64s", "classlabels_strings")
    if classes == 2 and step.varies and step.attribute("post_transform") == b"PROBIT":
        # The runtime writes one score for each row into room for two, so they land in other rows.
        raise Mixing("misplaces the scores of a batch when it applies PROBIT to two classes")
    if step.op == "LinearClassifier" and classes != 2:
        classes = _count(step, "intercepts")
    if (
        step.op == "SVMClassifier"
        and classes > 2
        and _count(step, "support_vectors")
        and not _count(step, "prob_a")
    ):
        classes = classes * (classes - 1) // 2  # a score for each pair
    return [AbstractValue((samples,)), AbstractValue((samples, classes))]


def _regress(step: Step) -> AbstractValue:
    return AbstractValue((_samples(step), step.attribute("n_targets") or step.attribute("targets") or 1))


def _zip_map(step: Step) -> AbstractValue:
    """A sequence of one map a row, which is cut between requests like a vector."""
    return AbstractValue((_samples(step),))


def _one_hot(step: Step) -> AbstractValue:
    return AbstractValue((*step.data(0).dims, _count(step, "cats_int64s", "cats_strings")))


def _extract_features(step: Step) -> AbstractValue:
    """With a vector to pick from, such as the class labels, the result is one row of all the picks."""
    *leading, features = step.data(0).dims
    step.across([features], "picks")
    indices = step.data(1)
    if indices.axis:
        step.across(indices.dims, "flattens")
    return AbstractValue((*(leading or [1]), product(indices.dims)))


def _join_features(step: Step) -> AbstractValue:
    samples = [(_samples(step, index),) for index in step.given()]
    check_same_rows(*samples)
    return AbstractValue((*samples[0], sum(step.attribute("inputdimensions"))))


def _normalise_strings(step: Step) -> AbstractValue:
    value = step.data(0)
    if step.attribute("stopwords"):
        step.across(value.dims, "drops stop words")
        return AbstractValue((*value.dims[:-1], fresh()))
    return AbstractValue(value.dims)


def _split_strings(step: Step) -> list[AbstractValue]:
    value = step.data(0)
    padding = _Padding(step.attribute("pad_value", b""))
    tokens = symbol(padding, Kind.PADDED if value.varies else Kind.FIXED)
    return [AbstractValue((*value.dims, tokens)), AbstractValue(value.dims)]


def _count_ngrams(step: Step) -> AbstractValue:
    *leading, tokens = step.data(0).dims
    padding = key_of(tokens)
    if not isinstance(padding, _Padding) or padding.token in step.attribute("pool_strings", [padding.token]):
        step.across([tokens], "counts")
    return AbstractValue((*leading, max(step.attribute("ngram_indexes")) + 1))


RULES = {
    **rule_for("Imputer Normalizer Scaler", _per_feature, ML),
    **rule_for("LinearClassifier SVMClassifier TreeEnsembleClassifier", _classify, ML),
    **rule_for("LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor", _regress, ML),
    **rule_for("ZipMap", _zip_map, ML),
    **rule_for("OneHotEncoder", _one_hot, ML),
    **rule_for("ArrayFeatureExtractor", _extract_features, ML),
    **rule_for("FeatureVectorizer", _join_features, ML),
    **rule_for("StringNormalizer", _normalise_strings),
    **rule_for("StringSplit", _split_strings),
    **rule_for("Tokenizer", _split_strings, MICROSOFT),
    **rule_for("TfIdfVectorizer", _count_ngrams),
}
