"""Describes a model's inputs and outputs without onnx or onnxruntime, so that every process can use it."""

from dataclasses import dataclass
from typing import Any, Literal, Self

Dimension = int | str | None  # fixed, named or free


@dataclass(frozen=True)
class Port:
    """One input or output. For a sequence or a map, `datatype` and `shape` describe the elements."""

    name: str
    datatype: str  # the protocol's name, or ONNX's own for a type that the protocol lacks
    shape: tuple[Dimension, ...] | None  # None: the rank is unknown
    kind: Literal["tensor", "sequence", "map", "sequence_of_maps"] = "tensor"
    key_datatype: str | None = None
    optional: bool = False

    def to_json(self) -> dict[str, Any]:
        shape = None if self.shape is None else [-1 if size is None else size for size in self.shape]
        described: dict[str, Any] = {"name": self.name, "datatype": self.datatype, "shape": shape}
        if self.kind != "tensor":
            described["kind"] = self.kind
        if self.key_datatype:
            described["key_datatype"] = self.key_datatype
        if self.optional:
            described["optional"] = True
        return described

    @classmethod
    def from_json(cls, described: dict[str, Any]) -> Self:
        sizes = described["shape"]
        shape = None if sizes is None else tuple(None if size == -1 else size for size in sizes)
        return cls(**{**described, "shape": shape})


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {"inputs": [p.to_json() for p in self.inputs], "outputs": [p.to_json() for p in self.outputs]}

    @classmethod
    def from_json(cls, described: dict[str, Any]) -> Self:
        return cls(*(tuple(map(Port.from_json, described[side])) for side in ("inputs", "outputs")))
