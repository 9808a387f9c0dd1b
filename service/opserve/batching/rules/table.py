"""Collects the batching rules of every family into one table, by domain and op. Runs in a worker."""

import onnx

from opserve.batching.rules import (
    along_axes,
    classical,
    control_flow,
    custom,
    elementwise,
    indexing,
    layers,
    products,
    randomness,
    reshaping,
    resizing,
    sequences,
    slicing,
    sources,
)
from opserve.batching.step import OpKey, Rule

_FAMILIES = (
    along_axes,
    classical,
    control_flow,
    custom,
    elementwise,
    indexing,
    layers,
    products,
    randomness,
    reshaping,
    resizing,
    sequences,
    slicing,
    sources,
)
_RULES: dict[OpKey, Rule] = {key: rule for family in _FAMILIES for key, rule in family.RULES.items()}

# These fill the padded positions again, so the mask must be applied anew before they are summed.
MASK_SPENDING_OPS = {
    "Attention",
    "Einsum",
    "FusedMatMul",
    "Gemm",
    "Int8MatMul",
    "MatMul",
    "MatMulInteger",
    "MultiHeadAttention",
}


def rules_for(model: onnx.ModelProto) -> dict[OpKey, Rule]:
    return {**custom.declared_rules(model), **_RULES}
