"""Triton's gRPC clients, the standard services, and messages that are wrong."""

import asyncio
import json
import queue

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from google.protobuf import descriptor_pool, json_format
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient.grpc import model_config_pb2, service_pb2

from support.models import oracle, parse
from support.over_grpc import grpc_infer, grpc_inputs, grpc_outputs, one_row, refused, stub_of, value_of
from support.servers import Server
from support.stores import write_tree
from support.versions import times

CONFIG = """
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: 2 format: FORMAT_NHWC }
output { name: "y" data_type: TYPE_FP32 dims: 2 label_filename: "labels.txt" }
dynamic_batching { max_queue_delay_microseconds: 10 default_queue_policy { max_queue_size: 99 } }
version_policy { specific { versions: [1, 2] } }
parameters { key: "owner" value { string_value: "search" } }
"""
X = np.float32([[1, 2]])
TYPED = {
    "bool": ("BOOL", "bool", [True, False]),
    "int8": ("INT8", "int", [-128, 127]),
    "uint16": ("UINT16", "uint", [0, 65535]),
    "int64": ("INT64", "int64", [-(2**63), 2**53 + 1]),
    "uint64": ("UINT64", "uint64", [0, 2**64 - 1]),
    "float": ("FP32", "fp32", [0.5, float("inf")]),
    "double": ("FP64", "fp64", [0.1, -1e300]),
    "string": ("BYTES", "bytes", [b"", "café".encode()]),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpc")
    files = {"m/config.pbtxt": CONFIG, "m/labels.txt": "cat\ndog", "m/1/model.onnx": times(10)}
    files |= {
        "m/2/model.onnx": times(20),
        "negate.onnx": parse("(float[N, 1] x) => (float[N, 1] y) { y = Neg(x) }"),
    }
    with Server(folder, "--models", write_tree(folder / "models", files), "--grpc-port", 0) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(server.grpc_address) as connected:
        yield connected


@pytest.fixture(scope="module")
def stub(server):
    with stub_of(server) as connected:
        yield connected


def test_health_and_metadata(client):
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("m", "1")) == (True,) * 3
    assert not any(
        client.is_model_ready(*each) for each in [("m", "3"), ("m", "abc"), ("nope",), ("../m",), ("",)]
    )
    assert "statistics" in client.get_server_metadata().extensions
    metadata = client.get_model_metadata("m")
    assert (list(metadata.versions), list(metadata.inputs[0].shape)) == (["1", "2"], [-1, 2])
    for name, version in (("nope", ""), ("m/config", ""), ("m", "1/stats"), ("m?x", "")):
        with pytest.raises(triton.InferenceServerException, match="NOT_FOUND"):
            client.get_model_metadata(name, version)


def test_config_and_statistics_equal_those_of_rest(server, client):
    client.infer("m", grpc_inputs({"x": X}))
    config = json_format.ParseDict(
        server.http.get("/v2/models/m/config").json(), model_config_pb2.ModelConfig()
    )
    assert client.get_model_config("m").config == config
    for name, path in (("m", "m/stats"), ("", "stats")):
        expected = service_pb2.ModelStatisticsResponse()
        json_format.ParseDict(
            server.http.get(f"/v2/models/{path}").json(), expected, ignore_unknown_fields=True
        )
        assert client.get_inference_statistics(name) == expected
    assert client.get_inference_statistics("m").model_stats[0].inference_count > 0


def test_versions_ids_classes_and_timings(client):
    inputs = grpc_inputs({"x": X})
    result = client.infer("m", inputs, model_version="1", request_id="é", compression_algorithm="gzip")
    assert (result.get_response().model_version, result.get_response().id) == ("1", "é")
    assert result.as_numpy("y").tolist() == [[10, 20]]
    best = client.infer("m", inputs, outputs=[triton.InferRequestedOutput("y", class_count=1)])
    assert best.as_numpy("y").tolist() == [[b"40.000000:1:dog"]]
    timings = client.infer("m", inputs, parameters={"timings": True}).get_response().parameters["timings"]
    assert [node["op"] for node in json.loads(timings.string_param)["nodes"]] == ["Mul"]


