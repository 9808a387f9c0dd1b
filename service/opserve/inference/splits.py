"""Cuts a request that is too large for one run into parts, and joins their outputs, in the server."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from opserve.codecs._compiled import size_in_bytes
from opserve.codecs.values import Allocate, Array, Values, empty_array
from opserve.inference.request import Request
from opserve.ipc.merging import Verdict, cut_inputs, length_class

TOKEN_BYTES = 8  # what a token counts for in a request's size, since it is tokens that take the time
_TOKENS_A_RUN = 8  # about what one more run costs
_PADDING_SHARE = 0.03
_MIXED = object()  # in the key of a request whose texts differ in length


class Split:
    """Each part's outputs go to their place as they come, so that no long copy is left for the end."""

    def __init__(self, verdict: Verdict, rows: int, allocate: Allocate, max_output_bytes: int) -> None:
        self.parts: list[Request] = []
        self.outputs: Values = {}
        self.rows_given = self.rows_answered = self.output_bytes = 0
        self.is_too_large = False
        self.last_turn = 0.0
        self._verdict = verdict
        self._rows = rows
        self._allocate = allocate
        self._max_output_bytes = max_output_bytes

    def cut(self, whole: Request, rows: int, is_strict: bool) -> Request:
        start, self.rows_given = self.rows_given, min(self._rows, self.rows_given + rows)
        part = Request()
        part.wants_profile = whole.wants_profile and not start
        part.whole, part.outputs, part.length, part.first_row = whole, whole.outputs, whole.length, start
        part.inputs = self._inputs(whole, start, self.rows_given)
        part.key, part.rows = whole.key, self.rows_given - start
        part.size = whole.size * part.rows // self._rows
        self.parts.append(part)
        return part

    def place_for(self, part: Request, name: str, array: Array) -> Array | None:
        """Where this output of a part belongs, if it has the shape of the others and the whole may fit."""
        if name in self._verdict.shared_outputs or array.shape[:1] != (part.rows,):
            return None
        if name not in self.outputs:
            if array.nbytes // part.rows * self._rows > self._max_output_bytes:
                self.is_too_large = True
                return None
            self.outputs[name] = empty_array((self._rows, *array.shape[1:]), array.dtype, self._allocate)
        place: Array = self.outputs[name][part.first_row : part.first_row + part.rows]
        return place if place.shape == array.shape else None

    def join(self, part: Request, outputs: Values) -> bool:
        """False if the shape of an output depends on which rows it was given, or if it is too large."""
        self.rows_answered += part.rows
        self.output_bytes += size_in_bytes(outputs)
        self.is_too_large |= self.output_bytes > self._max_output_bytes
        return not self.is_too_large and all(self._join(part, name, outputs[name]) for name in part.outputs)

    def whole_outputs(self) -> Values:
        return self.outputs

    def _inputs(self, whole: Request, start: int, stop: int) -> Values:
        return cut_inputs(self._verdict, whole.inputs, start, stop, 0)

    def _join(self, part: Request, name: str, value: Any) -> bool:
        if name in self._verdict.shared_outputs:
            self.outputs[name] = value
        elif not isinstance(value, np.ndarray):
            if name not in self.outputs:
                self.outputs[name] = [None] * self._rows
            self.outputs[name][part.first_row : part.first_row + part.rows] = value
        elif (place := self.place_for(part, name, value)) is not None:
            place[...] = value  # NumPy skips this if the value is there already
        else:
            return False
        return True


class TextSplit(Split):
    """Takes the texts from the longest to the shortest, and ends a part where padding would cost more."""

    def __init__(
        self, verdict: Verdict, counts: list[int], allocate: Allocate, max_output_bytes: int
    ) -> None:
        super().__init__(verdict, len(counts), allocate, max_output_bytes)
        self._order = np.argsort(np.negative(counts), kind="stable")
        self._counts: list[int] = sorted(counts, reverse=True)

    def cut(self, whole: Request, rows: int, is_strict: bool) -> Request:
        """`rows` is for texts of the request's mean length, unless it `is_strict`."""
        start, longest = self.rows_given, max(1, self._counts[self.rows_given])
        if not is_strict:
            rows = max(1, rows * whole.size // (self._rows * TOKEN_BYTES * longest))
        taken = padding = 0
        for count in self._counts[start : start + rows]:
            padding += longest - count
            if padding > _TOKENS_A_RUN + _PADDING_SHARE * taken * longest and taken:
                break
            taken += 1
        part = super().cut(whole, taken, is_strict)
        part.size = taken * longest * TOKEN_BYTES
        return part

    def whole_outputs(self) -> Values:
        places = np.argsort(self._order)
        return {
            name: value if name in self._verdict.shared_outputs else _in_order(value, places)
            for name, value in self.outputs.items()
        }

    def _inputs(self, whole: Request, start: int, stop: int) -> Values:
        return whole.inputs | {
            name: whole.inputs[name][self._order[start:stop]] for name in self._verdict.batched_inputs
        }


def _in_order(value: Any, places: Array) -> Any:
    return value[places] if isinstance(value, np.ndarray) else [value[place] for place in places]


def text_key(request: Request) -> Hashable:
    """Texts are merged only with others of about as many tokens."""
    assert request.tokens
    counts = request.tokens.counts
    if len(counts) != request.rows or not counts:
        return request.key, 0
    longest = length_class(max(counts))
    return request.key, longest if length_class(min(counts)) == longest else _MIXED


def has_mixed_lengths(request: Request) -> bool:
    return isinstance(request.key, tuple) and request.key[-1] is _MIXED


def new_split(request: Request, verdict: Verdict, allocate: Allocate, max_output_bytes: int) -> Split:
    if request.tokens and has_mixed_lengths(request):
        return TextSplit(verdict, request.tokens.counts, allocate, max_output_bytes)
    return Split(verdict, request.rows, allocate, max_output_bytes)
