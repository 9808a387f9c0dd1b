"""Knows the output shapes of the `ai.onnx.ml` ops, and the sizes that their attributes must have.

ONNX infers few of these shapes. The runtime reads a list that is too long from its start, and ignores or
repeats one that is too short, so the answers are wrong without an error. Runs in a worker or the user's
process.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from onnx import NodeProto, helper, numpy_helper

from opserve.codecs.signature import Dimension
from opserve.graph.problems import GraphError, count
from opserve.graph.value_types import shape_of
from opserve.graph.values import Value

Shape = tuple[Dimension, ...] | None


class _Node:
    def __init__(self, node: NodeProto, inputs: Sequence[Value | None], checks_attributes: bool) -> None:
        self._checks_attributes = checks_attributes
        self.op = node.op_type
        self.inputs = [value or Value("") for value in inputs]
        self.shape = shape_of(self.inputs[0].type)
        self._attributes = {attribute.name: attribute for attribute in node.attribute}

    def get(self, name: str, default: Any = ()) -> Any:
        return helper.get_attribute_value(self._attributes[name]) if name in self._attributes else default

    def length(self, prefix: str) -> tuple[str, int]:
        """The name and length of a list, which may have several spellings, one for each type of item."""
        for name, found in self._attributes.items():
            if name.startswith(prefix):
                items = len(found.floats) + len(found.ints) + len(found.strings)
                return name, math.prod(found.t.dims) if found.HasField("t") else items
        return prefix, 0

    @property
    def rows(self) -> Dimension:
        """The runtime takes a vector for one row."""
        return None if not self.shape else 1 if len(self.shape) == 1 else self.shape[0]

    @property
    def features(self) -> int | None:
        size = self.shape and self.shape[min(1, len(self.shape) - 1)]
        return size if isinstance(size, int) else None

    def expect(self, prefix: str, *lengths: int | None, because: str) -> None:
        """A length of None is one that is not known."""
        name, length = self.length(prefix)
        if None not in lengths and length not in lengths:
            wanted = " or ".join(map(str, dict.fromkeys(lengths)))
            self.refuse(f"has {count(length, 'value')} in {name}, but {wanted} were expected, {because}")

    def expect_per_feature(self, name: str, number: int, noun: str) -> None:
        because = f"one for each of {number} {noun} and the {self.features} features of {self.inputs[0]}"
        self.expect(name, None if self.features is None else number * self.features, because=because)

    def expect_one_or_each(self, name: str) -> None:
        self.expect(
            name, 1, self.features, because=f"one for all features of {self.inputs[0]} or one for each"
        )

    def expect_matrix(self) -> None:
        if self.shape and len(self.shape) > 2:
            message = f"{self.op} takes rows of features, but is given {self.inputs[0]}: flatten it first."
            raise GraphError("shape_mismatch", message)

    def refuse(self, fault: str) -> None:
        if self._checks_attributes:
            raise GraphError("attribute_size", f"{self.op} {fault}: make the attribute and the input agree.")


def classical_shapes(node: NodeProto, inputs: Sequence[Value | None], checks_attributes: bool) -> list[Shape]:
    """The shapes of the first outputs, None where ONNX's own will do. Raises GraphError for a wrong size."""
    rule = _RULES.get(node.op_type)
    return rule(_Node(node, inputs, checks_attributes)) if rule and inputs else []


def _scaler(node: _Node) -> list[Shape]:
    node.expect_one_or_each("scale")
    node.expect("offset", node.length("scale")[1], because="as many as in scale")
    return [node.shape]


def _imputer(node: _Node) -> list[Shape]:
    node.expect_one_or_each("imputed_value_")
    return [node.shape]


def _normalizer(node: _Node) -> list[Shape]:
    node.expect_matrix()
    return [node.shape]


def _linear_regressor(node: _Node) -> list[Shape]:
    targets = node.get("targets", 1)
    node.expect_matrix()
    node.expect_per_feature("coefficients", targets, "targets")
    node.expect("intercepts", 0, targets, because="none or one for each target")
    return [(node.rows, targets)]


def _linear_classifier(node: _Node) -> list[Shape]:
    classes, scores = node.length("classlabels_")[1], node.length("intercepts")[1]
    # Two classes may share one score.
    node.expect("intercepts", 1 if classes == 2 else classes, classes, because="one for each class")
    node.expect_per_feature("coefficients", scores, "classes" if scores > 1 else "score")
    return [(node.rows,), (node.rows, classes)]


def _svm_regressor(node: _Node) -> list[Shape]:
    node.expect_matrix()
    if vectors := node.get("n_supports", 0):
        node.expect_per_feature("support_vectors", vectors, "vectors")
        node.expect("coefficients", vectors, because="one for each support vector")
    else:
        node.expect_per_feature("coefficients", 1, "target")
    return [(node.rows, 1)]


