"""Reads a graph's inputs and outputs into a Signature, in a worker."""

from dataclasses import replace

import onnx
import onnxruntime

from opserve.codecs.signature import Port, Signature
from opserve.errors import Problem
from opserve.graph.value_types import name_type, write_type
from opserve_ops.datatypes import DATATYPES

UNDEFINED = "UNDEFINED"


def read_signature(graph: onnx.GraphProto, inferred: onnx.GraphProto) -> Signature:
    """Inputs as `graph` declares them, and outputs as shape inference has completed them."""
    defaults = {tensor.name for tensor in graph.initializer}
    defaults.update(sparse.values.name for sparse in graph.sparse_initializer)
    inputs = [_port(value) for value in graph.input]
    return Signature(
        tuple(replace(port, optional=True) if port.name in defaults else port for port in inputs),
        tuple(_port(value) for value in inferred.output),
    )


def without_defaults(signature: Signature, graph: onnx.GraphProto) -> Signature:
    """Before IR version 4 every weight had to be listed as an input, and none can be overridden."""
    weights = {tensor.name for tensor in graph.initializer}
    return replace(signature, inputs=tuple(port for port in signature.inputs if port.name not in weights))


def complete_signature(signature: Signature, session: onnxruntime.InferenceSession) -> Signature:
    """Fills in the outputs that the file leaves untyped and that only the runtime can infer."""
    types = {output.name: output.type for output in session.get_outputs()}

    def complete(port: Port) -> Port:
        return replace(port, datatype=name_type(types[port.name])) if port.datatype == UNDEFINED else port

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


def _port(value: onnx.ValueInfoProto) -> Port:
    try:
        described = write_type(value.type)
    except KeyError:  # a code that is no element type, which the runtime will refuse
        described = {}
    port = Port.from_json({"name": value.name, "datatype": UNDEFINED, "shape": None, **described})
    if port.shape is None:
        return port
    # Shape inference makes up a name for each dimension that it knows nothing about.
    return replace(port, shape=tuple(None if str(size).startswith("unk__") else size for size in port.shape))
