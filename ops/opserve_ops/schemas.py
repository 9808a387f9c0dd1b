"""Converts an op's declaration to an ONNX operator schema. Runs in a worker or the user's process."""

from onnx import TensorProto, helper
from onnx.defs import OpSchema

from opserve_ops.datatypes import DATATYPES
from opserve_ops.declarations import Attribute, Declaration, Parameter


def make_schema(op: Declaration) -> OpSchema:
    """An input with a choice of types gets a type variable: T, or T1, T2 and so on."""
    free = [index for index, declared in enumerate(op.inputs) if len(declared.datatypes) > 1]
    variables = {index: "T" if len(free) == 1 else f"T{number}" for number, index in enumerate(free, 1)}
    input_types: list[str] = []

    def type_of(parameter: Parameter) -> str:
        like = parameter.type_like
        return _tensor_type(parameter.datatypes[0]) if like is None else input_types[like]

    for index, declared in enumerate(op.inputs):
        input_types.append(variables.get(index) or type_of(declared))
    return OpSchema(
        op.name,
        op.domain,
        1,
        op.doc,
        inputs=[_formal(*pair) for pair in zip(op.inputs, input_types, strict=True)],
        outputs=[_formal(declared, type_of(declared)) for declared in op.outputs],
        type_constraints=[
            (name, [_tensor_type(datatype) for datatype in op.inputs[index].datatypes], "")
            for index, name in variables.items()
        ],
        attributes=[_attribute(declared) for declared in op.attributes],
    )


def _tensor_type(datatype: str) -> str:
    return f"tensor({TensorProto.DataType.Name(DATATYPES[datatype].onnx).lower()})"


def _formal(parameter: Parameter, type_name: str) -> OpSchema.FormalParameter:
    options = OpSchema.FormalParameterOption
    option = options.Optional if parameter.optional else options.Single
    return OpSchema.FormalParameter(parameter.name, type_name, parameter.doc, param_option=option)


def _attribute(declared: Attribute) -> OpSchema.Attribute:
    kind = getattr(OpSchema.AttrType, declared.kind)
    if declared.default is None:
        return OpSchema.Attribute(declared.name, kind, declared.doc, required=True)
    default = helper.make_attribute(declared.name, declared.default, attr_type=int(kind))
    return OpSchema.Attribute(declared.name, default, declared.doc)
