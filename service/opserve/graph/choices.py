"""Knows the values that string attributes may have, which ONNX states only in prose.

The runtime takes some unknown values for another, such as any `post_transform` for PROBIT. Runs in a worker
or the user's process.
"""

from onnx import NodeProto

from opserve.graph.problems import GraphError, show

_OF_ANY_OP = {
    ("ai.onnx.ml", "post_transform"): "NONE SOFTMAX LOGISTIC SOFTMAX_ZERO PROBIT",
    ("ai.onnx.ml", "kernel_type"): "LINEAR POLY RBF SIGMOID",
    ("ai.onnx.ml", "aggregate_function"): "AVERAGE SUM MIN MAX",
    ("ai.onnx.ml", "nodes_modes"): "BRANCH_LEQ BRANCH_LT BRANCH_GTE BRANCH_GT BRANCH_EQ BRANCH_NEQ LEAF",
    ("ai.onnx.ml", "norm"): "MAX L1 L2",
    ("ai.onnx.ml", "cast_to"): "TO_FLOAT TO_STRING TO_INT64",
    ("ai.onnx.ml", "map_form"): "DENSE SPARSE",
    ("", "auto_pad"): "NOTSET SAME_UPPER SAME_LOWER VALID",
    ("", "case_change_action"): "LOWER UPPER NONE",
    ("", "nearest_mode"): "round_prefer_floor round_prefer_ceil floor ceil",
    ("", "keep_aspect_ratio_policy"): "stretch not_larger not_smaller",
    ("", "padding_mode"): "zeros border reflection",
    ("", "approximate"): "none tanh",
}
_OF_ONE_OP = {
    ("BitShift", "direction"): "LEFT RIGHT",
    **dict.fromkeys([(op, "direction") for op in ("GRU", "LSTM", "RNN")], "forward reverse bidirectional"),
    **dict.fromkeys([(op, "reduction") for op in ("ScatterElements", "ScatterND")], "none add mul max min"),
    ("DepthToSpace", "mode"): "DCR CRD",
    ("Pad", "mode"): "constant reflect edge wrap",
    ("Resize", "mode"): "nearest linear cubic",
    ("TfIdfVectorizer", "mode"): "TF IDF TFIDF",
}


def choices_for(domain: str, op: str, attribute: str) -> list[str]:
    """Empty if any string will do."""
    own = "" if domain else _OF_ONE_OP.get((op, attribute), "")
    return (own or _OF_ANY_OP.get((domain, attribute), "")).split()


def check_choices(domain: str, node: NodeProto) -> None:
    for attribute in node.attribute:
        if allowed := choices_for(domain, node.op_type, attribute.name):
            given = {text.decode(errors="replace") for text in (attribute.s, *attribute.strings) if text}
            for wrong in sorted(given - {*allowed}):
                raise GraphError(
                    "bad_attribute",
                    f"Attribute {attribute.name!r} of {node.op_type} cannot be {show(wrong)}: "
                    f"use one of {', '.join(allowed)}.",
                )
