"""Scores a data frame or a list of records, and gives back the same kind. Runs in the user's process."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from opserve.client.scoring import Scorer, joined
from opserve.client.values import without_loss
from opserve.codecs.cells import Column, read_cells
from opserve.codecs.fields import listed
from opserve.codecs.signature import Port
from opserve.codecs.tables import RecordTable, Table, as_columns, free_name
from opserve.codecs.values import Array, Values
from opserve.errors import BadRequest
from opserve_ops.datatypes import DATATYPES


class FrameTable:
    def __init__(
        self, names: Sequence[str], rows: int, column: Callable[[str], Any], decimal: str | None = None
    ) -> None:
        """`column` gives a series of any library. `decimal` is as for `read_cells`."""
        self.names, self.rows, self._column, self._decimal = names, rows, column, decimal

    def read(self, name: str, port: Port, fill: Any) -> Column:
        series = nw.from_native(self._column(name), series_only=True)
        is_in_matrix = (
            port.datatype != "BYTES" and port.shape is not None and port.shape[1:] not in ((), (1,))
        )
        if is_in_matrix and series.dtype in (nw.Categorical, nw.Enum):
            message = f"Column {name!r} is categorical, and LightGBM takes the codes of training; send those."
            raise BadRequest(message, code="invalid_tensor")
        nulls = series.is_null().to_numpy()
        if (array := self._read_at_once(series, nulls, port, fill)) is not None:
            return array, {}
        cells = [None if is_null else cell for cell, is_null in zip(series.to_list(), nulls, strict=True)]
        return read_cells(cells, port, fill, self._decimal)

    def _read_at_once(self, series: nw.Series[Any], nulls: Array, port: Port, fill: Any) -> Array | None:
        """None unless every cell clearly fits."""
        if port.datatype not in DATATYPES:
            return None
        dtype, present = DATATYPES[port.datatype].numpy, series.drop_nulls() if nulls.any() else series
        if dtype.hasobject:
            values = present.to_numpy()
        else:
            if self._decimal == ".":
                with contextlib.suppress(ValueError):
                    present = present.cast(nw.Int64 if dtype.kind in "iu" else nw.Float64)
            if not (present.dtype.is_integer() or present.dtype.is_float() or present.dtype == nw.Boolean):
                return None
            values = present.to_numpy()
            if values.dtype.kind == "f" and fill is not None and np.isnan(values).any():
                return None
        converted = without_loss(values, dtype)
        if converted is None or len(converted) == len(nulls):
            return converted
        filler, faults = read_cells([None], port, fill)
        if faults or filler.ndim > 1:
            return None
        whole = np.empty(len(nulls), dtype)
        whole[nulls], whole[~nulls] = filler[0], converted
        return whole


def score_table(scorer: Scorer, table: Any) -> Any:
    if isinstance(table, list | tuple) and all(isinstance(record, Mapping) for record in table):
        return _score_records(scorer, table)
    try:
        frame = nw.from_native(table, eager_only=True)
    except TypeError:
        raise BadRequest(
            f"A {type(table).__name__} is no table; give a pandas, Polars or Arrow one that is in memory, "
            "or a list of dicts."
        ) from None
    except nw.exceptions.DuplicateError:
        raise BadRequest("The table has two columns of one name; rename one.") from None
    names = [str(name) for name in frame.columns]  # pandas allows numbers
    given = {name: frame.get_column(own).to_native() for name, own in zip(names, frame.columns, strict=True)}
    if (index := nw.maybe_get_index(frame)) is not None:  # a field may be a level of pandas' index
        given = {
            str(level): index.get_level_values(level).to_series() for level in index.names if level
        } | given
    view = FrameTable(list(given), len(frame), given.__getitem__)
    columns = as_columns(_outputs(scorer, view, "Row"), scorer.labels, names)
    backend = frame.implementation
    added = [
        nw.new_series(
            name, *((array.tolist(), nw.String) if array.dtype.hasobject else (array,)), backend=backend
        )
        for name, array in columns.items()
    ]
    return frame.with_columns(*added).to_native()


def _score_records(scorer: Scorer, records: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    table, scored = RecordTable(records), [dict(record) for record in records]
    ports = {port.name: port for port in scorer.signature.outputs}
    for output, array in _outputs(scorer, table, "Record").items():
        port, name = ports[output], free_name(output, table.names)
        values = (array.ravel() if port.shape and port.shape[1:] == (1,) else array).tolist()
        if port.kind != "tensor":
            values = [dict(zip(scorer.labels[output], row, strict=True)) for row in array.tolist()]
        for record, value in zip(scored, values, strict=True):
            record[name] = value
    return scored


def _outputs(scorer: Scorer, table: Table, noun: str) -> Values:
    if filled := scorer.fields.only_filled(table.names) if table.rows else []:
        warnings.warn(
            f"The table has no {listed(filled)}, so every row takes the fill setting.", stacklevel=4
        )
    answers = []
    for chunk in scorer.chunks([(None, table, {})]):
        if chunk.faults:
            row = min(chunk.faults)
            raise BadRequest(chunk.faults[row].at(f"{noun} {row}"), code="invalid_tensor")
        answers.append(chunk.outputs)
    return joined(answers) or scorer.no_outputs()
