"""Explains a refusal by finding inputs that have the batch on a later axis. Runs in a worker.

An LSTM's state of shape [2, N, H] is one. The node that fails says nothing of what to change.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

Layout: TypeAlias = dict[str, int]  # the axis that holds the batch, for each input that has one
FreeAxes: TypeAlias = Mapping[str, Mapping[int, str]]  # each input's axes of variable size, with their names

_MAX_TRIES = 4


def describe_other_axes(free: FreeAxes, batched: frozenset[str], works: Callable[[Layout], bool]) -> str:
    """A sentence, or nothing. `works` says if no node mixes rows when the batch is laid out like that."""
    names = {free[name][0] for name in batched} - {""}
    stated = _layout({name: axes for name, axes in free.items() if name not in batched}, names)
    guesses = itertools.islice(_guesses(free), _MAX_TRIES)
    layout = stated or next(filter(works, guesses), {})
    places = " and ".join(f"axis {axis} of input '{name}'" for name, axis in layout.items() if axis)
    if not places:
        return ""
    return (
        f"The batch {'is' if stated else 'seems to be'} on {places}, but requests can only be stacked on "
        "axis 0; export the model with the batch first."
    )


def _guesses(free: FreeAxes) -> Iterator[Layout]:
    later_names = dict.fromkeys(label for axes in free.values() for axis, label in axes.items() if axis)
    layouts = [
        {name: min(axes) for name, axes in free.items() if axes},
        *(_layout(free, {label}) for label in later_names if label),
        {name: 1 if 1 in axes else min(axes) for name, axes in free.items() if axes},
    ]
    return (new for i, new in enumerate(layouts) if any(new.values()) and new not in layouts[:i])


def _layout(free: FreeAxes, names: set[str]) -> Layout:
    return {name: axis for name, axes in free.items() for axis, label in axes.items() if label in names}
