"""Says which fields of a record, or columns of a table, make up a model's inputs. Every process uses it."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import orjson

from opserve.codecs.signature import Port, Signature
from opserve.errors import BadRequest

_MOST_LISTED = 12


def respelled(name: str) -> str:
    """As skl2onnx turns the name of a column into that of an input."""
    return re.sub(r"^(?=[0-9])|[^\w+]", "_", name)


class Fields:
    """A field is known by its position in `names`. It is a row of one input, or a column of a matrix."""

    def __init__(
        self,
        signature: Signature,
        columns: Mapping[str, Sequence[str]] | None = None,
        fill: Mapping[str, Any] | None = None,
    ) -> None:
        self._ports = {port.name: port for port in signature.inputs}
        self._columns = {name: list(each) for name, each in (columns or {}).items() if name in self._ports}
        in_matrices = dict.fromkeys(name for each in self._columns.values() for name in each)
        self.names = list(dict.fromkeys([*self._ports, *in_matrices]))
        self._exact = {name: field for field, name in enumerate(self.names)}
        spellings = Counter(map(respelled, self.names))
        self._respelled = {
            spelling: field
            for name, field in self._exact.items()
            if spellings[spelling := respelled(name)] == 1
        }
        found = {self.find(name): value for name, value in (fill or {}).items()}
        self.fills: list[Any] = [found.get(field) for field in range(len(self.names))]

    def find(self, name: str) -> int | None:
        if name in self._exact:
            return self._exact[name]
        return self._respelled.get(respelled(name), self._respelled.get(respelled(name.strip())))

    def own_field(self, input: str) -> list[int]:
        """The field that holds its whole row, unless that name is one of its columns."""
        return [] if input in self._columns.get(input, ()) else [self._exact[input]]

    def columns_of(self, input: str) -> list[int]:
        return [self._exact[name] for name in self._columns.get(input, ())]

    def fill_as_json(self, field: int) -> bytes:
        return b"" if self.fills[field] is None else orjson.dumps(self.fills[field])

    def fault(self, input: str) -> str:
        """Why records cannot fill this input, if so. The settings may be meant for another version."""
        port, count = self._ports[input], len(self._columns.get(input, ()))
        if port.kind != "tensor":
            return f'Input {input!r} is not a tensor with rows; send it in "inputs" to /infer.'
        shape = port.shape
        if not count or shape is None or (len(shape), count) == (1, 1):
            return ""
        if len(shape) == 2 and (shape[1] == count or not isinstance(shape[1], int)):
            return ""
        return (
            f"The columns setting names {count} for input {input!r}, whose shape is "
            f"{port.to_json()['shape']}; name one for each column of a matrix."
        )

    def remedy_for_absent(self, field: int, input: str, others: Iterable[str]) -> str:
        """`others` are the names that were sent, and match no field."""
        name, others = self.names[field], {respelled(other[:200]).lower(): other for other in others}
        if near := difflib.get_close_matches(respelled(name).lower(), list(others)[:1000], n=1):
            return f"is {others[near[0]][:200]!r} meant to be it?"
        if name == input and others and _is_matrix(self._ports[input]):
            return "send its row as a list, or name its columns in the model's columns setting."
        return "add it, or give it a value in the model's fill setting."

    def only_filled(self, names: Iterable[str]) -> list[str]:
        """The fields that a table lacks and that have a fill value, which may hide a misspelt column."""
        matched = self.match(names)
        return [
            name for at, name in enumerate(self.names) if at not in matched and self.fills[at] is not None
        ]

    def match(self, names: Iterable[str]) -> dict[int, str]:
        """Which of a table's columns each field is."""
        matched: dict[int, str] = {}
        for name in names:
            if (field := self.find(name)) in matched:
                raise BadRequest(
                    f"The columns {matched[field]!r} and {name!r} are both the model's "
                    f"{self.names[field]!r}; rename one.",
                    code="invalid_inputs",
                )
            if field is not None:
                matched[field] = name
        return matched


def _is_matrix(port: Port) -> bool:
    return port.shape is not None and len(port.shape) == 2 and port.shape[1] != 1


def listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(repr(name[:60]) for name in names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
