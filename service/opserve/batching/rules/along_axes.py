"""Batching rules for ops that reduce, scan, sort or normalise along some axes. They run in a worker.

Such an op keeps rows apart if none of those axes holds the batch.
"""

from collections.abc import Callable, Collection

from opserve.batching import masks
from opserve.batching.sizes import Formula, Kind, Mixing, Size, fresh, has, pads_only_at_end, product, varies
from opserve.batching.step import MICROSOFT, Step, axis_in, replaced, rule_for
from opserve.batching.values import AbstractValue, Positions, Shape, broadcast, check_same_rows, known

_IGNORES_PADDING: dict[str, Callable[[AbstractValue], bool]] = {
    **dict.fromkeys(
        ("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare"), lambda value: masks.adds_nothing([value])
    ),
    "ReduceLogSumExp": masks.has_no_share,
    "ReduceMax": masks.never_largest,
    "ReduceMin": masks.never_smallest,
}


def _reduced(step: Step, shape: Shape, axes: Collection[int]) -> Shape:
    maskable = step.op in _IGNORES_PADDING and _IGNORES_PADDING[step.op](step.data(0))
    step.across((shape[axis] for axis in axes), "reduces", maskable=maskable)
    if step.attribute("keepdims", 1):
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _reduce(step: Step) -> AbstractValue:
    shape = step.data(0).dims
    everything = () if step.attribute("noop_with_empty_axes", 0) else range(len(shape))
    return AbstractValue(_reduced(step, shape, step.axes(1, len(shape)) or everything))


def _reduce_product(step: Step) -> AbstractValue:
    """Exporters multiply parts of a shape with it."""
    value = step.raw(0)
    if value.contents is None or value.rank != 1 or step.attribute("noop_with_empty_axes", 0):
        return _reduce(step)
    if not all(isinstance(size, int | Formula) for size in value.contents):
        return _reduce(step)
    total = product(value.contents)
    return known([total] if step.attribute("keepdims", 1) else total)


def _arg_extreme(step: Step) -> AbstractValue:
    shape = step.data(0).dims
    axis = step.axis(len(shape), 0)
    return AbstractValue(_reduced(step, shape, [axis]), positions=Positions(0, shape[axis]))


def _softmax(step: Step) -> AbstractValue:
    shape = step.data(0).dims
    # Before opset 13 it flattened everything from its axis on.
    flattens = step.attribute("opset", step.opset) < 13
    axis = step.axis(len(shape), 1 if flattens and step.op != "QLinearSoftmax" else -1)
    sizes = shape[axis:] if flattens else [shape[axis]]
    step.across(sizes, "normalises", maskable=masks.has_no_share(step.data(0)))
    weighs_padding = step.op == "Softmax" and any(has(size, Kind.PADDED) for size in sizes)
    return AbstractValue(shape, bounds=masks.SHARES if weighs_padding else None)


def _accumulate(step: Step) -> AbstractValue:
    shape = step.data(0).dims
    size = shape[axis_in(len(shape), step.number(1))]
    if not pads_only_at_end(size) or step.attribute("reverse", 0):  # going forwards, padding comes last
        step.across([size], "accumulates")
    return AbstractValue(shape)


def _top_k(step: Step) -> list[AbstractValue]:
    shape = step.data(0).dims
    axis = step.axis(len(shape), -1)
    step.across([shape[axis]], "sorts")
    count = step.number(1, step.attribute("k"))
    if varies(count):
        raise Mixing("keeps a number of values that depends on the batch")
    return [AbstractValue(replaced(shape, axis, count))] * 2


def _triangle(step: Step) -> AbstractValue:
    shape = step.data(0).dims
    step.across((size for size in shape[-2:] if has(size, Kind.ROWS)), "cuts a triangle")
    return AbstractValue(shape)


def _square_matrices(step: Step) -> AbstractValue:
    shape = step.data(0).dims
    step.across(shape[-2:], "computes")
    return AbstractValue(shape[:-2] if step.op == "Det" else shape)


def _normalise_from_axis(step: Step) -> list[AbstractValue]:
    shape = step.data(0).dims
    axis = step.axis(len(shape), -1)
    step.across(shape[axis:], "normalises")
    scaled = broadcast(shape, *(step.fixed(index).dims for index in step.given()[1:]))
    statistics = AbstractValue((*shape[:axis], *(1 for _ in shape[axis:])))
    return [AbstractValue(scaled), statistics, statistics]


