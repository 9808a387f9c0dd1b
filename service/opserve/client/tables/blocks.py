"""Defines the blocks of rows in which every format is read."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from opserve.codecs.tables import Fault, Table
from opserve.errors import BadRequest

BLOCK_ROWS = 16_384


class Line(dict[str, Any]):
    """A record of JSON Lines, with its text, in which no number has been rounded."""

    text: str


class Block(NamedTuple):
    table: Table  # as the model reads it
    own: Any  # as it is written again: an Arrow table, or the records of JSON Lines
    numbers: Sequence[int]  # of its rows, for `Reader.place`
    faults: dict[int, Fault]
    share: float  # of the file, roughly


class Reader(Protocol):
    schema: pa.Schema
    empty_rows: int  # that were left out

    def blocks(self) -> Iterator[Block]:
        """At least one, so that the columns of a file without rows are checked too."""

    def place(self, number: int) -> str: ...


def unreadable(path: Path, cause: object, remedy: str) -> BadRequest:
    return BadRequest(f"{path} cannot be read ({str(cause)[:200]}); {remedy}.", code="invalid_table")


def wrong_encoding(path: Path, encoding: str) -> BadRequest:
    remedy = "save it as UTF-8, or give --encoding, such as cp1252 or utf-16"
    return unreadable(path, f"it is not text in {encoding.removesuffix('-sig')}", remedy)
