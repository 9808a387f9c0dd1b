"""Describes a tensor for the batching analysis: its shape, and where the batch is. Runs in a worker."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx

from opserve.batching.sizes import Kind, Mixing, Size, derive, has, key_of, per_row, symbol, varies

MAX_CONTENTS = 128  # elements; enough for shapes, pads, axes and the sizes of a Split

Shape: TypeAlias = tuple[Size, ...]
Span: TypeAlias = tuple[float, float]  # the least and the greatest value
Contents: TypeAlias = npt.NDArray[np.object_]  # of int, float, Formula and Real


@dataclass(frozen=True)
class Real:
    """A size cast to a float. It can be cast back, but arithmetic on it is not followed."""

    size: Size


class Positions(NamedTuple):
    """Indices of the form `row number * stride + offset`, where 0 <= offset < `below`."""

    stride: Size
    below: Size | None  # None: the offset may be anything


class Bounds(NamedTuple):
    """What a tensor with one padded axis holds at a row's own positions, and in the padding after them."""

    real: Span
    padded: Span


ROW_NUMBERS = Positions(1, 1)
LED_BY_ROW_NUMBERS = Positions(-1, 0)  # coordinates on the last axis, of which the first is the row number


@dataclass(eq=False, slots=True)
class AbstractValue:
    """A tensor that is either the same for every request, or has the batch on exactly one axis.

    In the second case, the part of it that belongs to a request is what that request computes alone.
    The exceptions are tensors that hold the batch size or row numbers, which may only steer other ops.
    """

    shape: Shape | None = None  # None: the rank is unknown
    contents: Contents | None = None
    positions: Positions | None = None
    rows_first: bool = False  # of unknown rank, with one row for each input row
    masked: bool = False  # a tokenizer's mask has been applied to it
    bounds: Bounds | None = None  # None: any finite numbers
    items: "tuple[AbstractValue, ...] | None" = None  # it is a sequence of these
    axis: int | None = field(init=False, default=None)  # the one that holds the batch
    leak: str | None = field(init=False, default=None)  # what it reveals about the batch
    varies: bool = field(init=False, default=False)  # between a request alone and merged

    def __post_init__(self) -> None:
        self.axis = 0 if self.rows_first else _batch_axis(self.shape or ())
        if self.positions and self.positions.stride != 0:
            self.leak = "a row's position in the batch"
        elif self.contents is not None:
            self.leak = _leak(self.contents)
        elif self.items and any(item.varies for item in self.items):
            self.leak = "a sequence of whole batches"
        self.varies = self.rows_first or bool(self.leak) or any(map(varies, self.shape or ()))

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise Mixing("has an input of unknown rank, which the batch axis cannot be followed through")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    def as_data(self) -> "AbstractValue":
        if self.leak:
            raise Mixing(f"turns {self.leak} into data")
        return self

    def same_shape(self) -> "AbstractValue":
        return AbstractValue(self.shape, rows_first=self.rows_first)

    def elements(self) -> Contents | None:
        """The contents of a small tensor, with a symbol for each element that is not known."""
        if self.contents is not None or not is_small(self.shape):
            return self.contents
        sizes: Any = self.shape
        return contents_of(symbol((self, i), Kind.NUMBER) for i in range(math.prod(sizes))).reshape(sizes)

    def rearranged(self, shape: Iterable[Size], move: Callable[[Any], Any]) -> "AbstractValue":
        """The same elements in another shape. `move` does to an array what the op does."""
        shape = tuple(shape)
        if self.contents is not None and is_small(shape):
            return AbstractValue(shape, np.asarray(move(self.contents), object), self.positions)
        if self.contents is not None or self.positions == LED_BY_ROW_NUMBERS:
            self.as_data()
        return AbstractValue(shape, positions=self.positions)


def is_small(shape: Shape | None) -> bool:
    sizes: Any = shape
    return shape is not None and all(type(s) is int for s in shape) and math.prod(sizes) <= MAX_CONTENTS


def contents_of(elements: Iterable[Any]) -> Contents:
    return np.fromiter(elements, object)


def known(contents: Any) -> AbstractValue:
    array = np.asarray(contents, object)
    return AbstractValue(array.shape, array if array.size <= MAX_CONTENTS else None)


def from_tensor(tensor: onnx.TensorProto) -> AbstractValue:
    shape = tuple(tensor.dims)
    if is_small(shape) and tensor.data_location != onnx.TensorProto.EXTERNAL:
        kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).kind
        if kind in "iubf":
            return known(onnx.numpy_helper.to_array(tensor).astype(object))
    return AbstractValue(shape)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: Shape = (1,) * rank
    for shape in shapes:
        result = tuple(map(_broadcast_sizes, result, (1,) * (rank - len(shape)) + shape))
    return result


def check_same_rows(*shapes: Shape) -> None:
    """For tensors that an op walks through side by side."""
    for sizes in zip(*shapes, strict=True):
        if len(set(sizes)) > 1 and any(has(size, Kind.ROWS) for size in sizes):
            raise Mixing("pairs the batch axis with an axis that does not hold the same rows")


def _broadcast_sizes(first: Size, second: Size) -> Size:
    if first == second or second == 1:
        return first
    if first == 1:
        return second
    check_same_rows((first,), (second,))
    for size, other in ((first, second), (second, first)):
        # A text that is too short would fail alone, or be spread, and yet fit beside a longer one.
        if has(size, Kind.PADDED) and isinstance(other, int):
            raise Mixing("pairs an axis that is padded to the batch's longest row with one of a fixed size")
        if _gives_way(other, size):
            return size
    return derive("broadcast", first, second)


def _gives_way(size: Size, other: Size) -> bool:
    """Whether broadcasting `size` against `other` can only give `other`, or fail."""
    match key_of(other), key_of(size):
        case ("broadcast", *sources), _ if size in sources:
            return True
        case _, ("minimum", *sources) if other in sources:
            return True
    return isinstance(other, int) and not varies(size)


def _batch_axis(shape: Shape) -> int | None:
    axes = [axis for axis, size in enumerate(shape) if has(size, Kind.ROWS)]
    if len(axes) > 1:
        raise Mixing("pairs every row with every other row")
    if not axes:
        return None
    if key_of(shape[axes[0]]) is None:
        per_row(shape[axes[0]])  # refuses sizes such as N+1
    return axes[0]


def _leak(contents: Contents) -> str | None:
    for element in contents.flat:
        size = element.size if isinstance(element, Real) else element
        if varies(size):
            return "the batch size" if has(size, Kind.ROWS) else "the length of the batch's longest row"
    return None