def _skip_and_normalise(step: Step) -> list[AbstractValue]:
    total = AbstractValue(broadcast(step.data(0).dims, step.data(1).dims))
    step.across(total.dims[-1:], "normalises")
    statistics = AbstractValue((*total.dims[:-1], 1))
    return [total, statistics, statistics, total]


def _normalise_each_sample(step: Step) -> AbstractValue:
    shape = step.data(0).dims
    step.across(shape[1:], "normalises")
    return AbstractValue(shape)


def _normalise_each_channel(step: Step) -> AbstractValue:
    shape = step.data(0).dims
    step.across(shape[2:], "normalises")
    _per_channel(step, shape[1])
    return AbstractValue(shape)


def _batch_normalise(step: Step) -> list[AbstractValue]:
    shape = step.data(0).dims
    if not step.attribute("spatial", 1):
        step.across(shape[1:], "normalises")
    if step.attribute("training_mode", 0) or step.output_count > 1:
        step.across(replaced(shape, 1), "normalises")
    channels = shape[1] if len(shape) > 1 else 1
    _per_channel(step, channels)
    return [AbstractValue(shape), AbstractValue((channels,)), AbstractValue((channels,))]


def _per_channel(step: Step, channels: Size) -> None:
    """Exporters write a layer normalisation by folding the rows into the channels, with parameters to fit."""
    parameters = range(1, step.input_count)
    if has(channels, Kind.ROWS) and all(step.data(index).axis is not None for index in parameters):
        step.aligned(parameters, channels)
    else:
        step.across([channels], "normalises")
        for index in parameters:
            step.fixed(index)


def _loss(step: Step) -> list[AbstractValue]:
    scores = step.data(0).dims
    targets = replaced(scores, 1)
    step.across(scores[1:2] if step.attribute("reduction") == b"none" else scores, "reduces")
    check_same_rows(targets, step.data(1).dims)
    loss = targets if step.attribute("reduction") == b"none" else ()
    return [AbstractValue(loss), AbstractValue(scores)]


def _normalise_along(step: Step) -> AbstractValue:
    shape = step.data(0).dims
    axes = [step.attribute("axis", -1)] if step.op == "LpNormalization" else step.attribute("axes", (0, 2, 3))
    step.across((shape[axis] for axis in axes), "normalises")
    return AbstractValue(shape)


def _reverse_sequence(step: Step) -> AbstractValue:
    shape = step.data(0).dims
    step.across([shape[step.attribute("time_axis", 0)]], "reverses")
    step.aligned([1], shape[step.attribute("batch_axis", 1)])
    return AbstractValue(shape)


def _fourier(step: Step) -> AbstractValue:
    shape = step.data(0).dims
    if step.op == "STFT":
        step.across(shape[1:], "transforms")
        return AbstractValue((shape[0], fresh(), fresh(), 2))
    axis = axis_in(len(shape), step.number(2, step.attribute("axis", 1 if step.opset < 20 else -2)))
    step.across((shape[axis], shape[-1]), "transforms")
    return AbstractValue((*replaced(shape, axis, fresh())[:-1], fresh()))


RULES = {
    **rule_for(" ".join(_IGNORES_PADDING), _reduce),
    **rule_for("ReduceLogSum ReduceMean", _reduce),
    **rule_for("ReduceProd", _reduce_product),
    **rule_for("ArgMax ArgMin", _arg_extreme),
    **rule_for("Hardmax LogSoftmax Softmax", _softmax),
    **rule_for("QLinearSoftmax", _softmax, MICROSOFT),
    **rule_for("CumProd CumSum", _accumulate),
    **rule_for("TopK", _top_k),
    **rule_for("Trilu", _triangle),
    **rule_for("Trilu", _triangle, MICROSOFT),
    **rule_for("Det", _square_matrices),
    **rule_for("Inverse", _square_matrices, MICROSOFT),
    **rule_for("LayerNormalization RMSNormalization SimplifiedLayerNormalization", _normalise_from_axis),
    **rule_for("SkipLayerNormalization SkipSimplifiedLayerNormalization", _skip_and_normalise, MICROSOFT),
    **rule_for("GroupNormalization LRN", _normalise_each_sample),
    **rule_for("InstanceNormalization", _normalise_each_channel),
    **rule_for("BatchNormalization", _batch_normalise),
    **rule_for("LpNormalization MeanVarianceNormalization", _normalise_along),
    **rule_for("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", _loss),
    **rule_for("ReverseSequence", _reverse_sequence),
    **rule_for("DFT STFT", _fourier),
}