def test_large_tensors_and_a_map(server):
    model = parse("""(float[N, 2] x, int8[M] odd) => (float[N, 2] y, int8[M] same) {
        y = Sqrt(x)  same = Identity(odd) }""")
    server.upload("large", model)
    for rows in (100_000, 1_000_000):
        feeds = {"odd": np.int8([1, 2, 3]), "x": np.random.default_rng(0).random((rows, 2), np.float32)}
        np.testing.assert_equal(grpc_infer(server, "large", feeds), oracle(model, feeds))
    graph = (
        "(float[N, 2] x) => (seq(map(string, float)) y) { y = "
        'ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(x) }'
    )
    server.upload("maps", parse(graph))
    with triton.InferenceServerClient(server.grpc_address) as client:
        result = client.infer("maps", grpc_inputs({"x": X}))
    assert result.as_numpy("y").tolist() == [[1, 2]]
    assert json.loads(result.get_output("y").parameters["labels"].string_param) == ["a", "b"]


def test_typed_contents(server, stub):
    ports = [", ".join(f"{kind}[N] {side}_{kind}" for kind in TYPED) for side in "xy"]
    nodes = " ".join(f"y_{kind} = Identity(x_{kind})" for kind in TYPED)
    server.upload("typed", parse(f"({ports[0]}) => ({ports[1]}) {{ {nodes} }}"))
    inputs = [
        {"name": f"x_{kind}", "datatype": datatype, "shape": [2], "contents": {f"{field}_contents": values}}
        for kind, (datatype, field, values) in TYPED.items()
    ]
    message = service_pb2.ModelInferRequest(model_name="typed", inputs=inputs)
    result = triton.InferResult(stub.ModelInfer(message))
    assert {kind: result.as_numpy(f"y_{kind}").tolist() for kind in TYPED} == {
        k: v[2] for k, v in TYPED.items()
    }
    message.inputs[1].contents.int_contents[0] = 128
    assert "out of range for INT8" in refused(stub.ModelInfer, message)[1]


@pytest.mark.parametrize(
    ("tensor", "more", "words"),
    [
        ({"contents": {"fp32_contents": [1, 2]}}, {}, "8"),
        ({}, {}, "'x'"),
        ({}, {"raw_input_contents": [b"abc"]}, "3"),
        ({}, {"raw_input_contents": [b"abcd"] * 2}, "1 inputs and 2 raw_input_contents"),
        ({"contents": {"fp32_contents": [1]}}, {"raw_input_contents": [b"abcd"]}, "no contents"),
        ({"contents": {"int_contents": [1]}}, {}, "only in fp32_contents"),
        ({"datatype": "FP16", "contents": {"fp32_contents": [1]}}, {}, "only in raw_input_contents"),
        ({"datatype": "FLOAT", "contents": {"fp32_contents": [1]}}, {}, "datatype FP32"),
        ({"shape": [-1, 1]}, {}, "whole numbers"),
        ({"name": "é" * 50_000}, {}, "'x'"),
        ({"parameters": {"shared_memory_region": {"string_param": "a"}}}, {}, "Shared memory"),
        ({}, {"parameters": {"sequence_id": {"int64_param": 1}}}, "Sequence batching"),
        ({}, {"outputs": [{"name": "z"}], "raw_input_contents": [b"abcd"]}, "'z'"),
    ],
)
def test_a_wrong_request_is_explained(stub, tensor, more, words):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 1], **tensor}]
    status, message = refused(
        stub.ModelInfer, service_pb2.ModelInferRequest(model_name="negate", inputs=inputs, **more)
    )
    assert status == "INVALID_ARGUMENT"
    assert words in message


@pytest.mark.parametrize("call", ["ModelInfer", "ModelMetadata"])
def test_a_malformed_message_is_explained(stub, call):
    path = f"/inference.GRPCInferenceService/{call}"
    for garbage in (b"\xff\xff\xff", b"\x0a\x02\xc3\x28"):
        status, message = refused(stub.channel.unary_unary(path), garbage)
        assert (status, f"not a valid {call}Request" in message) == ("INVALID_ARGUMENT", True)
    assert value_of(stub.ModelInfer(one_row("negate", 1))) == -1


