"""Defines `Ref`, a value in a `Graph` whose operators and methods add nodes. Runs in the user's process."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

from opserve.codecs.signature import Dimension
from opserve.graph.constants import FLOAT_TYPES, INTEGER_TYPES
from opserve.graph.value_types import DATATYPE_NAMES, element_type, shape_of
from opserve.graph.values import Value


class _Builder(Protocol):
    """What a reference needs from the `Graph` that made it."""

    def apply(self, op: str, /, *inputs: Any, **options: Any) -> Any: ...
    def output(self, name: str, ref: Any) -> "Ref": ...
    def _op_name(self, name: str) -> str: ...
    def _op_names(self) -> set[str]: ...


_Binary = Callable[[_Builder, Any, Any], "Ref"]


def _op(name: str) -> _Binary:
    return lambda graph, left, right: graph.apply(name, left, right)


def _is_of(family: frozenset[int], *operands: Any) -> bool:
    return any(isinstance(ref, Ref) and element_type(ref._value.type) in family for ref in operands)


def _logical(name: str) -> _Binary:
    return lambda graph, a, b: _op(f"Bitwise{name}" if _is_of(INTEGER_TYPES, a, b) else name)(graph, a, b)


# ONNX rounds an integer quotient, and the quotient of a float's remainder, towards zero. Python rounds down.
def _floor_divide(graph: _Builder, left: Any, right: Any) -> "Ref":
    if _is_of(FLOAT_TYPES, left, right):
        return _op("Div")(graph, left, right).apply("Floor")  # type: ignore[no-any-return]
    return _op("Div")(graph, graph.apply("Sub", left, graph.apply("Mod", left, right)), right)


def _remainder(graph: _Builder, left: Any, right: Any) -> "Ref":
    if _is_of(FLOAT_TYPES, left, right):
        return _op("Sub")(graph, left, _floor_divide(graph, left, right) * right)
    return _op("Mod")(graph, left, right)


def _methods(binary: _Binary) -> tuple[Callable[["Ref", Any], "Ref"], Callable[["Ref", Any], "Ref"]]:
    """The method for `ref + other`, and the one for `other + ref`."""
    return lambda ref, other: binary(ref._graph, ref, other), lambda ref, other: binary(
        ref._graph, other, ref
    )


class Ref:
    """An input, a constant or a node's output. Every operator is a method: `x.Softmax(axis=-1)`.

    `==` keeps its Python meaning: compare elements with `x.Equal(y)`.
    """

    __array_ufunc__ = None  # so that `array + ref` comes to us

    def __init__(self, graph: _Builder, value: Value, base: str) -> None:
        self._graph, self._value = graph, value
        self._base = base  # of the names of what is computed from it

    @property
    def graph(self) -> Any:
        """The `Graph` that this value belongs to."""
        return self._graph

    @property
    def name(self) -> str:
        return self._value.name

    @property
    def datatype(self) -> str | None:
        """Such as "FP32". None when it is unknown, or the value is not a tensor."""
        return DATATYPE_NAMES.get(element_type(self._value.type))

    @property
    def shape(self) -> tuple[Dimension, ...] | None:
        """A size, a name or None for each dimension. None when the rank is unknown."""
        return shape_of(self._value.type)

    def apply(
        self,
        op: str,
        /,
        *others: Any,
        name: str | None = None,
        domain: str | None = None,
        outputs: int | str | Sequence[str | None] | None = None,
        **attributes: Any,
    ) -> Any:
        """Adds a node whose first input is this value. See `Graph.apply`."""
        return self._graph.apply(op, self, *others, name=name, domain=domain, outputs=outputs, **attributes)

    def cast(self, datatype: Any) -> "Ref":
        return self.apply("Cast", to=datatype)  # type: ignore[no-any-return]

    def assign_to(self, name: str) -> "Ref":
        """Makes this value the graph's output `name`."""
        return self._graph.output(name, self)

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op.startswith("_"):
            raise AttributeError(op)
        return functools.partial(self.apply, self._graph._op_name(op))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._graph._op_names()]

    def __repr__(self) -> str:
        return f"<Ref {self._value}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("A reference has no value until the graph runs: use Where or If, and & or |.")

    __add__, __radd__ = _methods(_op("Add"))
    __sub__, __rsub__ = _methods(_op("Sub"))
    __mul__, __rmul__ = _methods(_op("Mul"))
    __truediv__, __rtruediv__ = _methods(_op("Div"))
    __floordiv__, __rfloordiv__ = _methods(_floor_divide)
    __mod__, __rmod__ = _methods(_remainder)
    __pow__, __rpow__ = _methods(_op("Pow"))
    __matmul__, __rmatmul__ = _methods(_op("MatMul"))
    __and__, __rand__ = _methods(_logical("And"))
    __or__, __ror__ = _methods(_logical("Or"))
    __xor__, __rxor__ = _methods(_logical("Xor"))
    __lt__, __gt__ = _methods(_op("Less"))
    __le__, __ge__ = _methods(_op("LessOrEqual"))

    def __neg__(self) -> "Ref":
        return self.apply("Neg")  # type: ignore[no-any-return]

    def __pos__(self) -> "Ref":
        return self

    def __abs__(self) -> "Ref":
        return self.apply("Abs")  # type: ignore[no-any-return]

    def __invert__(self) -> "Ref":
        return self.apply("BitwiseNot" if _is_of(INTEGER_TYPES, self) else "Not")  # type: ignore[no-any-return]
