"""Defines `Value`, a tensor in a graph that is being built, and `Names`, which keeps names unique.

Runs in a worker or the user's process.
"""

import math
from dataclasses import dataclass, field
from typing import Self

from onnx import TensorProto, TypeProto, helper

from opserve.graph.constants import Literal
from opserve.graph.value_types import show_type

MAX_DATA_FOR_INFERENCE = 4096  # elements; shapes, axes and split sizes are far smaller


@dataclass(eq=False)
class Value:
    """An input, a constant or a node's output. What is not known of its type is left unset."""

    name: str
    type: TypeProto = field(default_factory=TypeProto)
    data: TensorProto | None = None  # of a small constant, for shape inference
    literal: Literal | None = None  # of a constant that takes the datatype each use needs
    is_past_classical: bool = False  # its shape was carried through an ai.onnx.ml op
    remedy: str = ""  # for an op that cannot take it, where a Cast would not help

    @classmethod
    def of_constant(cls, name: str, constant: TensorProto | Literal) -> Self:
        if isinstance(constant, Literal):
            natural = helper.make_tensor_type_proto(constant.natural, constant.array.shape)
            return cls(name, natural, literal=constant)
        data = constant if math.prod(constant.dims) <= MAX_DATA_FOR_INFERENCE else None
        return cls(name, helper.make_tensor_type_proto(constant.data_type, constant.dims), data)

    def __str__(self) -> str:
        return f"{self.name!r} ({show_type(self.type)})"


class Names:
    """Hands out names that are unique in a whole model."""

    def __init__(self) -> None:
        self._next_suffix: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._next_suffix

    def take(self, base: str) -> str:
        """`base` itself while it is free, and then `base_1`, `base_2` and so on."""
        name = base
        while name in self._next_suffix:
            name = f"{base}_{self._next_suffix[base]}"
            self._next_suffix[base] += 1
        self._next_suffix[name] = 1
        return name

    def give_back(self, name: str) -> None:
        self._next_suffix.pop(name, None)
