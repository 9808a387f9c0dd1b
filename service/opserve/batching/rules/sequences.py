"""Batching rules for sequences of a known length. They run in a worker.

Exporters write Python's lists in this way, such as the result of PyTorch's `unbind`.
"""

from collections.abc import Iterable

from opserve.batching.rules.slicing import joined_shape
from opserve.batching.sizes import Mixing, Size, varies
from opserve.batching.step import Step, replaced, rule_for
from opserve.batching.values import MAX_CONTENTS, AbstractValue, known

_MAX_ITEMS = 8 * MAX_CONTENTS


def _sequence(items: Iterable[AbstractValue]) -> AbstractValue:
    return AbstractValue(items=tuple(items))


def _items(step: Step) -> list[AbstractValue]:
    items = step.raw(0).items
    if items is None or len(items) > _MAX_ITEMS:
        raise Mixing("reads a sequence whose length is not known until it runs")
    return list(items)


def _position(step: Step, index: int, otherwise: int) -> int:
    position = step.number(index, otherwise)
    if not isinstance(position, int):
        raise Mixing("takes a position in a sequence that is not known until it runs")
    return position


def _insert(step: Step) -> AbstractValue:
    items = _items(step)
    items.insert(_position(step, 2, len(items)), step.raw(1))
    return _sequence(items)


def _erase(step: Step) -> AbstractValue:
    items = _items(step)
    del items[_position(step, 1, -1)]
    return _sequence(items)


def _split(step: Step) -> AbstractValue:
    shape = step.data(0).dims
    axis = step.axis(len(shape), 0)
    length = shape[axis]
    step.across([length], "splits")
    sizes: list[Size] = step.numbers(1) or [1]
    if any(map(varies, sizes)):
        raise Mixing("splits at a place that depends on the batch")
    if not step.has(1) or step.raw(1).shape == ():
        [part] = sizes
        if not isinstance(length, int) or not isinstance(part, int) or length > part * _MAX_ITEMS:
            raise Mixing("makes a sequence whose length is not known until it runs")
        sizes = [min(part, length - start) for start in range(0, length, part)]
    if step.has(1) or step.attribute("keepdims", 1):
        return _sequence(AbstractValue(replaced(shape, axis, size)) for size in sizes)
    return _sequence(AbstractValue(replaced(shape, axis)) for _ in sizes)


def _join(step: Step) -> AbstractValue:
    items = [item.as_data() for item in _items(step)]
    stacks = step.attribute("new_axis", 0)
    axis = step.axis(items[0].rank + stacks, 0)
    if stacks:
        items = [AbstractValue((*item.dims[:axis], 1, *item.dims[axis:])) for item in items]
    return AbstractValue(joined_shape(step, items, axis))


RULES = {
    **rule_for("SequenceConstruct SequenceEmpty", lambda step: _sequence(map(step.raw, step.given()))),
    **rule_for("SequenceInsert", _insert),
    **rule_for("SequenceErase", _erase),
    **rule_for("SequenceAt", lambda step: _items(step)[_position(step, 1, 0)]),
    **rule_for("SequenceLength", lambda step: known(len(_items(step)))),
    **rule_for("SplitToSequence", _split),
    **rule_for("ConcatFromSequence", _join),
}
