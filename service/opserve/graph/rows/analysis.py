"""The graph's half of the batching verdict: may requests be stacked on the first axis?"""

from dataclasses import dataclass

import onnx

_UNARY = {"Abs", "Cast", "Erf", "Exp", "Gelu", "Identity", "Log", "Neg", "Relu", "Sigmoid", "Sqrt", "Tanh"}


@dataclass(frozen=True)
class RowAnalysis:
    independent: bool
    reason: str
    node: str | None = None
    batched_inputs: frozenset[str] = frozenset()
    shared_outputs: frozenset[str] = frozenset()


def analyse_rows(model: onnx.ModelProto) -> RowAnalysis:
    weights = {tensor.name: len(tensor.dims) for tensor in model.graph.initializer}
    ranks = {
        port.name: len(dims)
        for port in model.graph.input
        if port.name not in weights and (dims := port.type.tensor_type.shape.dim) and dims[0].dim_value <= 0
    }
    batched = frozenset(ranks)
    if not batched:
        return RowAnalysis(False, "No input has a first axis of variable size.")
    for node in model.graph.node:
        rank = _rank_of_rows(node, ranks, weights)
        if rank is None:
            reason = f"Node '{node.name}' ({node.op_type}) is not known to keep rows apart."
            return RowAnalysis(False, reason, node.name, batched)
        ranks[node.output[0]] = rank
    shared = frozenset(port.name for port in model.graph.output if port.name not in ranks)
    return RowAnalysis(True, "Every node keeps rows apart.", None, batched, shared)


def _rank_of_rows(node: onnx.NodeProto, ranks: dict[str, int], weights: dict[str, int]) -> int | None:
    if node.domain or not node.input or node.input[0] not in ranks:
        return None
    rank, others = ranks[node.input[0]], node.input[1:]
    if node.op_type in ("Add", "Sub", "Mul", "Div"):
        return rank if all(ranks.get(o) == rank or weights.get(o, rank) < rank for o in others) else None
    if node.op_type == "MatMul":
        return rank if rank >= 2 and weights.get(others[0]) == 2 else None
    return rank if node.op_type in _UNARY else None
