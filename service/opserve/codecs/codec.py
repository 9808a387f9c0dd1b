"""What the three request formats share: a model's interface, and the checks against it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opserve.errors import BadRequest
from opserve.signature import Dimension, Port, Signature
from opserve.values import Shape, Values
from opserve_ops.datatypes import DATATYPES, Datatype

Reshape = Callable[[Shape], Shape | None]  # None for a shape that it does not apply to


@dataclass(frozen=True)
class Interface:
    """One model version as its callers see it."""

    name: str
    version: int
    signature: Signature
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Where a Triton configuration shows a tensor in another shape than the model's own.
    input_reshapes: Mapping[str, Reshape] = field(default_factory=dict)
    output_reshapes: Mapping[str, Reshape] = field(default_factory=dict)
    listed_outputs: tuple[str, ...] = ()  # a Triton configuration's, which /v2 gives unless asked for others


@dataclass(frozen=True, slots=True)
class Order:
    """What a request asks for besides giving inputs. A format may add what its reply needs."""

    outputs: tuple[str, ...]
    timeout: float | None = None


class Codec(ABC):
    """One request format for one model version."""

    def __init__(self, interface: Interface) -> None:
        self.interface = interface
        self.inputs = {port.name: port for port in interface.signature.inputs}
        self.outputs = {port.name: port for port in interface.signature.outputs}

    @abstractmethod
    def decode(self, body: bytes, json_length: int | None) -> tuple[Values, Order]:
        """`json_length` says where binary tensors begin, if there are any."""

    @abstractmethod
    def encode(
        self, outputs: Values, order: Any, request_id: bytes, extra: bytes
    ) -> tuple[bytes, int | None]:
        """The reply to `order`, and its `json_length`. `extra` is more members, each after a comma."""

    def check_input_names(self, names: Collection[str]) -> None:
        seen = set()
        for name in names:
            if name not in self.inputs or name in seen:
                raise self._wrong_inputs(
                    f"Input {name[:200]!r} is {'repeated' if name in seen else 'unknown'}"
                )
            seen.add(name)
        if missing := [p.name for p in self.inputs.values() if not p.optional and p.name not in seen]:
            raise self._wrong_inputs(f"No value came for {_listed(missing)}")

    def choose_outputs(self, names: Any) -> tuple[str, ...]:
        if names is None or names == []:
            return tuple(self.outputs)
        known = f"the model's outputs are {_listed(self.outputs)}"
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise BadRequest(f'"outputs" must be a list that names outputs; {known}.', code="invalid_outputs")
        for name in names:
            if name not in self.outputs:
                raise BadRequest(f"Output {name[:200]!r} is unknown; {known}.", code="invalid_outputs")
        return tuple(dict.fromkeys(names))

    def only_input(self) -> str | None:
        required = [port.name for port in self.inputs.values() if not port.optional] or list(self.inputs)
        return required[0] if len(required) == 1 else None

    def _wrong_inputs(self, fault: str) -> BadRequest:
        names = ", ".join(repr(p.name) + " (optional)" * p.optional for p in self.inputs.values())
        return BadRequest(f"{fault}; the model's inputs are: {names or 'none'}.", code="invalid_inputs")


def datatype_of(port: Port) -> Datatype:
    if port.datatype not in DATATYPES:
        raise BadRequest(
            f"Input {port.name!r} has the type {port.datatype}, which requests cannot carry; "
            "give the model an input of another type and a Cast.",
            code="unsupported_type",
        )
    return DATATYPES[port.datatype]


def shape_fits(declared: tuple[Dimension, ...] | None, shape: Shape) -> bool:
    if declared is None:
        return True
    if len(declared) != len(shape):
        return False
    return all(want == size or type(want) is not int for want, size in zip(declared, shape, strict=True))


def fit_shape(port: Port, shape: Shape) -> Shape:
    """The shape in which the model takes a tensor that arrived in `shape`.

    Clients disagree on whether a column is [N] or [N, 1], and a scalar [] or [1], so either form does.
    """
    declared = port.shape
    if declared is None or shape_fits(declared, shape):
        return shape
    if len(shape) == 1 and shape_fits(declared, (*shape, 1)):
        return (*shape, 1)
    if len(shape) <= 2 and shape[-1:] == (1,) and shape_fits(declared, shape[:-1]):
        return shape[:-1]
    if not shape and shape_fits(declared, (1,)):
        return (1,)
    if not math.prod(shape):  # an empty JSON list cannot show the dimensions inside it
        completed = (*shape, *(size if type(size) is int else 0 for size in declared[len(shape) :]))
        if shape_fits(declared, completed):
            return completed
    expected = ", ".join("any" if size is None else str(size) for size in declared)
    remedy = "; wrap it in one more list for the batch" if shape_fits(declared, (1, *shape)) else ""
    raise BadRequest(
        f"Input {port.name!r} must have the shape [{expected}], but {list(shape)} arrived{remedy}.",
        code="invalid_shape",
    )


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names))
