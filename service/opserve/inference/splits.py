"""Cuts a request that is too large for one run into parts, and joins their outputs, in the server."""

from typing import Any

import numpy as np

from opserve.codecs._compiled import size_in_bytes
from opserve.codecs.values import Allocate, Array, Values, empty_array
from opserve.inference.request import Request
from opserve.ipc.merging import Verdict, cut_inputs


class Split:
    """Each part's outputs go to their place as they come, so that no long copy is left for the end."""

    def __init__(self, verdict: Verdict, rows: int, allocate: Allocate, max_output_bytes: int) -> None:
        self.parts: list[Request] = []
        self.outputs: Values = {}
        self.rows_given = self.rows_answered = self.output_bytes = 0
        self.is_too_large = False
        self._verdict = verdict
        self._rows = rows
        self._allocate = allocate
        self._max_output_bytes = max_output_bytes

    def cut(self, whole: Request, rows: int) -> Request:
        start, self.rows_given = self.rows_given, min(self._rows, self.rows_given + rows)
        part = Request()
        part.wants_profile = whole.wants_profile and not start
        part.whole, part.outputs, part.length, part.first_row = whole, whole.outputs, whole.length, start
        part.inputs = cut_inputs(self._verdict, whole.inputs, start, self.rows_given, 0)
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
