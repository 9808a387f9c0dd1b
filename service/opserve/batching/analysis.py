"""Decides from the graph whether requests may be stacked on the first axis. Runs in a worker.

Every tensor gets a symbolic shape in which the batch size is a symbol of its own (`sizes`, `values`),
and each op has a rule (`rules/`) that gives its outputs' shapes or says how it mixes rows. An op
without a rule, or a rule that lacks the shapes it needs, forbids merging. This is half of the batching
verdict: the worker also probes the model with real runs.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import onnx

from opserve.batching.other_axes import FreeAxes, Layout, describe_other_axes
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
    free = _free_axes(model.graph)
    guesses = _guess_batched_inputs(free)
    try:
        walk = Walk(model)
        verdict = _best_verdict(model, walk, guesses)
        if verdict.independent:
            return verdict
        hint = describe_other_axes(free, verdict.batched_inputs, partial(_mixes_nothing, model))
        return replace(verdict, reason=f"{verdict.reason} {hint}".rstrip())
    except TooComplex:
        reason = "Loops or functions are nested too deeply to follow the batch axis through them."
    except Exception:
        _log.debug("The row analysis failed", exc_info=True)
        reason = "The batch axis cannot be followed through this graph."
    return RowAnalysis(False, reason, batched_inputs=guesses[0] if guesses else frozenset())


def _best_verdict(model: onnx.ModelProto, walk: Walk, guesses: list[frozenset[str]]) -> RowAnalysis:
    if not guesses:
        return RowAnalysis(False, "No input has a first axis of variable size to stack requests on.")
    first = _verdict(model, walk, guesses[0])
    others = (_verdict(model, walk, guess) for guess in guesses[1:])
    return first if first.independent else next((v for v in others if _merges_something(v, model)), first)


def _mixes_nothing(model: onnx.ModelProto, layout: Layout) -> bool:
    try:
        outputs = Walk(model).outputs(input_values(model, layout))
    except TooComplex:
        return False
    return all(isinstance(output, AbstractValue) and not output.leak for output in outputs)


def _free_axes(graph: onnx.GraphProto) -> FreeAxes:
    defaults = {tensor.name for tensor in graph.initializer}
    shapes = {port.name: port.type.tensor_type.shape.dim for port in graph.input if port.name not in defaults}
    return {
        name: {axis: dim.dim_param for axis, dim in enumerate(dims) if not _is_fixed(dim)}
        for name, dims in shapes.items()
    }


def _guess_batched_inputs(free: FreeAxes) -> list[frozenset[str]]:
    """All inputs with a free first axis; then, as one may be a table, those that name that axis alike."""
    groups: dict[str, set[str]] = {}
    for name, axes in free.items():
        if 0 in axes:
            groups.setdefault(axes[0], set()).add(name)
    named = [frozenset(group) for group in groups.values()]
    if len(named) < 2:
        return named
    return [frozenset[str]().union(*named), *named[:_MAX_NAMED_GUESSES]]


def _merges_something(verdict: RowAnalysis, model: onnx.ModelProto) -> bool:
    return verdict.independent and len(verdict.shared_outputs) < len(model.graph.output)


def input_values(model: onnx.ModelProto, batch_axes: Mapping[str, int]) -> dict[str, AbstractValue]:
    """A request may override an initializer that is also an input, so its contents count as unknown."""
    graph = model.graph
    constants = {t.name for t in graph.initializer} if model.ir_version < _FIRST_IR_WITH_OVERRIDES else set()
    return {p.name: _input(p, batch_axes.get(p.name)) for p in graph.input if p.name not in constants}


def _verdict(model: onnx.ModelProto, walk: Walk, batched: frozenset[str]) -> RowAnalysis:
    graph = model.graph
    outputs = walk.outputs(input_values(model, dict.fromkeys(batched, 0)))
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


def _input(port: onnx.ValueInfoProto, batch_axis: int | None) -> AbstractValue:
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
    return AbstractValue(tuple(ROWS if axis == batch_axis else size for axis, size in enumerate(sizes)))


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
