"""Writes the input's own columns, and after them the added ones, in each format."""

import contextlib
import csv
import json
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from opserve.client.tables.blocks import Line
from opserve.errors import BadRequest

Write = Callable[[Any, pa.Table], None]  # takes a block's `own` rows, and the columns to add

_FORMULA = r"^(\s*[-+=@]|[\t\r])"
_NUMBER = r"^[-+][0-9]+(\.[0-9]+)?$"  # a label such as -1 is harmless


@contextlib.contextmanager
def csv_writer(file: IO[bytes], own: pa.Schema, added: pa.Schema, delimiter: str = ",") -> Iterator[Write]:
    def quoted(rows: Any) -> bytes:
        lines: list[str] = []
        # Only with its default ending of two characters does the library quote a cell that has either.
        csv.writer(SimpleNamespace(write=lines.append), delimiter=delimiter).writerows(rows)
        return "".join(line[:-2] + "\n" for line in lines).encode()

    def write(rows: Any, more: pa.Table) -> None:
        table = _as_arrow(rows, own)
        columns = [*map(_printable, table.columns), *map(_defused, more.columns)]
        # Arrow quotes all text or none, and a cell should get quotes only if it needs them.
        options = pa.csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style="none")
        try:
            pa.csv.write_csv(pa.table(columns, [""] * len(columns)), text := pa.BufferOutputStream(), options)
            file.write(text.getvalue())
        except pa.ArrowInvalid:
            file.write(
                quoted(zip(*(column.cast(pa.string()).to_pylist() for column in columns), strict=True))
            )

    file.write(quoted([own.names + _defused(pa.array(added.names, pa.string())).to_pylist()]))
    yield write


@contextlib.contextmanager
def parquet_writer(file: IO[bytes], own: pa.Schema, added: pa.Schema) -> Iterator[Write]:
    _check_names(own)
    schema = pa.schema([*own, *added], own.metadata)  # which holds pandas' index
    with pa.parquet.ParquetWriter(file, schema) as writer:
        yield lambda rows, more: writer.write_table(
            pa.table([*_as_arrow(rows, own).columns, *more.columns], schema=schema)
        )


@contextlib.contextmanager
def json_lines_writer(file: IO[bytes], own: pa.Schema, added: pa.Schema) -> Iterator[Write]:
    def write(rows: Any, more: pa.Table) -> None:
        records = _as_records(rows) if isinstance(rows, pa.Table) else rows
        lines = (_extended(record, extra) for record, extra in zip(records, _as_records(more), strict=True))
        file.write("".join(lines).encode())

    _check_names(own)
    yield write


def _extended(record: dict[str, Any], extra: dict[str, Any]) -> str:
    if isinstance(record, Line) and record and extra:
        return f"{record.text.strip()[:-1]}, {_as_json(extra)[1:]}\n"
    return _as_json(record | extra) + "\n"


def _check_names(schema: pa.Schema) -> None:
    for name in (name for name in schema.names if schema.names.count(name) > 1):
        raise BadRequest(
            f"Two columns are called {name!r}; rename one, or write a .csv file.", code="invalid_table"
        )


def _as_json(value: Any) -> str:
    return json.dumps(
        value, ensure_ascii=False, default=lambda v: v.hex() if isinstance(v, bytes) else str(v)
    )


def _as_records(table: pa.Table) -> list[dict[str, Any]]:
    def plain(column: Any) -> Any:
        if not pa.types.is_floating(column.type):
            return column
        # By way of text, so that 0.1 in FP32 does not become 0.10000000149. JSON has no NaN.
        wide = column.cast(pa.string()).cast(pa.float64())
        return pc.if_else(pc.is_nan(wide), None, wide)

    return list(pa.table(list(map(plain, table.columns)), table.column_names).to_pylist())


def _as_arrow(rows: pa.Table | Sequence[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    if isinstance(rows, pa.Table):
        return rows
    columns = []
    for field in schema:
        values = [record.get(field.name) for record in rows]
        if field.type == pa.string():
            values = [value if isinstance(value, str | None) else _as_json(value) for value in values]
        elif field.type == pa.float64():
            values = [None if value is None else float(value) for value in values]
        columns.append(pa.array(values, field.type))
    return pa.table(columns, schema=schema)


def _printable(column: Any) -> Any:
    if (
        pa.types.is_nested(column.type)
        or "binary" in str(column.type)
        or isinstance(column.type, pa.BaseExtensionType)
    ):
        return pa.array(
            [None if value is None else _as_json(value) for value in column.to_pylist()], pa.string()
        )
    return column.cast(pa.string())


def _defused(column: Any) -> Any:
    """A spreadsheet shows a cell that begins with an apostrophe as text."""
    if (
        column.type != pa.string()
        or not pc.any(is_formula := pc.match_substring_regex(column, _FORMULA)).as_py()
    ):
        return column
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(column, _NUMBER))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)
