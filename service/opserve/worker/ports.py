"""A graph's inputs and outputs as a Signature."""

import re
from dataclasses import replace

import onnx
import onnxruntime

from opserve.errors import Problem
from opserve.signature import Dimension, Port, Signature
from opserve_ops.datatypes import BY_ONNX, DATATYPES

UNDEFINED = "UNDEFINED"


def read_signature(graph: onnx.GraphProto, inferred: onnx.GraphProto) -> Signature:
    """Inputs as `graph` declares them, and outputs as shape inference has completed them."""
    defaults = {tensor.name for tensor in graph.initializer}
    defaults.update(sparse.values.name for sparse in graph.sparse_initializer)
    inputs = [_port(value.name, value.type) for value in graph.input]
    return Signature(
        tuple(replace(port, optional=True) if port.name in defaults else port for port in inputs),
        tuple(_port(value.name, value.type) for value in inferred.output),
    )


def without_defaults(signature: Signature, graph: onnx.GraphProto) -> Signature:
    """Before IR version 4 every weight had to be listed as an input, and none can be overridden."""
    weights = {tensor.name for tensor in graph.initializer}
    return replace(signature, inputs=tuple(port for port in signature.inputs if port.name not in weights))


def complete_signature(signature: Signature, session: onnxruntime.InferenceSession) -> Signature:
    """Fills in the outputs that the file leaves untyped and that only the runtime can infer."""
    types = {output.name: output.type for output in session.get_outputs()}

    def complete(port: Port) -> Port:
        element = re.fullmatch(r"tensor\((\w+)\)", types.get(port.name, ""))
        if port.datatype != UNDEFINED or not element:
            return port
        return replace(port, datatype=_datatype(onnx.TensorProto.DataType.Value(element[1].upper())))

    return replace(signature, outputs=tuple(map(complete, signature.outputs)))


def type_warnings(signature: Signature) -> list[Problem]:
    return [
        Problem(
            "warning",
            "unsupported_datatype",
            f"The {side} '{port.name}' has the type {port.datatype}, which the protocol cannot carry: "
            "convert it inside the model, with a Cast for instance.",
        )
        for side, ports in (("input", signature.inputs), ("output", signature.outputs))
        for port in ports
        if port.datatype not in DATATYPES and port.datatype != UNDEFINED
    ]


def _port(name: str, declared: onnx.TypeProto) -> Port:
    match declared.WhichOneof("value"):
        case None:
            return Port(name, UNDEFINED, None)
        case "tensor_type":
            return Port(name, _datatype(declared.tensor_type.elem_type), _shape(declared.tensor_type))
        case "optional_type":
            return replace(_port(name, declared.optional_type.elem_type), optional=True)
        case "map_type" if (value := _port(name, declared.map_type.value_type)).kind == "tensor":
            return replace(value, kind="map", key_datatype=_datatype(declared.map_type.key_type))
        case "sequence_type":
            element = _port(name, declared.sequence_type.elem_type)
            if element.kind in ("tensor", "map"):
                return replace(element, kind="sequence" if element.kind == "tensor" else "sequence_of_maps")
    return Port(name, str(declared.WhichOneof("value")).removesuffix("_type").upper(), None)


def _datatype(code: int) -> str:
    if code in BY_ONNX:
        return BY_ONNX[code].name
    return onnx.TensorProto.DataType.Name(code) if code in onnx.TensorProto.DataType.values() else UNDEFINED


def _shape(tensor: onnx.TypeProto.Tensor) -> tuple[Dimension, ...] | None:
    return tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None  # some exporters write -1 for "any"
    # Shape inference makes up a name for each dimension that it knows nothing about.
    return None if dimension.dim_param.startswith("unk__") else dimension.dim_param or None
