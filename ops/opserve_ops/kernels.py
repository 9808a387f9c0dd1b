"""Checks the OpenCL kernels that a spec declares, and stores them in a model's metadata.

Nothing here calls OpenCL: `opencl/` does that. Runs in a worker or the user's process.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from opserve_ops import graphs, layouts
from opserve_ops.datatypes import DATATYPES
from opserve_ops.declarations import (
    Attribute,
    Declaration,
    Dimension,
    OpError,
    Parameter,
    Shape,
    attribute_kind,
    check_names,
)

if TYPE_CHECKING:
    import onnx

KERNEL_DOMAIN = "ai.opserve.kernels"
METADATA_KEY = "opserve.kernels"

_TEXT_FIELDS = ("language", "source", "entry", "options", "device", "doc")
_FIELDS = (*_TEXT_FIELDS, "args", "inputs", "outputs", "attributes", "global", "local", "rowwise")
_BINDINGS = ("input", "output", "dim", "attribute", "local")
_NUMERIC = [name for name in DATATYPES if name != "BYTES"]
_MOST_ARGUMENTS = 128


class KernelError(OpError):
    """`field` is a JSON pointer from the kernel's entry to what is wrong, such as /args/2."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class Argument(NamedTuple):
    kind: str  # one of _BINDINGS
    value: Any


@dataclass(frozen=True, kw_only=True)
class KernelOp(Declaration):
    backend = "opencl"
    source: str
    entry: str
    options: str
    device: str
    arguments: tuple[Argument, ...]
    global_size: Shape | None
    local_size: Shape | None

    def setup(self, shapes: Sequence[Shape | None], attributes: Mapping[str, Any]) -> Sequence[Shape | None]:
        sizes = layouts.bind_sizes(self.inputs, shapes, attributes)
        own = {size: size for shape in shapes for size in shape or () if isinstance(size, str)}
        if None not in shapes:
            self.check_sizes(own)
        return layouts.output_shapes(self.outputs, shapes, {**own, **sizes})

    def undeclared_sizes(self) -> set[str]:
        """The names in its sizes that neither its `inputs` nor its integer attributes give."""
        declared = layouts.bind_sizes(self.inputs, [None] * len(self.inputs), self.complete_attributes({}))
        used: list[Dimension] = [
            *(size for output in self.outputs for size in output.shape or ()),
            *(argument.value for argument in self.arguments if argument.kind in ("dim", "local")),
            *(self.global_size or ()),
            *(self.local_size or ()),
        ]
        return {name for size in used if size not in declared for name in layouts.names_in(size)} - {
            *declared
        }

    def check_sizes(self, dimensions: Collection[str] = ()) -> None:
        """`dimensions` are the names of a node's input dimensions."""
        for name in sorted(self.undeclared_sizes() - {*dimensions}):
            raise OpError(
                f"kernel '{self.name}' uses the size '{name}', which is not a dimension of its inputs; "
                f'name it in the kernel\'s "inputs", such as [{{"shape": ["{name}", 4]}}]'
            )


