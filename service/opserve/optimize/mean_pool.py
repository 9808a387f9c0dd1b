"""Replaces a masked mean over tokens, and any normalisation after it, with MeanPool. Runs in a worker."""

from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from opserve.optimize.editor import Editor, attribute_of, other_input
from opserve_ops.declarations import OPSERVE_DOMAIN

_LEAST_COUNT, _LEAST_LENGTH = 1e-9, 1e-12  # MeanPool's own floors
_MASK_TYPES = ("int64", "int32", "bool", "float32")


class _Pooling(NamedTuple):
    mean: NodeProto
    tokens: str
    weights: str  # the mask, as it multiplies the tokens
    mask: str
    least_count: float


def rewrite(editor: Editor) -> bool:
    found = [pooling for node in editor.nodes("Div") if (pooling := _match(editor, node))]
    fitting = [pooling for pooling in found if _fits(editor, pooling)]
    for pooling in fitting:
        last = _normalization(editor, pooling.mean.output[0]) or pooling.mean
        inputs, normalize = [pooling.tokens, pooling.mask], int(last is not pooling.mean)
        pool = helper.make_node("MeanPool", inputs, last.output, last.name, domain=OPSERVE_DOMAIN)
        pool.attribute.append(helper.make_attribute("normalize", normalize))
        editor.replace(last, pool)
    return bool(fitting)


def _match(editor: Editor, mean: NodeProto) -> _Pooling | None:
    """Without a floor under the count, a row with no tokens gives NaN where MeanPool gives zeros."""
    total, (counted, least) = _sum_over_tokens(editor, mean.input[0]), _floor(editor, mean.input[1])
    count = _sum_over_tokens(editor, _source(editor, counted))
    product = total and editor.maker(total.input[0], "Mul")
    if not (total and product and count and least) or attribute_of(total, "keepdims", 1):
        return None
    mask = _source(editor, count.input[0])
    weights = next((name for name in product.input if _source(editor, name) == mask), None)
    return _Pooling(mean, other_input(product, weights), weights, mask, least) if weights else None


def _fits(editor: Editor, pooling: _Pooling) -> bool:
    names = (pooling.tokens, pooling.weights, pooling.mask, pooling.mean.output[0])
    tokens, weights, mask, mean = map(next(editor.observe(names)).__getitem__, names)
    # Under a count of whole tokens, any floor up to 1 gives the same.
    has_same_floor = np.isclose(pooling.least_count, _LEAST_COUNT, atol=0) or mask.dtype.kind != "f"
    return bool(
        (tokens.ndim, tokens.dtype) == (3, np.float32)
        and mask.dtype.name in _MASK_TYPES
        and mask.shape == tokens.shape[:2] == weights.shape[:2]
        and weights.ndim == 3
        and mean.shape == tokens.shape[::2]
        and has_same_floor
        and 0 < pooling.least_count <= 1
    )


def _sum_over_tokens(editor: Editor, tensor: str) -> NodeProto | None:
    node = editor.maker(tensor, "ReduceSum")
    return node if node and editor.operand(node, 1, "axes") == [1] else None


def _source(editor: Editor, tensor: str) -> str:
    """The tensor before it was cast to floats and given an axis for the width."""
    while node := editor.maker(tensor, "Cast", "Expand", "Unsqueeze"):
        if attribute_of(node, "to", TensorProto.FLOAT) != TensorProto.FLOAT:
            break
        tensor = node.input[0]
    return tensor


def _floor(editor: Editor, tensor: str) -> tuple[str, float | None]:
    """What the tensor was before it was kept from falling below a number, and that number."""
    node = editor.maker(_source(editor, tensor), "Clip", "Max")
    if node is None or editor.operand(node, 2, "max", np.inf) not in (np.inf, np.finfo(np.float32).max):
        return tensor, None
    least = np.ravel(editor.operand(node, 1, "min"))
    return node.input[0], least[0] if least.size == 1 else None


def _normalization(editor: Editor, mean: str) -> NodeProto | None:
    for node in editor.readers(mean, "Div"):
        floored, least = _floor(editor, node.input[1])
        length = editor.maker(floored, "ReduceL2")
        if (
            length
            and least
            and node.input[0] == length.input[0] == mean
            and editor.operand(length, 1, "axes") in ([1], [-1])
            and attribute_of(length, "keepdims", 1)
            and np.isclose(least, _LEAST_LENGTH, atol=0)
        ):
            return node
    return None
