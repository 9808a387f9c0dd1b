"""Defines `Step`, from which a batching rule reads its node's inputs and attributes. Runs in a worker."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import onnx

from opserve.batching.sizes import Kind, Mixing, Size, has
from opserve.batching.values import AbstractValue, Shape, check_same_rows

OpKey: TypeAlias = tuple[str, str]  # domain and name
Rule: TypeAlias = Callable[["Step"], AbstractValue | Sequence[AbstractValue]]
RunGraph: TypeAlias = Callable[[onnx.GraphProto, Sequence[AbstractValue]], list[AbstractValue]]

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"


def rule_for(names: str, rule: Rule, domain: str = "") -> dict[OpKey, Rule]:
    return {(domain, name): rule for name in names.split()}


class Step:
    """Gives a rule its node's inputs and attributes.

    An input that the rule never asks for must be the same for every request (`check_unread`), so a
    rule mentions only the inputs that may carry rows, and forgetting one errs towards not merging.
    """

    def __init__(
        self,
        node: onnx.NodeProto,
        inputs: Sequence[AbstractValue | None],
        attributes: Mapping[str, onnx.AttributeProto],
        opset: int,
        run_graph: RunGraph,
    ) -> None:
        self.op = node.op_type
        self.input_count = len(inputs)
        self.output_count = len(node.output)
        self.attributes = attributes
        self.opset = opset  # of the standard domain
        self.run_graph = run_graph
        self.masked = any(value.masked for value in inputs if value)
        self.varies = any(value.varies for value in inputs if value)
        self.inputs = inputs  # looking at one here does not count as asking for it
        self._read: set[int] = set()

    def attribute(self, name: str, default: Any = None) -> Any:
        return onnx.helper.get_attribute_value(self.attributes[name]) if name in self.attributes else default

    def has(self, index: int) -> bool:
        return index < self.input_count and self.inputs[index] is not None

    def given(self) -> list[int]:
        return [index for index in range(self.input_count) if self.has(index)]

    def raw(self, index: int) -> AbstractValue:
        """An input that may hold the batch size or row numbers, for rules that keep track of those."""
        value = self.inputs[index]
        if value is None:
            raise Mixing("lacks an input that it needs")
        self._read.add(index)
        return value

    def data(self, index: int) -> AbstractValue:
        return self.raw(index).as_data()

    def fixed(self, index: int) -> AbstractValue:
        """An input that must be the same for every request."""
        value = self.data(index)
        if value.varies:
            raise Mixing(f"applies input {index + 1}, which depends on the batch, to all rows")
        return value

    def numbers(self, index: int, attribute: str = "") -> list[Any] | None:
        """The elements of an input such as a shape or a list of axes, or of the attribute it replaced."""
        if attribute in self.attributes:
            return list(self.attribute(attribute))
        if not self.has(index):
            return None
        value = self.raw(index)
        elements = value.elements()
        if elements is None:
            source = "the data" if value.varies else "values that are not known until it runs"
            raise Mixing(f"takes sizes or axes from {source}")
        return list(elements.flat)

    def number(self, index: int, otherwise: Any = None) -> Any:
        """The one element of an input, if that is given."""
        [number] = self.numbers(index) or [otherwise]
        return number

    def axes(self, index: int, rank: int) -> list[int] | None:
        axes = self.numbers(index, "axes")
        return None if axes is None else [axis_in(rank, axis) for axis in axes]

    def axis(self, rank: int, default: int) -> int:
        return axis_in(rank, self.attribute("axis", default))

    def across(self, sizes: Iterable[Size], verb: str, *, maskable: bool = False) -> None:
        """States that the op combines different positions on axes of these sizes.

        It is `maskable` if it ignores the padding of its inputs, given that a mask was applied to one.
        """
        for size in sizes:
            if has(size, Kind.ROWS):
                raise Mixing(f"{verb} across the batch axis")
            if has(size, Kind.PADDED) and not (maskable and self.masked):
                raise Mixing(f"{verb} across an axis that is padded to the batch's longest row")

    def aligned(self, indices: Iterable[int], rows: Size, axis: int = 0, *, or_one: bool = False) -> None:
        """States that these inputs, where given, have an entry on `axis` for each of `rows`."""
        for value in (self.data(index) for index in indices if self.has(index)):
            if value.axis is None and (not has(rows, Kind.ROWS) or (or_one and value.dims[axis] == 1)):
                continue
            self.across(replaced(value.dims, axis), "reads", maskable=True)
            check_same_rows((value.dims[axis],), (rows,))

    def check_unread(self) -> None:
        for index in self.given():
            if index not in self._read:
                self.fixed(index)


def axis_in(rank: int, axis: object) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise Mixing("has an axis that is out of range or not known until it runs")
    return axis % rank


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
