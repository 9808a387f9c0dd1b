"""Decides from the graph whether requests may be stacked on the first axis. Runs in a worker.

Every tensor gets a symbolic shape in which the batch size is a symbol of its own (`sizes`, `values`),
and each op has a rule (`rules/`) that gives its outputs' shapes or says how it mixes rows. An op
without a rule, or a rule that lacks the shapes it needs, forbids merging. This is half of the batching
verdict: the worker also probes the model with real runs.
"""

import logging
from dataclasses import dataclass

import onnx

from opserve.batching.sizes import ROWS, Kind, Size, fresh, has, symbol
from opserve.batching.values import AbstractValue
from opserve.batching.walk import MixedRows, TooComplex, Walk

_log = logging.getLogger(__name__)
_MAX_NAMED_GUESSES = 4
_FIRST_IR_WITH_OVERRIDES = 4  # before it, every initializer had to be listed as an input


@dataclass(frozen=True)
class RowAnalysis:
    independent: bool
    reason: str  # a sentence
    node: str | None = None  # the one that forbids merging
    batched_inputs: frozenset[str] = frozenset()  # to stack; the others must be equal for requests to merge
    shared_outputs: frozenset[str] = frozenset()  # each request gets these whole, and its rows of the others


def analyse_rows(model: onnx.ModelProto) -> RowAnalysis:
    """Never raises, and reads no external data.

    Whatever the verdict, `batched_inputs` says which inputs to stack if merging is forced.
    """
    guesses = _guess_batched_inputs(model.graph)
    if not guesses:
        return RowAnalysis(False, "No input has a first axis of variable size to stack requests on.")
    try:
        walk = Walk(model)
        first = _verdict(model, walk, guesses[0])
        others = (_verdict(model, walk, guess) for guess in guesses[1:])
        return first if first.independent else next((v for v in others if _merges_something(v, model)), first)
    except TooComplex:
        reason = "Loops or functions are nested too deeply to follow the batch axis through them."
    except Exception:
        _log.debug("The row analysis failed", exc_info=True)
        reason = "The batch axis cannot be followed through this graph."
    return RowAnalysis(False, reason, batched_inputs=guesses[0])


def _guess_batched_inputs(graph: onnx.GraphProto) -> list[frozenset[str]]:
    """All inputs with a free first axis; then, as one may be a table, those that name that axis alike."""
    defaults = {tensor.name for tensor in graph.initializer}
    groups: dict[str, set[str]] = {}
    for port in graph.input:
        dims = port.type.tensor_type.shape.dim
        if port.name not in defaults and dims and not _is_fixed(dims[0]):
            groups.setdefault(dims[0].dim_param, set()).add(port.name)
    named = [frozenset(group) for group in groups.values()]
    if len(named) < 2:
        return named
    return [frozenset[str]().union(*named), *named[:_MAX_NAMED_GUESSES]]


def _merges_something(verdict: RowAnalysis, model: onnx.ModelProto) -> bool:
    return verdict.independent and len(verdict.shared_outputs) < len(model.graph.output)


def input_values(model: onnx.ModelProto, batched: frozenset[str]) -> dict[str, AbstractValue]:
    """A request may override an initializer that is also an input, so its contents count as unknown."""
    graph = model.graph
    constants = {t.name for t in graph.initializer} if model.ir_version < _FIRST_IR_WITH_OVERRIDES else set()
    return {p.name: _input(p, p.name in batched) for p in graph.input if p.name not in constants}


def _verdict(model: onnx.ModelProto, walk: Walk, batched: frozenset[str]) -> RowAnalysis:
    graph = model.graph
    outputs = walk.outputs(input_values(model, batched))
    results = dict(zip((port.name for port in graph.output), outputs, strict=True))
    shared = frozenset(name for name, r in results.items() if isinstance(r, AbstractValue) and not r.varies)
    for name, result in results.items():
        fault = result if isinstance(result, MixedRows) else _output_fault(graph, name, result)
        if fault:
            reason = fault.describe()
            return RowAnalysis(
                False, f"{reason[0].upper()}{reason[1:]}.", fault.node.name or None, batched, shared
            )
    return RowAnalysis(True, "Every node keeps the rows of a batch apart.", None, batched, shared)


def _is_fixed(dim: onnx.TensorShapeProto.Dimension) -> bool:
    return dim.HasField("dim_value") and dim.dim_value >= 0


def _input(port: onnx.ValueInfoProto, batched: bool) -> AbstractValue:
    if not port.type.tensor_type.HasField("shape"):
        return AbstractValue()
    sizes: list[Size] = [
        dim.dim_value
        if _is_fixed(dim)
        else symbol(dim.dim_param)
        if dim.dim_param.isidentifier()
        else fresh()
        for dim in port.type.tensor_type.shape.dim
    ]
    return AbstractValue((ROWS, *sizes[1:]) if batched else tuple(sizes))


def _output_fault(graph: onnx.GraphProto, name: str, value: AbstractValue) -> MixedRows | None:
    """Why the output cannot be cut into each request's rows, if it cannot."""
    if not value.varies or value.rows_first:
        return None
    if value.leak:
        problem = f"puts {value.leak} into output '{name}'"
    elif any(has(size, Kind.PADDED) for size in value.dims):
        problem = f"gives output '{name}' an axis that is padded to the batch's longest row"
    elif value.axis != 0:
        problem = f"leaves the batch on axis {value.axis} of output '{name}', not on the first"
    elif value.dims[0] != ROWS:
        problem = f"gives output '{name}' more than one row for each input row"
    else:
        return None
    return MixedRows(next(node for node in graph.node if name in node.output), problem)
