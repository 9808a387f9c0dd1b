"""Represents sizes as polynomials, to follow a graph's arithmetic on shapes. Runs in a worker."""

import enum
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeAlias

# Past these limits a size becomes one opaque symbol, which keeps the cost of a node constant.
_MAX_TERMS = 8
_MAX_DEGREE = 12
_MAX_INTEGER = 2**63


class Mixing(Exception):
    """Rows may affect each other. The text completes a sentence whose subject is a node."""


class Kind(enum.Enum):
    FIXED = enum.auto()  # a length that is the same for a request alone and merged
    NUMBER = enum.auto()  # the same, but it may be negative
    PADDED = enum.auto()  # the length of the batch's longest row
    ROWS = enum.auto()  # the batch size


class Symbol(NamedTuple):
    kind: Kind
    key: Hashable


_Term: TypeAlias = frozenset[tuple[Symbol, int]]  # symbols with their powers


class Formula:
    """A sum of products of symbols. Arithmetic gives a plain int whenever the symbols cancel."""

    __slots__ = ("_hash", "kinds", "terms")

    def __init__(self, terms: dict[_Term, int]) -> None:
        self.terms = terms
        self.kinds = frozenset(symbol.kind for term in terms for symbol, _ in term)
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._hash == other._hash and self.terms == other.terms

    def __add__(self, other: "Size") -> "Size":
        return _sum([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: "Size") -> "Size":
        pairs = ((a, b) for a in self.terms.items() for b in _terms(other).items())
        return _sum((_combine(a, b, 1), m * n) for (a, m), (b, n) in pairs)

    def __sub__(self, other: "Size") -> "Size":
        return self + other * -1

    def __rsub__(self, other: "Size") -> "Size":
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__


Size: TypeAlias = int | Formula


def symbol(key: Hashable, kind: Kind = Kind.FIXED) -> Formula:
    return Formula({frozenset({(Symbol(kind, key), 1)}): 1})


def fresh(kind: Kind = Kind.FIXED) -> Formula:
    """A size that is not known to equal any other."""
    return symbol(object(), kind)


def key_of(size: Size) -> Hashable:
    """The key of a size that is one bare symbol, and otherwise None."""
    if isinstance(size, int):
        return None
    first = next(part for term in size.terms for part, _ in term)
    return first.key if size == symbol(first.key, first.kind) else None


# An axis that holds the batch is laid out as [outer, rows, inner]: heads folded in as N*heads have
# an outer of 1, and a sequence folded in as length*N has an outer of length. The symbol's key is the
# outer size, so two axes are equal only if each position in them belongs to the same row.
ROWS = symbol(1, Kind.ROWS)


def has(size: object, kind: Kind) -> bool:
    return isinstance(size, Formula) and kind in size.kinds


def varies(size: object) -> bool:
    """Whether the size can differ between a request run alone and the same request merged."""
    return has(size, Kind.ROWS) or has(size, Kind.PADDED)


def pads_only_at_end(size: Size) -> bool:
    """Not so for the batch axis, or for one such as heads*length, which has padding after each head."""
    return not has(size, Kind.ROWS) and (not has(size, Kind.PADDED) or key_of(size) is not None)


def is_nonnegative(size: Size) -> bool:
    return not has(size, Kind.NUMBER) and all(factor >= 0 for factor in _terms(size).values())


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = bounded(result * size)
    return result


def bounded(size: Size) -> Size:
    """Python's integers never overflow, so a chain of products could fill the memory."""
    return fresh(Kind.NUMBER) if isinstance(size, int) and abs(size) > _MAX_INTEGER else size


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """The result of a division that is exact whatever the symbols stand for."""
    above, below = _terms(dividend), _terms(divisor)
    if not below:
        return None
    candidates = [[_divide_term(*a, *b) for a in above.items()] for b in below.items()]
    if len(below) > 1:  # a sum is only ever divided out of a product with one other term
        candidates = [[terms[0]] for terms in candidates if terms]
    for terms in candidates:
        result = _sum(term for term in terms if term)
        if result * divisor == dividend:
            return result
    return None


def derive(operation: str, *operands: Hashable, signed: bool = False) -> Formula:
    """The result of an operation that polynomials cannot express."""
    if any(has(operand, Kind.ROWS) for operand in operands):
        raise Mixing("computes with the batch size")
    if any(has(operand, Kind.PADDED) for operand in operands):
        return symbol((operation, *operands), Kind.PADDED)
    return symbol((operation, *operands), Kind.NUMBER if signed else Kind.FIXED)


def floor_divide(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    exact = quotient(dividend, divisor)
    return derive("divide", dividend, divisor) if exact is None else exact


def outer_of(size: Size) -> Size:
    """The outer size of an axis that holds the batch."""
    term = max(_terms(size), key=len)
    keys = [part.key for part, _ in term if part.kind is Kind.ROWS]
    if not keys or not isinstance(keys[0], int | Formula):
        raise Mixing("makes an axis whose size is not a multiple of the batch size")
    return keys[0]


def per_row(size: Size) -> Size:
    """How many positions of an axis that holds the batch belong to one row."""
    share = quotient(size, symbol(outer_of(size), Kind.ROWS))
    if share is None or has(share, Kind.ROWS):
        raise Mixing("makes an axis whose size is not a multiple of the batch size")
    return share


def with_outer(size: Size, outer: Size) -> Size:
    return per_row(size) * symbol(outer, Kind.ROWS)


def as_number(size: Size) -> Size:
    """An axis' size as the Shape op gives it, which says nothing of the layout."""
    return with_outer(size, 1) if has(size, Kind.ROWS) and size != ROWS else size


def _terms(size: Size) -> dict[_Term, int]:
    if isinstance(size, Formula):
        return size.terms
    return {frozenset(): size} if size else {}


def _combine(first: _Term, second: _Term, sign: int) -> _Term:
    powers = dict(first)
    for part, power in second:
        powers[part] = powers.get(part, 0) + sign * power
    return frozenset(item for item in powers.items() if item[1])


def _divide_term(above: _Term, factor: int, below: _Term, divisor: int) -> tuple[_Term, int] | None:
    term = _combine(above, below, -1)
    return None if factor % divisor or any(power < 0 for _, power in term) else (term, factor // divisor)


def _sum(addends: Iterable[tuple[_Term, int]]) -> Size:
    totals: Counter[_Term] = Counter()
    for term, factor in addends:
        totals[term] += factor
    terms = {term: factor for term, factor in totals.items() if factor}
    if not any(terms):
        return sum(terms.values())
    formula = Formula(terms)
    if len(terms) > _MAX_TERMS or any(
        abs(factor) > _MAX_INTEGER or sum(power for _, power in term) > _MAX_DEGREE
        for term, factor in terms.items()
    ):
        return derive("long", formula, signed=not is_nonnegative(formula))
    return formula
