"""Makes a batching rule for each custom op from its declared shapes and `rowwise`. Runs in a worker."""

import json
from collections.abc import Sequence
from functools import partial

import onnx

from opserve.batching.masks import MASK, can_be_masked
from opserve.batching.sizes import ROWS, Kind, Mixing, Size, fresh, has
from opserve.batching.step import OpKey, Rule, Step, rule_for
from opserve.batching.values import AbstractValue
from opserve_ops import registry
from opserve_ops.declarations import OPSERVE_DOMAIN, Declaration, Dimension, Shape, TensorInfo
from opserve_ops.kernels import read_kernels

# Declared sizes may be sums over the batch size. Two trial sizes show which of them follow it.
_TRIAL_ROWS = (3, 5)


def declared_rules(model: onnx.ModelProto) -> dict[OpKey, Rule]:
    return {key: partial(_declared, op) for key, op in registry.declarations(read_kernels(model)).items()}


def _declared(op: Declaration, step: Step) -> list[AbstractValue]:
    inputs = [step.data(index) if step.has(index) else None for index in range(step.input_count)]
    rows = _common_rows(op, step, [value for value in inputs if value and value.varies])
    sizes = {size for value in inputs if value for size in value.shape or () if not isinstance(size, int)}
    names: dict[Size, str] = {size: f"size{number}" for number, size in enumerate(sizes)}
    trials = [
        _infer(op, step, inputs, {**names, rows: count} if rows else {**names}) for count in _TRIAL_ROWS
    ]
    named: dict[Dimension, Size] = {name: size for size, name in names.items()}
    return [_output(rows, shapes, named) for shapes in zip(*trials, strict=True)]


def _common_rows(op: Declaration, step: Step, varying: Sequence[AbstractValue]) -> Size | None:
    if not varying:
        return None
    if not op.rowwise:
        raise Mixing("is not declared as rowwise")
    firsts = {ROWS if value.rows_first else value.dims[0] for value in varying}
    for value in varying:
        step.across((value.shape or ())[1:], "may compute", maskable=can_be_masked(varying))
    rows = firsts.pop()
    if firsts or not has(rows, Kind.ROWS):
        raise Mixing("has inputs whose first axes do not hold the same rows")
    return rows


def _infer(
    op: Declaration, step: Step, inputs: Sequence[AbstractValue | None], names: dict[Size, int | str]
) -> list[Shape | None]:
    def shape_of(value: AbstractValue) -> Shape | None:
        if value.shape is None:
            return None
        return tuple(size if isinstance(size, int) else names[size] for size in value.shape)

    infos = [TensorInfo(None, shape_of(value)) if value else None for value in inputs]
    return [info.shape for info in op.infer(infos, {name: step.attribute(name) for name in step.attributes})]


def _output(rows: Size | None, trials: Sequence[Shape | None], named: dict[Dimension, Size]) -> AbstractValue:
    first, second = trials
    if first is None or second is None:
        if rows not in (None, ROWS):
            raise Mixing("does not declare its output's shape")
        return AbstractValue(rows_first=rows is not None)
    sizes = [size if isinstance(size, int) else named.get(size) or fresh() for size in first]
    if rows is None:
        return AbstractValue(tuple(sizes))
    if (*first[:1], *second[:1]) not in (_TRIAL_ROWS, (None, None)) or first[1:] != second[1:]:
        raise Mixing("declares an output that does not have one row for each input row")
    return AbstractValue((rows, *sizes[1:]))


def _tokenize(step: Step) -> list[AbstractValue]:
    """Not rowwise as it stands, but it is once a later node has summed the padding away under the mask."""
    [texts] = step.data(0).dims
    step.aligned([1], texts)
    padding = json.loads(step.attribute("tokenizer")).get("padding") or {}
    if step.varies and padding.get("direction") == "Left":
        raise Mixing("pads on the left, so a token's position depends on the batch's longest row")
    shape = (texts, fresh(Kind.PADDED if step.varies else Kind.FIXED))
    return [AbstractValue(shape), AbstractValue(shape, masked=True, bounds=MASK), AbstractValue(shape)]


RULES = rule_for("Tokenize", _tokenize, OPSERVE_DOMAIN)
