"""Turns a table's columns into a model's inputs, and its outputs into columns.

It runs in the user's process, and in a worker for the checks of an upload.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from opserve.codecs.cells import ABSENT, Column, read_cells
from opserve.codecs.fields import Fields, listed
from opserve.codecs.signature import Port, Signature
from opserve.codecs.values import Array, Values
from opserve.errors import BadRequest

SUFFIX = "_predicted"  # of an output whose name a table has already


class Fault(NamedTuple):
    column: str | None
    text: str

    def at(self, place: str) -> str:
        return f"{place}, column {self.column!r} {self.text}" if self.column else f"{place}: {self.text}"

    def __str__(self) -> str:
        return f"Column {self.column!r} {self.text}" if self.column else self.text


class Table(Protocol):
    names: Sequence[str]
    rows: int

    def read(self, name: str, port: Port, fill: Any) -> Column: ...


class RecordTable:
    def __init__(self, records: Sequence[Mapping[str, Any]], decimal: str | None = None) -> None:
        self._records, self._decimal = records, decimal
        self.names: Sequence[str] = [
            n for n in {n: None for each in records for n in each} if isinstance(n, str)
        ]
        self.rows = len(records)

    def read(self, name: str, port: Port, fill: Any) -> Column:
        return read_cells([record.get(name, ABSENT) for record in self._records], port, fill, self._decimal)


def read_inputs(table: Table, signature: Signature, fields: Fields) -> tuple[Values, dict[int, Fault]]:
    """Raises for what is wrong with the whole table. Each faulty row gets its first fault."""
    matched, inputs, faults = fields.match(table.names), {}, dict[int, Fault]()
    for port in signature.inputs:
        own, columns = fields.own_field(port.name), fields.columns_of(port.name)
        is_matrix = bool(columns) and (bool(matched.keys() & columns) or not matched.keys() & own)
        wanted = columns if is_matrix else own
        if port.optional and not any(field in matched or fields.fills[field] is not None for field in wanted):
            continue
        if (is_matrix or port.kind != "tensor") and (fault := fields.fault(port.name)):
            raise BadRequest(fault, code="invalid_inputs")
        arrays = []
        for field in wanted:
            name, fill = matched.get(field), fields.fills[field]
            if name is not None:
                array, found = table.read(name, port, fill)
            elif fill is not None:
                array, found = read_cells([fill] * table.rows, port, fill)
            elif table.rows or table.names:
                remedy = fields.remedy_for_absent(field, port.name, set(table.names) - {*matched.values()})
                if not matched and remedy.startswith("add it"):
                    remedy = "in a file, the first line must name the columns."
                message = f"There is no column {fields.names[field]!r} among {listed(table.names)}; {remedy}"
                raise BadRequest(message, code="invalid_inputs")
            else:
                array, found = np.zeros(0), {}
            if is_matrix and array.ndim > 1:
                raise BadRequest(f"Column {name!r} holds lists; give it single values.", code="invalid_shape")
            faults = {row: Fault(name or fields.names[field], text) for row, text in found.items()} | faults
            arrays.append(array)
        inputs[port.name] = np.stack(arrays, axis=1) if is_matrix else arrays[0]
    return inputs, faults


def as_columns(
    outputs: Mapping[str, Array], labels: Mapping[str, Sequence[Any]], taken: Collection[str] = ()
) -> dict[str, Array]:
    """An output with several values in a row has a column for each, which ends in its label or position."""
    columns: dict[str, Array] = {}
    for output, array in outputs.items():
        matrix = array.reshape(len(array), int(np.prod(array.shape[1:])))
        if matrix.dtype.kind in "fV" and matrix.dtype.itemsize == 2:  # few libraries have such columns
            matrix = matrix.astype(np.float32)
        width, known = matrix.shape[1], labels.get(output, ())
        ends = [f"_{end}" for end in (known if len(known) == width else range(width))]
        for position, end in enumerate([""] if width == 1 else ends):
            columns[free_name(output + end, {*taken, *columns})] = np.ascontiguousarray(matrix[:, position])
    return columns


def free_name(name: str, taken: Collection[str], suffix: str = SUFFIX) -> str:
    while name in taken:
        name += suffix
    return name
