"""Reads Parquet and JSON Lines, and chooses the reader for a file."""

import codecs
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from opserve.client.frames import FrameTable
from opserve.client.tables import format_of
from opserve.client.tables.blocks import BLOCK_ROWS, Block, Line, Reader, unreadable, wrong_encoding
from opserve.client.tables.csv_reader import CsvReader
from opserve.codecs.json_errors import explain_json_error
from opserve.codecs.tables import Fault, RecordTable
from opserve.errors import BadRequest

_ARROW_TYPES = {
    frozenset([bool]): pa.bool_(),
    frozenset([int]): pa.int64(),
    frozenset([np.int64]): pa.int64(),
    frozenset([int, np.int64]): pa.int64(),
    frozenset([float]): pa.float64(),
    frozenset([int, float]): pa.float64(),
}


def open_table(path: Path, encoding: str = "utf-8", decimal: str = ".") -> Reader:
    try:
        "".encode(encoding)
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise BadRequest(f"There is no encoding {encoding!r}; give one such as cp1252 or utf-16.") from None
    if (kind := format_of(path)) == "csv":
        return CsvReader(path, encoding, decimal)
    return ParquetReader(path) if kind == "parquet" else JsonLinesReader(path, encoding)


class ParquetReader:
    empty_rows = 0

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file = pa.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)
        except pa.ArrowInvalid as error:
            raise unreadable(path, error, "check that it is a whole Parquet file") from None
        self.schema = self._file.schema_arrow

    def blocks(self) -> Iterator[Block]:
        read, total = 0, max(1, self._file.metadata.num_rows)
        for batch in itertools.chain(self._batches(), [self.schema.empty_table()]):
            table = pa.table(batch)
            view = FrameTable(self.schema.names, len(table), table.column)
            yield Block(view, table, range(read, read := read + len(table)), {}, len(table) / total)

    def place(self, number: int) -> str:
        return f"Row {number + 1} of {self._path}"

    def _batches(self) -> Iterator[Any]:
        try:
            yield from self._file.iter_batches(BLOCK_ROWS)
        except (OSError, pa.ArrowInvalid) as error:
            raise unreadable(self._path, error, "it is damaged, so write it again") from None


class JsonLinesReader:
    """Arrow's own reader would turn text into dates, and could not tell an absent field from a null."""

    empty_rows = 0

    def __init__(self, path: Path, encoding: str) -> None:
        self._path, self._encoding = path, encoding
        kinds: defaultdict[str, set[type]] = defaultdict(set)
        self._count = 0
        for _, record, _ in self._records():  # a Parquet or CSV file needs all columns before its first row
            self._count += 1
            for name, value in record.items():
                kinds[name].add(_kind_of(value))
        self.schema = pa.schema(
            (name, _ARROW_TYPES.get(frozenset(found - {type(None)}), pa.string()))
            for name, found in kinds.items()
        )

    def blocks(self) -> Iterator[Block]:
        lines = self._records()
        while part := list(itertools.islice(lines, BLOCK_ROWS)):
            numbers, records, faults = zip(*part, strict=True)
            table = RecordTable(records)
            # Whether a field is absent from some records or from all is a matter of the whole file.
            table.names = self.schema.names
            if not table.names and faults[0]:
                raise BadRequest(faults[0].at(self.place(numbers[0])), code="invalid_table")
            found = {row: fault for row, fault in enumerate(faults) if fault}
            yield Block(table, records, numbers, found, len(part) / self._count)

    def place(self, number: int) -> str:
        return f"Line {number} of {self._path}"

    def _records(self) -> Iterator[tuple[int, dict[str, Any], Fault | None]]:
        try:
            with self._path.open(encoding=self._encoding) as file:
                yield from (
                    (number, *_parse(line, number)) for number, line in enumerate(file, 1) if line.strip()
                )
        except UnicodeError:
            raise wrong_encoding(self._path, self._encoding) from None


def _kind_of(value: Any) -> type:
    """An integer that a float would round is of another kind than the rest, so that none is."""
    if type(value) is not int or abs(value) <= 2**53:
        return type(value)
    return np.int64 if -(2**63) <= value < 2**63 else str


def _parse(line: str, number: int) -> tuple[dict[str, Any], Fault | None]:
    try:
        if isinstance(record := json.loads(line), dict):
            if "\\ud" in line.lower():
                json.dumps(record, ensure_ascii=False).encode()  # half of a surrogate pair cannot be written
            parsed = Line(record)
            parsed.text = line
            return parsed, None
        fault = "It is not an object."
    except (ValueError, RecursionError) as error:
        fault = explain_json_error("It", error, first_line=number)
    return {}, Fault(None, f"{fault} Each line must hold one whole record. It reads: {line.strip()}")
