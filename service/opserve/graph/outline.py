"""Copies a model without its weights, for checks that need only its structure. Runs in a worker."""

import math

import onnx

from opserve.graph.traversal import all_tensors

# Shape inference and the runtime's optimiser read the values of small tensors and of indices.
_LARGEST_KEPT = 4096
_ALWAYS_KEPT = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.STRING)


def outline(model: onnx.ModelProto, location: str) -> onnx.ModelProto:
    """In the copy, each large tensor is external data at the start of the file `location`."""
    source = model.graph
    graph = onnx.GraphProto(
        name="outline",
        node=source.node,
        input=source.input,
        output=source.output,
        value_info=source.value_info,
        sparse_initializer=source.sparse_initializer,
        # The main graph has most of the weights, so these are not even copied.
        initializer=[
            _stand_in(tensor, location) if _is_weight(tensor) else tensor for tensor in source.initializer
        ],
    )
    copy = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions, graph=graph
    )
    for tensor in filter(_is_weight, all_tensors(copy)):
        tensor.CopyFrom(_stand_in(tensor, location))
    return copy


def _is_weight(tensor: onnx.TensorProto) -> bool:
    inline = tensor.data_location != onnx.TensorProto.EXTERNAL
    return inline and tensor.data_type not in _ALWAYS_KEPT and math.prod(tensor.dims) > _LARGEST_KEPT


def _stand_in(tensor: onnx.TensorProto, location: str) -> onnx.TensorProto:
    return onnx.TensorProto(
        name=tensor.name,
        data_type=tensor.data_type,
        dims=tensor.dims,
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key="location", value=location)],
    )
