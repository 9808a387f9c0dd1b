"""Batching rules for If, Loop and Scan. They run in a worker.

All rows must take the same path, and the bodies must keep them apart.
"""

from collections.abc import Callable, Sequence

from opserve.batching.sizes import ROWS, Mixing, Size, fresh, varies
from opserve.batching.step import Step, axis_in, replaced, rule_for
from opserve.batching.values import AbstractValue


def _steering(value: AbstractValue) -> None:
    if value.varies:
        raise Mixing("decides what to run from a value that depends on the batch")


def _if(step: Step) -> list[AbstractValue]:
    condition = step.raw(0)
    _steering(condition)
    branches = [step.attribute("else_branch"), step.attribute("then_branch")]
    if condition.contents is not None and isinstance(taken := condition.contents.item(), int):
        return step.run_graph(branches[bool(taken)], [])
    return [_either(*pair) for pair in zip(*(step.run_graph(branch, []) for branch in branches), strict=True)]


def _either(first: AbstractValue, second: AbstractValue) -> AbstractValue:
    """What is known of a value that is one of two. It is `first` itself if that already covers `second`."""
    if first is second or (first.leak and _same_contents(first, second)):
        return first
    first, second = first.as_data(), second.as_data()
    if first.shape is None or second.shape is None or first.rank != second.rank:
        if all(_has_rows_first(value) for value in (first, second)):
            return first if first.rows_first else AbstractValue(rows_first=True)
        if not first.varies and not second.varies:
            return first if first.shape is None and first.items is None else AbstractValue()
    if any(a != b and (varies(a) or varies(b)) for a, b in zip(first.dims, second.dims, strict=True)):
        raise Mixing("gives results that hold the batch in different ways")
    shape = tuple(a if a == b else fresh() for a, b in zip(first.dims, second.dims, strict=True))
    bounds = first.bounds if first.bounds == second.bounds else None
    return AbstractValue(shape, masked=first.masked and second.masked, bounds=bounds)


def _same_contents(first: AbstractValue, second: AbstractValue) -> bool:
    return (
        first.contents is not None
        and second.contents is not None
        and first.contents.tolist() == second.contents.tolist()
    )


def _has_rows_first(value: AbstractValue) -> bool:
    return value.rows_first or (
        value.shape is not None and value.shape[:1] == (ROWS,) and not any(map(varies, value.shape[1:]))
    )


def _iterate(
    initial: Sequence[AbstractValue], body: Callable[[list[AbstractValue]], list[AbstractValue]]
) -> list[AbstractValue]:
    """Forgets whatever the body changes about the state, until what is left holds in every iteration.

    Returns the final state, followed by the body's other results in any one iteration.
    """
    state = list(initial)
    forgotten: set[tuple[int, int]] = set()  # the axes of the state whose size changes
    while True:
        results = body(state)
        widened = [
            _widen(old, new, index, forgotten)
            for index, (old, new) in enumerate(zip(state, results, strict=False))
        ]
        if all(old is new for old, new in zip(state, widened, strict=True)):
            return [*map(_either, initial, results), *results[len(state) :]]
        state = widened


def _widen(
    old: AbstractValue, new: AbstractValue, index: int, forgotten: set[tuple[int, int]]
) -> AbstractValue:
    joined = _either(old, new)
    if joined is old or joined.shape is None:
        return joined
    changed = {(index, axis) for axis, size in enumerate(old.dims) if size != joined.dims[axis]}
    same_padding = (old.masked, old.bounds) == (joined.masked, joined.bounds)
    if changed <= forgotten and same_padding and old.contents is None and old.positions is None:
        return old
    forgotten |= changed
    return joined


def _loop(step: Step) -> list[AbstractValue]:
    for index in filter(step.has, (0, 1)):
        _steering(step.raw(index))

    def body(state: list[AbstractValue]) -> list[AbstractValue]:
        condition, *results = step.run_graph(
            step.attribute("body"), [AbstractValue(()), AbstractValue(), *state]
        )
        _steering(condition)
        return results

    initial = [step.raw(index) for index in range(2, step.input_count)]
    results = _iterate(initial, body)
    iterations = fresh()
    return [*results[: len(initial)], *(_stacked(value, 0, iterations) for value in results[len(initial) :])]


def _scan(step: Step) -> list[AbstractValue]:
    if step.opset < 9:
        raise Mixing("is not known to keep rows apart")
    carried = step.input_count - step.attribute("num_scan_inputs")
    shapes = [step.data(index).dims for index in range(carried, step.input_count)]
    given_axes = step.attribute("scan_input_axes", [0] * len(shapes))
    axes = [axis_in(len(shape), axis) for shape, axis in zip(shapes, given_axes, strict=True)]
    lengths = [shape[axis] for shape, axis in zip(shapes, axes, strict=True)]
    step.across(lengths, "scans")
    slices = [AbstractValue(replaced(shape, axis)) for shape, axis in zip(shapes, axes, strict=True)]
    initial = [step.raw(index) for index in range(carried)]
    results = _iterate(initial, lambda state: step.run_graph(step.attribute("body"), [*state, *slices]))
    output_axes = step.attribute("scan_output_axes", [0] * (len(results) - carried))
    stacked = (_stacked(v, axis, lengths[0]) for v, axis in zip(results[carried:], output_axes, strict=True))
    return [*results[:carried], *stacked]


def _stacked(value: AbstractValue, axis: int, count: Size) -> AbstractValue:
    if value.shape is None and not value.varies:
        return AbstractValue()
    shape = value.as_data().dims
    axis = axis_in(len(shape) + 1, axis)
    return AbstractValue((*shape[:axis], count, *shape[axis:]))


RULES = {**rule_for("If", _if), **rule_for("Loop", _loop), **rule_for("Scan", _scan)}
