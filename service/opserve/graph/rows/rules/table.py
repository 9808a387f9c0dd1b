"""All rules, by op."""

import onnx

from opserve.graph.rows.rules import (
    along_axes,
    classical,
    control_flow,
    custom,
    elementwise,
    indexing,
    layers,
    products,
    reshaping,
    slicing,
    sources,
)
from opserve.graph.rows.step import MICROSOFT, OpKey, Rule

_FAMILIES = (
    along_axes,
    classical,
    control_flow,
    elementwise,
    indexing,
    layers,
    products,
    reshaping,
    slicing,
    sources,
)
_RULES: dict[OpKey, Rule] = {key: rule for family in _FAMILIES for key, rule in family.RULES.items()}

# Merged requests would share draws, or get other ones from a seed than they get alone.
RANDOM_OPS = {
    *(("", f"Random{name}") for name in ("Normal", "NormalLike", "Uniform", "UniformLike")),
    ("", "Bernoulli"),
    ("", "Multinomial"),
    (MICROSOFT, "Sampling"),
}

# These fill the padded positions again, so the mask must be applied anew before they are summed.
MASK_SPENDING_OPS = {"Attention", "Einsum", "FusedMatMul", "Gemm", "MatMul", "MultiHeadAttention"}


def rules_for(model: onnx.ModelProto) -> dict[OpKey, Rule]:
    return {**custom.declared_rules(model), **_RULES}
