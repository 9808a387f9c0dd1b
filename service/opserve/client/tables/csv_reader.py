"""Reads a CSV file with every cell as text, so that none is changed on its way through."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from opserve.client.frames import FrameTable
from opserve.client.tables.blocks import Block, unreadable, wrong_encoding
from opserve.codecs.tables import Fault

_LONGEST_ROW = 1 << 20


class CsvReader:
    def __init__(self, path: Path, encoding: str, decimal: str) -> None:
        self._path, self._encoding, self._decimal = path, encoding, decimal
        self._ragged: deque[Any] = deque()  # rows that the library has passed over
        self.empty_rows = 0
        self._are_quotes_checked = False
        try:
            with path.open(encoding=encoding) as file:
                first = next((line for line in file if line.strip()), "")
            self._delimiter = max(",;\t|", key=first.count)
            _, names = next(self._rows_with_lines(), (0, []))
        except (UnicodeError, csv.Error):
            raise wrong_encoding(path, encoding) from None
        if not names:
            raise unreadable(path, "it is empty", "its first line must name the columns")
        if "\0" in first:
            raise wrong_encoding(path, encoding)
        self.schema = pa.schema((name, pa.string()) for name in names)

    def blocks(self) -> Iterator[Block]:
        read = 0  # rows, with the header
        try:
            for batch in itertools.chain(self._open(), [self.schema.empty_table()]):
                if not self._are_quotes_checked and (self._ragged or _has_line_break(batch)):
                    self._check_quotes()
                table, faults = self._with_ragged(pa.table(batch.columns, self.schema.names), read)
                yield self._block(table, faults, read)
                read += len(table)
        except (UnicodeError, pa.ArrowInvalid) as error:
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise wrong_encoding(self._path, self._encoding) from None
            remedy = "look for a quote that is never closed, or a row of over 1 MiB"
            raise unreadable(self._path, f"a row after row {read} has no end", remedy) from None

    def place(self, number: int) -> str:
        """The library counts rows, and a row may have several lines."""
        line, _ = next(itertools.islice(self._rows_with_lines(), number, None), (number + 1, []))
        return f"Line {line} of {self._path}"

    def _rows_with_lines(self) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * _LONGEST_ROW))
        with self._path.open(encoding=self._encoding, newline="") as file:
            rows, line = csv.reader(file, delimiter=self._delimiter), 1
            for cells in rows:
                if cells:
                    yield line, cells
                line = rows.line_num + 1

    def _check_quotes(self) -> None:
        """Arrow would take all the rows after a stray quote for one cell."""
        self._are_quotes_checked = True
        with self._path.open(encoding=self._encoding, newline="") as file:
            rows, line = csv.reader(file, delimiter=self._delimiter, strict=True), 1
            while True:
                try:
                    if next(rows, None) is None:
                        return
                except csv.Error:
                    if rows.line_num > line:
                        raise unreadable(
                            self._path, f"a quote in line {line} is never closed", "close it, or double it"
                        ) from None
                line = rows.line_num + 1

    def _open(self) -> Any:
        names = [str(position) for position in range(len(self.schema))]
        encoding = self._encoding.removesuffix("-sig")  # the library drops that mark itself
        return pa.csv.open_csv(
            self._path,
            # Only without threads does it know the number of a ragged row.
            pa.csv.ReadOptions(
                use_threads=False, block_size=_LONGEST_ROW, column_names=names, encoding=encoding
            ),
            pa.csv.ParseOptions(
                delimiter=self._delimiter, newlines_in_values=True, invalid_row_handler=self._set_aside
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )

    def _set_aside(self, row: Any) -> str:
        self._ragged.append(row)
        return "skip"

    def _with_ragged(self, table: pa.Table, first: int) -> tuple[pa.Table, dict[int, Fault]]:
        """Puts rows with too few or too many cells back in their places, as faulty ones."""
        width, faults = len(self.schema), {}
        rows: list[list[str | None]] = []
        while self._ragged and (place := self._ragged[0].number - 1 - first) <= len(table) + len(rows):
            text = self._ragged.popleft().text
            cells = next(csv.reader([text], delimiter=self._delimiter)) if text.strip() else []
            rows.append([cell or None for cell in (cells + [""] * width)[:width]])
            fault = f"It has {len(cells)} cells and the header {width}; the header must come first, and cells"
            faults[place] = Fault(
                None, f"{fault} that hold {self._delimiter!r} need quotes. It reads: {text}"
            )
        if not rows:
            return table, faults
        added = pa.table(
            [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)], self.schema.names
        )
        places = np.array(list(faults)) - np.arange(len(rows))
        order = np.insert(np.arange(len(table)), places, np.arange(len(rows)) + len(table))
        return pa.concat_tables([table, added]).take(order), faults

    def _block(self, table: pa.Table, faults: dict[int, Fault], first: int) -> Block:
        share = (table.nbytes - 3 * len(table) * len(self.schema)) / self._path.stat().st_size
        is_kept = np.ones(len(table), bool)
        if all(column.null_count for column in table.columns):  # spreadsheets save such rows at the end
            is_kept = np.any([column.is_valid().to_numpy() for column in table.columns], axis=0)
            self.empty_rows += int((~is_kept).sum())
        is_kept[: not first] = False  # the header
        if not is_kept.all():
            places = np.cumsum(is_kept) - 1
            table, faults = (
                table.filter(is_kept),
                {int(places[r]): f for r, f in faults.items() if is_kept[r]},
            )
        view = FrameTable(self.schema.names, len(table), table.column, self._decimal)
        return Block(view, table, first + np.flatnonzero(is_kept), faults, share)  # type: ignore[arg-type]


def _has_line_break(batch: Any) -> bool:
    texts = (column.buffers()[2] for column in batch.columns if len(column))
    return any(b"\n" in text or b"\r" in text for text in map(bytes, filter(None, texts)))
