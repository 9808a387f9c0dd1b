"""Reads the declarations of C++ ops from a shared library, and calls their shape checks.

The library is opserve's own or any other that was built on its headers; opserve/library.h has the functions
that are called here. Runs in the fork server, in workers, and in the user's process for the builder.
"""

import ctypes
import importlib.util
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opserve_ops.datatypes import BY_ONNX
from opserve_ops.declarations import Attribute, Declaration, OpError, Parameter, Shape

if TYPE_CHECKING:
    import onnx

PORTABLE_OPSET = 21
_UNKNOWN = -1


def library_path() -> str:
    """The shared library of compiled ops, for `SessionOptions.register_custom_ops_library`."""
    bridge = importlib.util.find_spec("opserve_ops._bridge")
    if bridge is None or bridge.origin is None:
        raise OpError("The compiled ops have not been built; install opserve with pip.")
    return str(Path(bridge.origin).with_name("libopserve_ops.so"))


@dataclass(frozen=True, kw_only=True)
class CompiledOp(Declaration):
    backend = "cpp"
    library: ctypes.CDLL
    index: int

    @property
    def add_ops_address(self) -> int:
        return ctypes.cast(self.library.OpserveAddOpsV1, ctypes.c_void_p).value or 0

    def setup(self, shapes: Sequence[Shape | None], attributes: Mapping[str, Any]) -> Sequence[Shape | None]:
        ranked = [shape for shape in shapes if shape is not None]
        if len(ranked) < len(shapes):
            self._ask("OpservePortableV1", *attributes.values())  # still checks the attributes
            return [None] * len(self.outputs)
        names = dict.fromkeys(size for shape in ranked for size in shape if isinstance(size, str))
        symbols: dict[int, Any] = {_UNKNOWN - number: name for number, name in enumerate([None, *names])}
        codes = {name: code for code, name in symbols.items()}
        coded = [[codes.get(size, size) for size in shape] for shape in ranked]
        try:
            outputs = self._ask("OpserveSetupV1", *attributes.values(), coded)
        except OpError as error:
            named = re.sub(r"#(\d+)", lambda found: symbols.get(-int(found[1])) or found[0], str(error))
            raise OpError(named) from None
        return [tuple(size if size >= 0 else symbols.get(size) for size in shape) for shape in outputs]

    def portable(self, attributes: Mapping[str, Any] = {}) -> "onnx.FunctionProto":
        from onnx import AttributeProto, helper, parser

        values = self.complete_attributes(attributes)
        inputs, outputs = (", ".join(p.name for p in side) for side in (self.inputs, self.outputs))
        if not (body := self._ask("OpservePortableV1", *values.values())).strip():
            raise OpError(f"{self.name} has no portable form; give it a portable() member")
        try:
            function = parser.parse_function(
                f'<domain: "{self.domain}", opset_import: ["": {PORTABLE_OPSET}]> '
                f"{self.name} ({inputs}) => ({outputs}) {{ {body} }}"
            )
        except parser.ParseError:
            raise OpError(f"The portable() of {self.name} is not in ONNX's text syntax; correct it") from None
        made = {name for node in function.node for name in node.output}
        if missing := [name for name in function.output if name not in made]:
            raise OpError(f"The portable() of {self.name} never gives the output {missing[0]}; correct it")
        kinds = {declared.name: getattr(AttributeProto, declared.kind) for declared in self.attributes}
        for attribute in (attribute for node in function.node for attribute in node.attribute):
            if name := attribute.ref_attr_name:
                if name not in kinds:
                    raise OpError(f"The portable() of {self.name} reads @{name}, which it lacks; correct it")
                attribute.CopyFrom(helper.make_attribute(attribute.name, values[name], attr_type=kinds[name]))
        return function

    def _ask(self, function: str, *arguments: Any) -> Any:
        words = [word for argument in arguments for word in _encode(argument)]
        array = (ctypes.c_int64 * len(words))(*words)
        return _answer(getattr(self.library, function), ctypes.c_size_t(self.index), array)


def declares_its_ops(library: ctypes.CDLL) -> bool:
    return hasattr(library, "OpserveDeclarationsV1")


def read_library(library: ctypes.CDLL) -> list[CompiledOp]:
    return [
        CompiledOp(
            name=fields["name"],
            domain=fields["domain"],
            doc=fields["doc"],
            inputs=tuple(map(_parameter, fields["inputs"])),
            outputs=tuple(map(_parameter, fields["outputs"])),
            attributes=tuple(map(_attribute, fields["attributes"])),
            rowwise=fields["rowwise"],
            library=library,
            index=index,
        )
        for index, fields in enumerate(_answer(library.OpserveDeclarationsV1))
    ]


def vector_instructions() -> str:
    """What the compiled ops use in this process: baseline, avx2 or avx512."""
    function = ctypes.CDLL(library_path()).OpserveSimdV1
    function.restype = ctypes.c_char_p
    return str(function().decode())


def _answer(function: Any, *arguments: Any) -> Any:
    function.restype = ctypes.c_char_p
    answer = json.loads(function(*arguments))
    if "error" in answer:
        raise OpError(answer["error"])
    return answer["result"]


def _encode(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, float):
        yield int(np.float32(value).view(np.uint32))
    else:
        items = value.encode() if isinstance(value, str) else value
        yield len(items)
        for item in items:
            yield from _encode(item)


def _parameter(fields: Mapping[str, Any]) -> Parameter:
    datatypes = tuple(BY_ONNX[code].name for code in fields["types"])
    return Parameter(fields["name"], datatypes, fields["type_like"], doc=fields["doc"])


def _attribute(fields: Mapping[str, Any]) -> Attribute:
    default = fields["default"]
    if default is not None and fields["kind"].startswith("FLOAT"):
        default = np.array(default, np.uint32).view(np.float32).tolist()
    return Attribute(fields["name"], fields["kind"], default, fields["doc"])