def test_an_error_has_its_code_and_the_request_id(server, stub):
    with pytest.raises(grpc.RpcError) as raised:
        stub.ModelInfer(one_row("nope", 1), metadata=[("x-request-id", "mine"), ("other-bin", b"\xff")])
    assert raised.value.code().name == "NOT_FOUND"
    assert dict(raised.value.trailing_metadata()) == {"x-error-code": "unknown_model", "x-request-id": "mine"}
    assert "request_id=mine model=nope method=gRPC" in server.log
    assert (
        refused(stub.SystemSharedMemoryStatus, service_pb2.SystemSharedMemoryStatusRequest())[0]
        == "UNIMPLEMENTED"
    )


def test_a_stream_answers_in_order_and_outlives_an_error(server):
    replies = queue.Queue()
    with triton.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        for number in range(600):
            name = "nope" if number == 7 else "negate"
            client.async_stream_infer(
                name, grpc_inputs({"x": np.float32([[number]])}), request_id=str(number)
            )
        got = [replies.get(timeout=60) for _ in range(600)]
    assert "no model 'nope'" in str(got.pop(7))
    assert [each.as_numpy("y")[0, 0] for each in got] == [-n for n in range(600) if n != 7]
    assert got[-1].get_response().id == "599"
    assert got[0].get_response().parameters["triton_final_response"].bool_param


def test_a_stream_may_ask_to_end_at_an_error(stub):
    replies = stub.ModelStreamInfer(iter([one_row("nope", 1)]), metadata=[("triton_grpc_error", "true")])
    assert refused(list, replies)[0] == "NOT_FOUND"


def test_the_asyncio_client(server):
    async def requests():
        for number in range(3):
            yield {"model_name": "m", "inputs": grpc_inputs({"x": X * number})}

    async def ask():
        async with triton_aio.InferenceServerClient(server.grpc_address) as client:
            single = await asyncio.gather(*(client.infer("m", grpc_inputs({"x": X * n})) for n in range(3)))
            return [*single, *[result async for result, _ in client.stream_infer(requests())]]

    assert [grpc_outputs(result)["y"][0, 0] for result in asyncio.run(ask())] == [0, 20, 40] * 2


def test_the_repository_calls(server, client):
    client.load_model("sent", config="{}", files={"file:1/model.onnx": times(3).SerializeToString()})
    assert grpc_infer(server, "sent", {"x": X})["y"].tolist() == [[3, 6]]
    client.unload_model("sent")
    assert ("sent", "UNAVAILABLE") in [
        (each.name, each.state) for each in client.get_model_repository_index().models
    ]
    with pytest.raises(triton.InferenceServerException, match=r"UNAVAILABLE.*unloaded"):
        grpc_infer(server, "sent", {"x": X})
    client.load_model("sent")
    assert client.is_model_ready("sent")


def test_the_standard_health_service(stub):
    health = health_pb2_grpc.HealthStub(stub.channel)
    assert health.Check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING
    assert refused(health.Check, health_pb2.HealthCheckRequest(service="other"))[0] == "NOT_FOUND"


def test_reflection_gives_a_definition_that_fits_tritons(stub):
    def compare(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.type, field.is_repeated) == (
                other.number,
                other.type,
                other.is_repeated,
            )
            if field.enum_type:
                assert [*field.enum_type.values_by_name] == [*other.enum_type.values_by_name]
            if field.message_type:
                compare(field.message_type, other.message_type)

    database = ProtoReflectionDescriptorDatabase(stub.channel)
    pool = descriptor_pool.DescriptorPool(database)
    services = {name: pool.FindServiceByName(name) for name in database.get_services()}
    assert "grpc.health.v1.Health" in services
    tritons = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name
    for method in services["inference.GRPCInferenceService"].methods:
        compare(method.input_type, tritons[method.name].input_type)
        compare(method.output_type, tritons[method.name].output_type)
