"""Triton's gRPC client and its stubs."""

import contextlib

import grpc
import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype


def grpc_inputs(feeds):
    inputs = []
    for name, array in feeds.items():
        datatype = "BF16" if array.dtype == ml_dtypes.bfloat16 else np_to_triton_dtype(array.dtype)
        inputs.append(triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array))
    return inputs


def grpc_outputs(result):
    outputs = {}
    for described in result.get_response().outputs:
        array = result.as_numpy(described.name)
        if described.datatype == "BYTES":
            array = np.array([item.decode() for item in array.flat], object)
        outputs[described.name] = array.reshape(described.shape)
    return outputs


def grpc_infer(server, name, feeds, **options):
    with triton.InferenceServerClient(server.grpc_address) as client:
        return grpc_outputs(client.infer(name, grpc_inputs(feeds), **options))


@contextlib.contextmanager
def stub_of(server):
    with grpc.insecure_channel(server.grpc_address, [("grpc.max_receive_message_length", -1)]) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        stub.channel = channel
        yield stub


def one_row(model, value, **fields):
    """For a model whose input x is FP32 [N, 1]."""
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1], "contents": {"fp32_contents": [value]}}
    return service_pb2.ModelInferRequest(model_name=model, inputs=[tensor], **fields)


def value_of(reply):
    return np.frombuffer(reply.raw_output_contents[0], np.float32).item()


def refused(call, *arguments, **options):
    """The name of the status, and the message."""
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return raised.value.code().name, raised.value.details()
