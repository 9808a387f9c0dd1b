"""Reads one column of a table into an input's type, and says which cells do not fit.

It follows the rules for records, and runs in the user's process or in a worker.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from opserve.codecs._compiled import read_json_tensor
from opserve.codecs.json_values import to_json
from opserve.codecs.signature import Port
from opserve.codecs.values import Array
from opserve.errors import BadRequest

ABSENT = object()  # a field that one record lacks

_FLOATS = ("FP16", "BF16", "FP32", "FP64")
_NUMBER = re.compile(
    r"[-+]?(?:(?P<whole>[0-9]{1,30})|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf(?:inity)?)"
)
_WORDS = {"true": True, "false": False} | dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null", "none"))

Column = tuple[Array, dict[int, str]]  # with what is wrong with each faulty row, whose values mean nothing


class _Unfit(Exception):
    """Its argument can follow the name of the column."""


def read_cells(cells: list[Any], port: Port, fill: Any, decimal: str | None = None) -> Column:
    """With a `decimal` mark, the cells are a CSV file's, in which numbers are text too."""
    values, rows, faults = [], [], {}
    for row, cell in enumerate(cells):
        try:
            values.append(
                _value(from_text(cell, decimal) if decimal and port.datatype != "BYTES" else cell, port, fill)
            )
            rows.append(row)
        except _Unfit as unfit:
            faults[row] = str(unfit)
    column = None
    for part, read in _in_parts(values, rows, port):
        if isinstance(read, str):
            faults[part[0]] = read
            continue
        if column is None:
            column = np.zeros((len(cells), *read.shape[1:]), read.dtype)
        if read.shape[1:] == column.shape[1:]:
            column[part] = read
        else:
            faults |= dict.fromkeys(part, f"must have the shape of the first, {list(column.shape[1:])}.")
    return np.zeros(len(cells)) if column is None else column, faults


def from_text(text: Any, decimal: str) -> Any:
    if not isinstance(text, str):
        return text
    if (word := text.strip().lower()) in _WORDS:
        return _WORDS[word]
    # With a decimal comma, a point would separate thousands.
    if (decimal == "." or "." not in word) and (found := _NUMBER.fullmatch(word.replace(decimal, "."))):
        return int(found[0]) if found["whole"] else float(found[0])
    remedy = "save numbers without units or separators of thousands"
    if decimal == "." and _NUMBER.fullmatch(word.replace(",", ".")):
        remedy += ", or give --decimal , for a decimal comma"
    raise _Unfit(f"holds {text[:40]!r}, which is not a plain number; {remedy}.")


def _value(cell: Any, port: Port, fill: Any) -> Any:
    if isinstance(cell, Decimal):
        cell = int(cell) if cell.is_finite() and cell == int(cell) else float(cell)
    elif type(cell).__name__ == "NAType":  # pandas' own null
        cell = None
    if isinstance(cell, bool | np.bool_) and port.datatype != "BYTES":
        return int(cell)
    if not (cell is ABSENT or cell is None or (isinstance(cell, float | np.floating) and cell != cell)):
        return cell
    if fill is not None:
        return fill
    if cell is not ABSENT and port.datatype in _FLOATS:
        return None
    fault = "is absent" if cell is ABSENT else f"is empty, which {port.datatype} cannot hold"
    raise _Unfit(f"{fault}; give it a value, here or in the model's fill setting.")


def _in_parts(values: list[Any], rows: list[int], port: Port) -> Iterator[tuple[list[int], Array | str]]:
    """Halves the values until each that does not fit is alone, and gives its fault in place of an array."""
    try:
        if rows:
            yield rows, read_json_tensor(Port("", port.datatype, None), to_json(values, "It"))
    except BadRequest as error:
        if half := len(rows) // 2:
            yield from _in_parts(values[:half], rows[:half], port)
            yield from _in_parts(values[half:], rows[half:], port)
        else:
            yield rows, re.sub(r"^(Input '' \(\w+\)|It) ", "", error.message)
