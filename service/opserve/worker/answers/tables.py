"""Runs a model in a worker on rows of a table, whose other columns are the expected outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opserve.codecs.cells import read_cells
from opserve.codecs.fields import listed
from opserve.codecs.interface import Interface
from opserve.codecs.signature import Port
from opserve.codecs.tables import SUFFIX, RecordTable, as_columns, read_inputs
from opserve.codecs.values import Values
from opserve.errors import BadRequest

_DECIMAL = "."  # numbers may be text, as all that came from a CSV file are


class TableCase:
    def __init__(self, place: str, records: list[dict[str, Any]], interface: Interface) -> None:
        if interface.fields.find("error") is None:  # rows that `opserve score` could not answer
            records = [record for record in records if not record.get("error")] or records
        self._place, self._records, self._interface = place, records, interface
        self._table, self.rows = RecordTable(records, _DECIMAL), len(records)

    def inputs(self) -> Values:
        inputs, faults = read_inputs(self._table, self._interface.signature, self._interface.fields)
        for row, fault in sorted(faults.items()):
            raise BadRequest(fault.at(f"Row {row} (from 0) of {self._place}"))
        return inputs

    def paired(self, outputs: Values) -> tuple[Values, Values]:
        """The expected and the actual values, of the columns that `opserve score` would have added."""
        labels: dict[str, Sequence[Any]] = dict(self._interface.labels)
        arrays = {}
        for name, value in outputs.items():
            if isinstance(value, list) and value and isinstance(value[0], Mapping):
                labels[name], value = list(value[0]), np.array([list(row.values()) for row in value])
            if isinstance(value, np.ndarray) and value.shape[:1] == (self._table.rows,):
                arrays[name] = value
        others = set(self._table.names) - {*self._interface.fields.match(self._table.names).values()}
        columns, expected, actual = as_columns(arrays, labels), {}, {}
        for name, array in columns.items():
            if found := next((each for each in (name + SUFFIX, name) if each in others), None):
                expected[name], actual[name] = self._expected(found, array.dtype.kind), array
        if not actual:
            raise BadRequest(
                f"{self._place} has no column of expected answers; add one of {listed(columns)}."
            )
        return expected, actual

    def _expected(self, column: str, kind: str) -> Any:
        port = Port(column, {"O": "BYTES", "f": "FP64"}.get(kind, "INT64"), None)
        cells = [record.get(column) for record in self._records]
        array, faults = read_cells(cells, port, "" if kind == "O" else None, _DECIMAL)
        for row, fault in sorted(faults.items()):
            raise BadRequest(f"Row {row} (from 0) of {self._place}, column {column!r} {fault}")
        return array