def declare_kernel(name: str, fields: Any) -> KernelOp:
    """Checks one entry of a spec's `kernels`. Raises KernelError."""

    def checked(field: str, parse: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return parse(*arguments)
        except OpError as error:
            raise KernelError(f"kernel '{name}': {error}", field) from None

    checked("", _check_fields, name, fields)
    text = {key: checked(f"/{key}", _text, fields, key) for key in _TEXT_FIELDS}
    attributes = checked("/attributes", _attributes, fields.get("attributes", {}))
    arguments = tuple(
        checked(f"/args/{index}", _argument, binding, attributes)
        for index, binding in enumerate(fields["args"])
    )
    inputs = checked("/inputs", _inputs, fields.get("inputs"), arguments)
    outputs = checked("/outputs", _outputs, fields["outputs"], inputs)
    checked("/args", _check_bindings, arguments, len(inputs), len(outputs))
    global_size = checked("/global", _work_size, fields, "global", None)
    return KernelOp(
        name=name,
        domain=KERNEL_DOMAIN,
        doc=text["doc"],
        inputs=inputs,
        outputs=outputs,
        attributes=attributes,
        rowwise=fields.get("rowwise", False),
        source=text["source"].removeprefix("\ufeff"),
        entry=text["entry"],
        options=text["options"],
        device=text["device"],
        arguments=arguments,
        global_size=global_size,
        local_size=checked("/local", _work_size, fields, "local", len(global_size or [None])),
    )


def read_kernels(model: "onnx.ModelProto") -> dict[str, Any]:
    """The entries of `kernels` that the model carries, unchecked."""
    texts = [entry.value for entry in model.metadata_props if entry.key == METADATA_KEY]
    try:
        kernels = json.loads(texts[-1]) if texts else {}
    except (ValueError, RecursionError):
        kernels = None
    if not isinstance(kernels, dict):
        raise OpError(
            f"The model's '{METADATA_KEY}' metadata is not a JSON object; build it again from its spec."
        )
    return kernels


def write_kernels(model: "onnx.ModelProto", kernels: Mapping[str, Any]) -> None:
    for entry in [entry for entry in model.metadata_props if entry.key == METADATA_KEY]:
        model.metadata_props.remove(entry)
    if kernels:
        complete = {name: _with_input_shapes(model, name, fields) for name, fields in kernels.items()}
        model.metadata_props.add(key=METADATA_KEY, value=json.dumps(complete, sort_keys=True))


def _with_input_shapes(model: "onnx.ModelProto", name: str, fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Writes down which axes a kernel means by the graph's dimension names, which inlining may change."""
    op = declare_kernel(name, fields)
    if not (borrowed := op.undeclared_sizes()):
        return fields
    names = graphs.dimension_names(model)
    nodes = [node for node in graphs.all_nodes(model) if (node.domain, node.op_type) == (KERNEL_DOMAIN, name)]
    inputs = []
    for index, layout in enumerate(fields.get("inputs") or [{}] * len(op.inputs)):
        shapes = {
            tuple(size if size in borrowed else None for size in names.get(value, ()))
            for node in nodes
            for value in node.input[index : index + 1]
        }
        layout = layout if isinstance(layout, Mapping) else {"datatype": layout}
        if len(shapes) == 1 and any(shape := shapes.pop()) and not {"shape", "like"} & layout.keys():
            layout = {**layout, "shape": shape}
        inputs.append(layout)
    return {**fields, "inputs": inputs}


def _check_fields(name: str, fields: Any) -> None:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise OpError("a kernel's name is made of letters, digits and underscores")
    if not isinstance(fields, Mapping):
        raise OpError('it must be an object with "source", "args" and "outputs"')
    check_names(fields, _FIELDS, "there is no field")
    for required in ("source", "args", "outputs"):
        if required not in fields:
            raise OpError(f'"{required}" is missing')
    if not isinstance(fields["args"], list | tuple) or len(fields["args"]) > _MOST_ARGUMENTS:
        raise OpError(f'"args" must be a list of at most {_MOST_ARGUMENTS} bindings')
    if not isinstance(fields.get("rowwise", False), bool):
        raise OpError('"rowwise" must be true or false')


def _text(fields: Mapping[str, Any], key: str) -> str:
    value = fields.get(key, "")
    if not isinstance(value, str) or "\0" in value:
        raise OpError(f'"{key}" must be text')
    if key == "language" and value.lower() not in ("", "opencl"):
        raise OpError(f'the only language is "opencl", not "{value}"')
    return value


def _attributes(defaults: Any) -> tuple[Attribute, ...]:
    if not isinstance(defaults, Mapping) or not all(isinstance(v, int | float) for v in defaults.values()):
        raise OpError('"attributes" must give each one\'s default number, such as {"alpha": 1.0}')
    return tuple(Attribute(name, attribute_kind(default), default) for name, default in defaults.items())


def _argument(binding: Any, attributes: Sequence[Attribute]) -> Argument:
    if not isinstance(binding, Mapping) or len(binding) != 1:
        raise OpError(f'each of "args" has one key, out of {", ".join(_BINDINGS)}, such as {{"input": 0}}')
    check_names(binding, _BINDINGS, "there is no binding")
    [(kind, value)] = binding.items()
    if kind == "attribute":
        check_names([value], [declared.name for declared in attributes], '"attributes" gives no default for')
    elif kind in ("input", "output"):
        if type(value) is not int or not 0 <= value < _MOST_ARGUMENTS:
            raise OpError(f'"{kind}" takes a position, counted from 0')
    elif not isinstance(value, str) and (type(value) is not int or value < 0):
        raise OpError(f'"{kind}" takes a size, such as 4, "N" or "N * 4"')
    return Argument(kind, value)


def _inputs(given: Any, arguments: Sequence[Argument]) -> tuple[Parameter, ...]:
    if given is None:
        given = [{}] * (1 + max((a.value for a in arguments if a.kind == "input"), default=0))
    if not isinstance(given, list | tuple) or not 0 < len(given) <= _MOST_ARGUMENTS:
        raise OpError('"inputs" must be a list, such as [{"datatype": "FP32", "shape": ["N", 4]}]')
    typed = [
        {"datatype": _NUMERIC, **layout} if isinstance(layout, Mapping) and "like" not in layout else layout
        for layout in given
    ]
    return _without_strings(layouts.parse_inputs(typed, [f"input{index}" for index in range(len(given))]))


def _outputs(given: Any, inputs: Sequence[Parameter]) -> tuple[Parameter, ...]:
    outputs = layouts.parse_outputs(given, inputs)
    for output in outputs:
        if output.shape_like is None and (output.shape is None or None in output.shape):
            raise OpError(f'\'{output.name}\' needs "like", or a "shape" with every size given')
    return _without_strings(outputs)


def _without_strings(parameters: tuple[Parameter, ...]) -> tuple[Parameter, ...]:
    if any("BYTES" in parameter.datatypes for parameter in parameters):
        raise OpError("a kernel cannot take or give strings")
    return parameters


def _check_bindings(arguments: Sequence[Argument], input_count: int, output_count: int) -> None:
    for kind, count in (("input", input_count), ("output", output_count)):
        for argument in arguments:
            if argument.kind == kind and argument.value >= count:
                raise OpError(f'"args" binds {kind} {argument.value}, but "{kind}s" lists {count}')
    for index in range(output_count):
        if Argument("output", index) not in arguments:
            raise OpError(f'nothing would write output {index}; add {{"output": {index}}} to "args"')


def _work_size(fields: Mapping[str, Any], key: str, rank: int | None) -> Shape | None:
    if fields.get(key) is None:
        return None
    size = layouts.parse_shape(fields[key], f'"{key}"')
    if None in size or not 1 <= len(size) <= 3:
        raise OpError(f'"{key}" must list one to three sizes')
    if rank not in (None, len(size)):
        raise OpError(f'"local" must list as many sizes as "global" does, which is {rank}')
    return size
