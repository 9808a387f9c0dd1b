"""Describes one version of an operator in one form, whether ONNX, the runtime or opserve declares it.

Runs in a worker or the user's process.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import AttributeProto, helper
from onnx.defs import OpSchema

from opserve.graph.choices import choices_for
from opserve.graph.constants import write_floats
from opserve.graph.value_types import name_type
from opserve_ops.declarations import Declaration

ML_DOMAIN = "ai.onnx.ml"
_STRINGS = (AttributeProto.STRING, AttributeProto.STRINGS)
UNBOUNDED = 2**31 - 1
KIND_NAMES = {code: name.lower() for name, code in AttributeProto.AttributeType.items() if code}


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def domain_label(domain: str) -> str:
    return domain or "ai.onnx"


@dataclass(frozen=True)
class ParameterSchema:
    name: str
    doc: str
    type_name: str  # such as T, or a type string
    types: frozenset[str]  # empty: anything
    optional: bool
    variadic: bool
    homogeneous: bool

    def group(self, position: int) -> str:
        """A node's inputs and outputs of one group must have one type."""
        return self.type_name if self.homogeneous or not self.variadic else f"#{position}"


@dataclass(frozen=True)
class AttributeSchema:
    doc: str
    kind: int  # AttributeProto.AttributeType
    required: bool
    default: AttributeProto


@dataclass(frozen=True)
class Operator:
    name: str
    domain: str
    doc: str
    since: int
    inputs: tuple[ParameterSchema, ...]
    outputs: tuple[ParameterSchema, ...]
    input_counts: range
    output_counts: range
    attributes: dict[str, AttributeSchema] | None  # None: there is no schema here
    schema: OpSchema | None = None  # ONNX's own, which infers shapes
    declaration: Declaration | None = None

    @property
    def label(self) -> str:
        """The name, with the domain where a standard operator may have the same name."""
        return f"{self.domain}.{self.name}" if self.domain == "com.microsoft" else self.name

    def input_at(self, position: int) -> ParameterSchema:
        return self.inputs[min(position, len(self.inputs) - 1)]

    def output_at(self, position: int) -> ParameterSchema:
        return self.outputs[min(position, len(self.outputs) - 1)]


def from_schema(schema: Any, declaration: Declaration | None = None) -> Operator:
    """Takes an OpSchema of onnx or of onnxruntime."""
    ours = isinstance(schema, OpSchema)
    return Operator(
        name=schema.name,
        domain=schema.domain,
        doc=(schema.doc or "").strip(),
        since=schema.since_version,
        inputs=tuple(_parameter(formal, ours) for formal in schema.inputs),
        outputs=tuple(_parameter(formal, ours) for formal in schema.outputs),
        input_counts=range(schema.min_input, schema.max_input + 1),
        output_counts=range(schema.min_output, schema.max_output + 1),
        attributes={name: _attribute(found) for name, found in sorted(schema.attributes.items())},
        schema=schema if ours and declaration is None else None,
        declaration=declaration,
    )


def undeclared(name: str, domain: str) -> Operator:
    """An operator whose schema only the runtime will see, such as one from someone else's library."""
    anything = (ParameterSchema("", "", "", frozenset(), optional=False, variadic=True, homogeneous=False),)
    return Operator(
        name, domain, "", 1, anything, anything, range(UNBOUNDED + 1), range(1, UNBOUNDED + 1), None
    )


def _parameter(formal: Any, from_onnx: bool) -> ParameterSchema:
    return ParameterSchema(
        name=formal.name,
        doc=formal.description,
        type_name=formal.type_str if from_onnx else formal.typeStr,
        types=frozenset(formal.types),
        optional=formal.option.name == "Optional",
        variadic=formal.option.name == "Variadic",
        homogeneous=formal.is_homogeneous if from_onnx else formal.isHomogeneous,
    )


def _attribute(found: Any) -> AttributeSchema:
    default = AttributeProto.FromString(found._default_value)  # the runtime's schemas give it no other way
    return AttributeSchema(found.description, int(found.type), found.required, default)


def describe(operator: Operator) -> dict[str, Any]:
    """The operator as JSON. A parameter's `type` is a datatype, or a key of `types`."""
    parameters = (*operator.inputs, *operator.outputs)
    variables = {p.type_name: sorted(map(name_type, p.types)) for p in parameters if "(" not in p.type_name}
    return {
        "name": operator.name,
        "domain": domain_label(operator.domain),
        "since": operator.since,
        "doc": operator.doc,
        "inputs": list(map(_describe_parameter, operator.inputs)),
        "outputs": list(map(_describe_parameter, operator.outputs)),
        "attributes": [_describe_attribute(operator, *item) for item in (operator.attributes or {}).items()],
        "types": variables,
    }


def _describe_parameter(parameter: ParameterSchema) -> dict[str, Any]:
    flags = {"optional": parameter.optional, "variadic": parameter.variadic}
    return {"name": parameter.name, "type": name_type(parameter.type_name), **flags, "doc": parameter.doc}


def _describe_attribute(operator: Operator, name: str, attribute: AttributeSchema) -> dict[str, Any]:
    described = {"name": name, "type": KIND_NAMES[attribute.kind], "required": attribute.required}
    default = attribute.default
    match default.type:
        case AttributeProto.INT | AttributeProto.INTS:
            described["default"] = helper.get_attribute_value(default)
        case AttributeProto.FLOAT | AttributeProto.FLOATS:
            described["default"] = write_floats(np.array(helper.get_attribute_value(default), np.float32))
        case AttributeProto.STRING:
            described["default"] = default.s.decode()
        case AttributeProto.STRINGS:
            described["default"] = [text.decode() for text in default.strings]
    if attribute.kind in _STRINGS and (values := choices_for(operator.domain, operator.name, name)):
        described["values"] = values
    return {**described, "doc": attribute.doc}
