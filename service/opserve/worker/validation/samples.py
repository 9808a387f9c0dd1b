"""Makes up input for a worker's trial runs and probes, from a signature or by varying an example."""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve.codecs.signature import Port, Signature
from opserve.codecs.values import Array, Shape, Values
from opserve_ops.datatypes import DATATYPES

MAX_ELEMENTS = 1 << 26
DEFAULT_LENGTH = 8
_IMAGE_SIDE = 64
_WORDS = (
    "the quick brown fox",
    "hello",
    "a b c",
    "jumps over the lazy dog and runs home",
    "1",
    "good morning",
)
_MASK = re.compile(r"mask", re.I)
_SEGMENTS = re.compile(r"type|segment", re.I)  # of tokens: 0 or 1

# By input, and by position in its flattened row, the values that the model knows.
Categories = Mapping[str, Mapping[int, list[Any]]]


class Unsuitable(Exception):
    """No input can be made up for the model."""


class Sampler:
    def __init__(self, signature: Signature, batched: frozenset[str], categories: Categories) -> None:
        self._ports = [port for port in signature.inputs if not port.optional or port.name in batched]
        self._batched = batched
        self._categories = categories
        self._row_names = {p.shape[0] for p in self._ports if p.shape and p.name in batched} - {None}
        self._random = np.random.default_rng(0)

    def make_up(self, rows: int = 1, scale: float = 1, length: int = DEFAULT_LENGTH) -> Values:
        """A scale of 0 gives the input least likely to do harm: ones, and false."""
        return {port.name: self._value(port, rows, scale, length) for port in self._ports}

    def fresh_rows(self, base: Values, rows: int, scale: float, length: int = DEFAULT_LENGTH) -> Values:
        """`base` with its batched inputs made up anew."""
        made = self.make_up(rows, scale, length)
        return base | {name: made[name] for name in self._batched}

    def vary(self, example: Values, scale: float) -> Values:
        """The example's rows in reverse, with other floats. Anything else may be an id or a category."""
        varied = {name: example[name][::-1].copy() for name in self._batched}
        for name, array in varied.items():
            if array.dtype.kind in "fV" and not _MASK.search(name):
                varied[name] = (array * scale * self._random.uniform(0.5, 1.5, array.shape)).astype(
                    array.dtype
                )
        return example | varied

    def _value(self, port: Port, rows: int, scale: float, length: int) -> Any:
        if port.datatype not in DATATYPES:
            raise Unsuitable(f"input {port.name!r} has the type {port.datatype}")
        if port.kind in ("map", "sequence_of_maps"):
            entry = {"a" if port.key_datatype == "BYTES" else 0: self._fill(port, (), scale).item()}
            return entry if port.kind == "map" else [entry]
        array = self._fill(port, self._shape(port, rows, length), scale)
        for position, values in self._categories.get(port.name, {}).items() if array.size else ():
            self._choose(array.reshape(len(array) if array.ndim else 1, -1), position, values)
        return [array] if port.kind == "sequence" else array

    def _choose(self, table: Array, position: int, values: list[Any]) -> None:
        chosen = [values[index] for index in self._random.integers(len(values), size=len(table))]
        # The model may cast the column first, from a type that cannot hold these.
        with contextlib.suppress(ValueError, OverflowError):
            if table.dtype.hasobject:
                chosen = [value.decode() if isinstance(value, bytes) else str(value) for value in chosen]
            table[:, position % table.shape[1]] = chosen

    def _shape(self, port: Port, rows: int, length: int) -> Shape:
        declared = (None,) if port.shape is None else port.shape
        free = _IMAGE_SIDE if len(declared) == 4 else length if len(declared) < 4 else 2
        shape = tuple(
            size if isinstance(size, int) else rows if axis == 0 or size in self._row_names else free
            for axis, size in enumerate(declared)
        )
        if math.prod(shape) > MAX_ELEMENTS:
            raise Unsuitable(f"input {port.name!r} has the shape {list(shape)}, which is too large")
        return shape

    def _fill(self, port: Port, shape: Shape, scale: float) -> Array:
        dtype, random = DATATYPES[port.datatype].numpy, self._random
        if dtype.hasobject:
            return np.array(_WORDS, object)[random.integers(len(_WORDS), size=math.prod(shape))].reshape(
                shape
            )
        if _MASK.search(port.name):
            return np.ones(shape, dtype)
        if not scale:
            return np.full(shape, dtype.kind != "b", dtype)
        if dtype.kind in "fV":
            return np.asarray(random.standard_normal(shape, np.float32) * scale, dtype)
        highest = 1 if dtype.kind == "b" or _SEGMENTS.search(port.name) else max(1, int(scale))
        return np.asarray(random.integers(0, highest + 1, shape, np.int8), dtype)
