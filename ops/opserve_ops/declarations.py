"""Defines an op's declaration: its inputs, outputs and attributes, and the checks of a node against them.

The catalogue, specs, the builder and sessions all read declarations. Runs in the fork server, in workers
and in the user's process.
"""

import difflib
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np

from opserve_ops.datatypes import DATATYPES

if TYPE_CHECKING:
    import onnx

OPSERVE_DOMAIN = "ai.opserve"
USER_DOMAIN = "user"

Dimension = int | str | None
Shape = tuple[Dimension, ...]

_log = logging.getLogger(__name__)
# Attribute kinds, as ONNX names them.
_KIND_WORDS = {
    "INT": "an integer",
    "FLOAT": "a number",
    "STRING": "a string",
    "INTS": "a list of integers",
    "FLOATS": "a list of numbers",
}


class OpError(Exception):
    """An op is wrongly declared, loaded or used. The message is fit to show to a client."""


class TensorInfo(NamedTuple):
    """What is known of a tensor before a run. None means unknown."""

    datatype: str | None
    shape: Shape | None


@dataclass(frozen=True)
class Parameter:
    """An input or an output. `type_like` and `shape_like` are positions of inputs."""

    name: str
    datatypes: tuple[str, ...] = ()
    type_like: int | None = None
    shape: Shape | None = None
    shape_like: int | None = None
    optional: bool = False
    doc: str = ""


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: str  # a key of _KIND_WORDS
    default: Any = None  # None when a node must give it
    doc: str = ""

    def convert(self, value: Any) -> Any:
        try:
            return _convert(self.kind, value)
        except (TypeError, ValueError, OverflowError):
            raise OpError(f"attribute '{self.name}' must be {_KIND_WORDS[self.kind]}") from None


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """Each back end subclasses this, and supplies the setup step."""

    backend: ClassVar[Literal["cpp", "python", "opencl"]]
    name: str
    domain: str
    doc: str
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    attributes: tuple[Attribute, ...]
    rowwise: bool

    def setup(self, shapes: Sequence[Shape | None], attributes: Mapping[str, Any]) -> Sequence[Shape | None]:
        """Checks the inputs' shapes, which may be symbolic or unknown, and gives the outputs'."""
        raise NotImplementedError

    def portable(self, attributes: Mapping[str, Any] = {}) -> "onnx.FunctionProto | None":
        """The op's meaning in standard ops, with these attribute values filled in. Compiled ops have one."""
        return None

    def infer(self, inputs: Sequence[TensorInfo | None], attributes: Mapping[str, Any]) -> list[TensorInfo]:
        """The outputs of a node. None stands for an input that the node leaves out."""
        self.check_input_count([given is not None for given in inputs])
        padded = [given or TensorInfo(None, None) for given in inputs]
        padded += [TensorInfo(None, None)] * (len(self.inputs) - len(inputs))
        chosen = self.check_datatypes([given.datatype for given in padded])
        shapes = self.setup([given.shape for given in padded], self.complete_attributes(attributes))
        return [
            TensorInfo(output.datatypes[0] if output.type_like is None else chosen[output.type_like], shape)
            for output, shape in zip(self.outputs, shapes, strict=True)
        ]

    def check_input_count(self, present: Sequence[bool]) -> None:
        missing = any(
            not (declared.optional or any(present[index : index + 1]))
            for index, declared in enumerate(self.inputs)
        )
        if missing or len(present) > len(self.inputs):
            names = ", ".join(declared.name for declared in self.inputs)
            raise OpError(f"{self.name} takes the inputs ({names}), but was given {sum(present)}")

    def check_datatypes(self, datatypes: Sequence[str | None]) -> list[str | None]:
        """Returns each input's type, where it is given or follows from the others."""
        chosen = list(datatypes)
        for index, (declared, given) in enumerate(zip(self.inputs, datatypes, strict=True)):
            leader = index if declared.type_like is None else declared.type_like
            allowed = self.inputs[leader].datatypes
            if given is not None and given not in allowed:
                raise OpError(f"input '{declared.name}' must be {' or '.join(allowed)}, not {given}; cast it")
            chosen[leader] = chosen[leader] or given or (allowed[0] if len(allowed) == 1 else None)
            if given not in (None, chosen[leader]):
                raise OpError(
                    f"inputs '{self.inputs[leader].name}' and '{declared.name}' must have one type, "
                    f"but are {chosen[leader]} and {given}; cast one"
                )
        return chosen

    def check_attribute_names(self, names: Iterable[str]) -> None:
        check_names(names, [declared.name for declared in self.attributes], f"{self.name} has no attribute")

    def complete_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute's value, as plain Python, with defaults for those not given."""
        self.check_attribute_names(given)
        values = {}
        for declared in self.attributes:
            value = given.get(declared.name, declared.default)
            if value is None:
                raise OpError(f"{self.name} needs the attribute '{declared.name}'")
            values[declared.name] = declared.convert(value)
        return values


def check_names(given: Iterable[Any], known: Sequence[str], complaint: str) -> None:
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, 1)
            hint = f"did you mean '{nearest[0]}'?" if nearest else f"there are: {', '.join(known) or 'none'}"
            raise OpError(f"{complaint} '{name}'; {hint}")


def parse_datatype(name: Any) -> str:
    """FP32 for "FP32", "fp32", "float32", "float" or np.float32, as in specs and the builder."""
    if isinstance(name, type | np.dtype):
        name = np.dtype(name).name
    spellings = {datatype.numpy.name.upper(): datatype.name for datatype in DATATYPES.values()}
    spellings |= {"HALF": "FP16", "FLOAT": "FP32", "DOUBLE": "FP64", "STR": "BYTES", "STRING": "BYTES"}
    spelled = spellings.get(str(name).upper(), str(name).upper())
    check_names([spelled], list(DATATYPES), "there is no datatype")
    return spelled


def attribute_kind(default: Any) -> str:
    for kind in _KIND_WORDS:
        try:
            _convert(kind, default)
        except (TypeError, ValueError, OverflowError):
            continue
        return kind
    raise OpError(f"an attribute is a number, a string or a list of numbers, not {default!r}")


def _convert(kind: str, value: Any) -> Any:
    if kind == "INT" and isinstance(value, Integral) and -(2**63) <= int(value) < 2**63:
        return int(value)
    if kind == "FLOAT" and isinstance(value, Real):
        return float(value)
    if kind == "STRING" and isinstance(value, str | bytes):
        return value.decode() if isinstance(value, bytes) else value
    if kind in ("INTS", "FLOATS") and not isinstance(value, str | bytes | Mapping):
        return [_convert(kind.removesuffix("S"), item) for item in value]
    raise TypeError


def describe_failure(error: BaseException) -> str:
    """What a client is told when an op's Python code raises. The traceback goes to the debug log."""
    if isinstance(error, OpError):
        return str(error)
    _log.debug("An op raised an exception", exc_info=error)
    text = without_folders(f"{type(error).__name__}: {error}")
    return text.encode(errors="replace").decode()


def without_folders(text: str) -> str:
    return re.sub(r"(?<![\w:/])(?:/[\w.@+-]+)+/(?=[\w.])", "", text)
