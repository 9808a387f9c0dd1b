"""Batching rules for ops that make a tensor from attributes, shapes or sizes. They run in a worker."""

from typing import Any

import numpy as np

from opserve.batching.sizes import (
    ROWS,
    Kind,
    Mixing,
    Size,
    as_number,
    derive,
    floor_divide,
    has,
    is_nonnegative,
    product,
    varies,
)
from opserve.batching.step import MICROSOFT, Step, rule_for
from opserve.batching.values import (
    MAX_CONTENTS,
    ROW_NUMBERS,
    AbstractValue,
    Positions,
    Real,
    contents_of,
    from_tensor,
    is_small,
    known,
)


def _constant(step: Step) -> AbstractValue:
    [name] = step.attributes
    value = step.attribute(name)
    if name == "value":
        return from_tensor(value)
    if name == "sparse_value":
        return AbstractValue(tuple(value.dims))
    return AbstractValue(np.shape(value)) if "string" in name else known(value)


def _shape(step: Step) -> AbstractValue:
    sizes = step.raw(0).dims[step.attribute("start", 0) : step.attribute("end")]
    return known(contents_of(map(as_number, sizes)))


def _size(step: Step) -> AbstractValue:
    return known(product(map(as_number, step.raw(0).dims)))


def _constant_of_shape(step: Step) -> AbstractValue:
    shape = tuple(step.numbers(0) or ())
    fill = from_tensor(step.attribute("value")).contents if "value" in step.attributes else np.zeros(1)
    return (
        known(np.full(shape, fill.item(), object))
        if fill is not None and is_small(shape)
        else AbstractValue(shape)
    )


def _range(step: Step) -> AbstractValue:
    start, limit, delta = (_as_size(step.number(index, 1)) for index in range(3))
    if (start, limit, delta) == (0, ROWS, 1):
        return AbstractValue((ROWS,), positions=ROW_NUMBERS)
    if varies(start) or varies(delta) or has(limit, Kind.ROWS):
        raise Mixing("counts from, by or up to a number that depends on the batch")
    if isinstance(start, int) and isinstance(limit, int) and isinstance(delta, int):
        steps = range(start, limit, delta)
        followed = isinstance(step.number(0), int) and len(steps) <= MAX_CONTENTS
        return known(contents_of(steps)) if followed else AbstractValue((len(steps),))
    whole = not isinstance(start, float) and not isinstance(limit, float)
    if whole and delta == 1 and is_nonnegative(limit - start):
        return AbstractValue(
            (limit - start,), positions=Positions(0, limit) if is_nonnegative(start) else None
        )
    return AbstractValue((derive("range", start, limit, delta),))


def _identity_matrix(step: Step) -> AbstractValue:
    shape = step.raw(0).dims
    step.across((size for size in shape if has(size, Kind.ROWS)), "draws a diagonal")
    return AbstractValue(shape)


def _window(step: Step) -> AbstractValue:
    step.fixed(0)
    return AbstractValue((step.number(0),))


def _mel_weights(step: Step) -> AbstractValue:
    step.fixed(0)
    step.fixed(1)
    return AbstractValue((floor_divide(step.number(1), 2) + 1, step.number(0)))


def _as_size(number: Size | Real | float) -> Any:
    if isinstance(number, Real):
        return number.size
    return int(number) if isinstance(number, float) and number.is_integer() else number


RULES = {
    **rule_for("Constant", _constant),
    **rule_for("Shape", _shape),
    **rule_for("Size", _size),
    **rule_for("ConstantOfShape", _constant_of_shape),
    **rule_for("Range", _range),
    **rule_for("Range", _range, MICROSOFT),
    **rule_for("EyeLike", _identity_matrix),
    **rule_for("BlackmanWindow HammingWindow HannWindow", _window),
    **rule_for("MelWeightMatrix", _mel_weights),
}