def _svm_classifier(node: _Node) -> list[Shape]:
    classes, vectors = node.length("classlabels_")[1], sum(node.get("vectors_per_class"))
    pairs = classes * (classes - 1) // 2
    node.expect_matrix()
    if not vectors:
        node.expect_per_feature("coefficients", classes, "classes")
        return [(node.rows,), (node.rows, classes)]
    node.expect("vectors_per_class", classes, because="one for each class")
    node.expect_per_feature("support_vectors", vectors, "vectors")
    node.expect("coefficients", (classes - 1) * vectors, because="one for each vector and each other class")
    node.expect("rho", pairs, because="one for each pair of classes")
    for name in ("prob_a", "prob_b"):
        node.expect(name, 0, pairs, because="none or one for each pair of classes")
    scores = classes if classes <= 2 or node.length("prob_a")[1] else pairs
    return [(node.rows,), (node.rows, scores)]


def _check_trees(node: _Node) -> None:
    ids, modes = node.get("nodes_featureids"), node.get("nodes_modes")
    if node.features is None or max(ids, default=0) < node.features:
        return
    if isinstance(modes, list):  # the older ops list their leaves too, whose ids mean nothing
        ids = [feature for feature, mode in zip(ids, modes, strict=False) if mode != b"LEAF"]
    if (last := max(ids, default=0)) >= node.features:
        has = f"{node.inputs[0]} has only features 0 to {node.features - 1}"
        node.refuse(f"reads feature {last} in nodes_featureids, but {has}")


def _tree_regressor(node: _Node) -> list[Shape]:
    _check_trees(node)
    return [(node.rows, node.get("n_targets", None))]


def _tree_classifier(node: _Node) -> list[Shape]:
    _check_trees(node)
    return [(node.rows,), (node.rows, node.length("classlabels_")[1])]


def _extractor(node: _Node) -> list[Shape]:
    if not node.shape:
        return []
    chosen, width = node.inputs[-1], node.shape[-1]
    if chosen.data is not None and isinstance(width, int):
        for index in numpy_helper.to_array(chosen.data).flat:
            if not 0 <= index < width:
                has = f"{node.inputs[0]} has only columns 0 to {width - 1}"
                raise GraphError("shape_mismatch", f"{node.op} reads column {index}, but {has}: correct it.")
    return [(*(node.shape[:-1] or (1,)), _product(shape_of(chosen.type)))]


def _vectorizer(node: _Node) -> list[Shape]:
    widths = node.get("inputdimensions")
    node.expect("inputdimensions", len(node.inputs), because="one for each input")
    for value, width in zip(node.inputs, widths, strict=False):
        shape = shape_of(value.type)
        if (found := _product(shape and (shape[1:] or shape))) not in (None, width):
            node.refuse(
                f"has {width} in inputdimensions for {value}, which has {count(found or 0, 'feature')}"
            )
    return [(node.rows, sum(widths))]


def _zip_map(node: _Node) -> list[Shape]:
    node.expect("classlabels_", node.features, because=f"one for each column of {node.inputs[0]}")
    return []


def _label_encoder(node: _Node) -> list[Shape]:
    node.expect("values_", node.length("keys_")[1], because="one for each key")
    return [node.shape]


def _category_mapper(node: _Node) -> list[Shape]:
    node.expect("cats_int64s", node.length("cats_strings")[1], because="one for each of cats_strings")
    return [node.shape]


def _dict_vectorizer(node: _Node) -> list[Shape]:
    return [(1, node.length("string_vocabulary")[1] or node.length("int64_vocabulary")[1])]


def _cast_map(node: _Node) -> list[Shape]:
    return [(1, node.get("max_map", 1) if node.get("map_form") == b"SPARSE" else None)]


def _product(shape: Shape) -> int | None:
    sizes = [size for size in shape or () if isinstance(size, int)]
    return math.prod(sizes) if shape is not None and len(sizes) == len(shape) else None


# ONNX itself infers the shapes of Binarizer and OneHotEncoder, and they have no list that must fit.
_RULES: dict[str, Callable[[_Node], list[Shape]]] = {
    "ArrayFeatureExtractor": _extractor,
    "CastMap": _cast_map,
    "CategoryMapper": _category_mapper,
    "DictVectorizer": _dict_vectorizer,
    "FeatureVectorizer": _vectorizer,
    "Imputer": _imputer,
    "LabelEncoder": _label_encoder,
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": _linear_regressor,
    "Normalizer": _normalizer,
    "SVMClassifier": _svm_classifier,
    "SVMRegressor": _svm_regressor,
    "Scaler": _scaler,
    "TreeEnsemble": _tree_regressor,
    "TreeEnsembleClassifier": _tree_classifier,
    "TreeEnsembleRegressor": _tree_regressor,
    "ZipMap": _zip_map,
}
