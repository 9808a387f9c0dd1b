"""Collects the problems of a spec or a builder call, each with the place where it was found.

Runs in a worker or the user's process.
"""

import difflib
import reprlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from opserve.errors import Problem, invalid_model

MAX_PROBLEMS = 1000

_brief = reprlib.Repr()
_brief.maxstring = 140


class GraphError(Exception):
    """One problem, raised by code that does not know where in the spec it is."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(slots=True)
class Problems:
    """Collects problems, and gives each the place in the spec that `keys` leads to.

    `at`, `about` and `pinned` return views that add to the same list. The builder has no spec, so no `keys`.
    """

    found: list[Problem] = field(default_factory=list)
    keys: tuple[str | int, ...] | None = None
    node: str | None = None
    op: str | None = None

    @property
    def path(self) -> str | None:
        if self.keys is None:
            return None
        return "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in self.keys)

    def at(self, *keys: str | int) -> "Problems":
        return self if self.keys is None else Problems(self.found, self.keys + keys, self.node, self.op)

    def about(self, node: str | None, op: str | None) -> "Problems":
        return Problems(self.found, self.keys, node, op)

    def pinned(self) -> "Problems":
        """A view that stays at this place, for parts that the spec does not spell out."""
        return _Pinned(self.found, self.keys, self.node, self.op)

    def error(self, code: str, message: str) -> None:
        self.found.append(Problem("error", code, message, self.node, self.op, self.path))
        if len(self.found) == MAX_PROBLEMS:
            note = f"Checking stopped after {MAX_PROBLEMS} problems: fix these and try again."
            raise invalid_model([*self.found, Problem("warning", "too_many_problems", note)])

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except GraphError as error:
            self.error(error.code, str(error))

    def raise_problems(self) -> None:
        if self.found:
            raise invalid_model(self.found)


class _Pinned(Problems):
    def at(self, *keys: str | int) -> Problems:
        return self

    def about(self, node: str | None, op: str | None) -> Problems:
        return self


def show(value: object) -> str:
    """A user's value, quoted and short enough for a message."""
    return _brief.repr(value)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def suggest(name: str, known: Collection[str], otherwise: str = "") -> str:
    """The end of a sentence about an unknown name: the nearest known one, or else what is allowed."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    name = name[:200].lower()
    nearest = difflib.get_close_matches(name, by_lower_case, n=1, cutoff=0.6)
    if not nearest or difflib.SequenceMatcher(a=nearest[0], b=name).ratio() < 0.8:
        # Many names are the start of the word that people try, as Sub is of Subtract.
        starts = (name[:length] for length in range(len(name), 2, -1))
        nearest = [start for start in starts if start in by_lower_case] or nearest
    if nearest:
        return f"did you mean {show(by_lower_case[nearest[0]])}?"
    return otherwise or (f"use one of {', '.join(known)}." if known else "remove it.")
