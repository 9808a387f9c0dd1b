"""Scores a file block by block, into another that appears only once it is whole."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from opserve.client.scoring import Chunk, Scorer, check_alike
from opserve.client.tables import format_of, writers
from opserve.client.tables.blocks import Block, Reader
from opserve.codecs.tables import as_columns, free_name
from opserve.codecs.values import Values
from opserve.errors import BadRequest

_WRITERS = {"csv": writers.csv_writer, "parquet": writers.parquet_writer, "jsonl": writers.json_lines_writer}
_MOST_ROWS_HELD = 100_000
_LONGEST_MESSAGE = 400


@dataclass
class Tally:
    rows: int = 0
    failed: int = 0
    share: float = 0  # of the file


def score_file(
    scorer: Scorer, reader: Reader, out: Path, keeps_errors: bool, progress: Callable[[Tally], None]
) -> Tally:
    make_writer = (
        partial(writers.csv_writer, delimiter="\t")
        if out.suffix.lower() == ".tsv"
        else _WRITERS[format_of(out)]
    )
    blocks = ((block, block.table, block.faults) for block in reader.blocks())
    tally = Tally()
    with (
        _whole_or_absent(out) as file,
        contextlib.closing(scorer.chunks(blocks, keeps_going=keeps_errors)) as scored,
    ):
        chunks = scored if keeps_errors else (_checked(chunk, reader) for chunk in scored)
        held = _until_answered(chunks, reader)
        first = (held[-1].outputs if held else {}) or scorer.no_outputs()
        no_outputs = {name: array[:0] for name, array in first.items()}
        added = partial(_added_columns, scorer, reader.schema.names, no_outputs, keeps_errors)
        with make_writer(file, reader.schema, added(None).schema) as write:
            for chunk in itertools.chain(held, chunks):
                block, rows = chunk.block, chunk.rows
                write(block.own[rows.start : rows.stop], added(chunk))
                tally.rows, tally.failed = tally.rows + len(rows), tally.failed + len(chunk.faults)
                tally.share += block.share * len(rows) / block.table.rows
                progress(tally)
    return tally


def _checked(
    chunk: Chunk[Block], reader: Reader, remedy: str = "--on-error keep would go on."
) -> Chunk[Block]:
    if chunk.faults:
        row = min(chunk.faults)
        message = chunk.faults[row].at(reader.place(int(chunk.block.numbers[row])))
        raise BadRequest(f"{message[:_LONGEST_MESSAGE]} ({remedy})", code="invalid_table")
    return chunk


def _until_answered(chunks: Iterator[Chunk[Block]], reader: Reader) -> list[Chunk[Block]]:
    """The columns are known only from an answer."""
    held, rows = [], 0
    for chunk in chunks:
        held.append(chunk)
        if chunk.outputs:
            break
        if (rows := rows + len(chunk.rows)) >= _MOST_ROWS_HELD:
            _checked(held[0], reader, f"None of the first {rows:,} rows could be scored.")
    return held


def _added_columns(
    scorer: Scorer, taken: list[str], no_outputs: Values, keeps_errors: bool, chunk: Chunk[Block] | None
) -> pa.Table:
    outputs = (chunk and chunk.outputs) or no_outputs
    check_alike(no_outputs, outputs)
    columns = {
        name: pa.array(array, pa.string() if array.dtype.hasobject else None)
        for name, array in as_columns(outputs, scorer.labels, taken).items()
    }
    rows, faults = (chunk.rows, chunk.faults) if chunk else (range(0), {})
    if chunk and faults:
        has_answer = np.isin(rows, chunk.answered)
        places = pa.array(np.cumsum(has_answer) - 1, mask=~has_answer)
        columns = {name: column.take(places) for name, column in columns.items()}
    if keeps_errors:
        errors = [str(faults[row]) if row in faults else None for row in rows]
        columns[free_name("error", {*taken, *columns}, "_")] = pa.array(errors, pa.string())
    return pa.table(columns)


@contextlib.contextmanager
def _whole_or_absent(path: Path) -> Iterator[IO[bytes]]:
    partial_file = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial_file.open("wb") as file:
            yield file
        partial_file.replace(path)
    finally:
        partial_file.unlink(missing_ok=True)
