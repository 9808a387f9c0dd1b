"""Defines the service and its messages, with the names and numbers that Triton's and KServe's clients use.

Only the fields that opserve reads or writes are here. They go into a private pool, so that they cannot
collide with those of a client in the same process.
"""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"
STREAM = "ModelStreamInfer"

# A field is its number, its name and its type. `[x]` is a list, `{x}` a map from strings, and `|x` one of
# several alternatives.
_CALLS = {
    "ServerLive": ("", "1 live bool"),
    "ServerReady": ("", "1 ready bool"),
    "ServerMetadata": ("", "1 name string, 2 version string, 3 extensions [string]"),
    "ModelReady": ("1 name string, 2 version string", "1 ready bool"),
    "ModelMetadata": (
        "1 name string, 2 version string",
        "1 name string, 2 versions [string], 3 platform string, 4 inputs [TensorMetadata], "
        "5 outputs [TensorMetadata]",
    ),
    "ModelInfer": (
        "1 model_name string, 2 model_version string, 3 id string, 4 parameters {InferParameter}, "
        "5 inputs [InferTensor], 6 outputs [InferRequestedOutput], 7 raw_input_contents [bytes]",
        "1 model_name string, 2 model_version string, 3 id string, 4 parameters {InferParameter}, "
        "5 outputs [InferTensor], 6 raw_output_contents [bytes]",
    ),
    "ModelConfig": ("1 name string, 2 version string", "1 config ModelConfig"),
    "ModelStatistics": ("1 name string, 2 version string", "1 model_stats [ModelStatistics]"),
    "RepositoryIndex": ("1 repository_name string, 2 ready bool", "1 models [ModelIndex]"),
    "RepositoryModelLoad": (
        "1 repository_name string, 2 model_name string, 3 parameters {LoadParameter}",
        "",
    ),
    "RepositoryModelUnload": ("1 repository_name string, 2 model_name string", ""),
}
_MESSAGES = {
    "TensorMetadata": "1 name string, 2 datatype string, 3 shape [int64]",
    "InferParameter": "1 bool_param |bool, 2 int64_param |int64, 3 string_param |string, "
    "4 double_param |double, 5 uint64_param |uint64",
    "InferTensor": "1 name string, 2 datatype string, 3 shape [int64], 4 parameters {InferParameter}, "
    "5 contents InferTensorContents",
    "InferTensorContents": "1 bool_contents [bool], 2 int_contents [int32], 3 int64_contents [int64], "
    "4 uint_contents [uint32], 5 uint64_contents [uint64], 6 fp32_contents [float], "
    "7 fp64_contents [double], 8 bytes_contents [bytes]",
    "InferRequestedOutput": "1 name string, 2 parameters {InferParameter}",
    "ModelStreamInferResponse": "1 error_message string, 2 infer_response ModelInferResponse",
    "ModelIndex": "1 name string, 2 version string, 3 state string, 4 reason string",
    "LoadParameter": "1 bool_param |bool, 2 int64_param |int64, 3 string_param |string, 4 bytes_param |bytes",
    # Statistics.
    "ModelStatistics": "1 name string, 2 version string, 3 last_inference uint64, 4 inference_count uint64, "
    "5 execution_count uint64, 6 inference_stats InferStatistics, 7 batch_stats [BatchStatistics]",
    "InferStatistics": "1 success Duration, 2 fail Duration, 3 queue Duration, 4 compute_input Duration, "
    "5 compute_infer Duration, 6 compute_output Duration, 7 cache_hit Duration, 8 cache_miss Duration",
    "BatchStatistics": "1 batch_size uint64, 2 compute_input Duration, 3 compute_infer Duration, "
    "4 compute_output Duration",
    "Duration": "1 count uint64, 2 ns uint64",
    # A model's configuration.
    "ModelConfig": "1 name string, 2 platform string, 3 version_policy VersionPolicy, "
    "4 max_batch_size int32, 5 input [ModelInput], 6 output [ModelOutput], 7 instance_group [InstanceGroup], "
    "8 default_model_filename string, 11 dynamic_batching |DynamicBatching, 12 optimization Optimization, "
    "14 parameters {ModelParameter}, 15 ensemble_scheduling |Ensemble, 17 backend string, "
    "18 model_operations ModelOperations, 19 model_transaction_policy TransactionPolicy",
    "VersionPolicy": "1 latest |LatestVersions, 2 all |AllVersions, 3 specific |SpecificVersions",
    "LatestVersions": "1 num_versions uint32",
    "AllVersions": "",
    "SpecificVersions": "1 versions [int64]",
    "ModelInput": "1 name string, 2 data_type DataType, 3 format Format, 4 dims [int64], 5 reshape Reshape, "
    "8 optional bool",
    "ModelOutput": "1 name string, 2 data_type DataType, 3 dims [int64], 4 label_filename string, "
    "5 reshape Reshape",
    "Reshape": "1 shape [int64]",
    "InstanceGroup": "1 name string, 2 count int32, 3 gpus [int32], 4 kind Kind",
    "DynamicBatching": "1 preferred_batch_size [int32], 2 max_queue_delay_microseconds uint64, "
    "4 priority_levels uint64, 5 default_priority_level uint64, 6 default_queue_policy QueuePolicy",
    "QueuePolicy": "1 timeout_action TimeoutAction, 2 default_timeout_microseconds uint64, "
    "3 allow_timeout_override bool, 4 max_queue_size uint32",
    "Optimization": "1 graph GraphLevel, 5 input_pinned_memory Switch, 6 output_pinned_memory Switch",
    "GraphLevel": "1 level int32",
    "Switch": "1 enable bool",
    "ModelParameter": "1 string_value string",
    "Ensemble": "1 step [EnsembleStep]",
    "EnsembleStep": "1 model_name string, 2 model_version int64, 3 input_map {string}, 4 output_map {string}",
    "ModelOperations": "1 op_library_filename [string]",
    "TransactionPolicy": "1 decoupled bool",
}
_DATATYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
_ENUMS = {
    "DataType": [f"TYPE_{name}" for name in _DATATYPES.split()],
    "Format": ["FORMAT_NONE", "FORMAT_NHWC", "FORMAT_NCHW"],
    "Kind": ["KIND_AUTO", "KIND_GPU", "KIND_CPU", "KIND_MODEL"],
    "TimeoutAction": ["REJECT", "DELAY"],
}


def _file() -> descriptor_pb2.FileDescriptorProto:
    package, _, name = SERVICE.partition(".")
    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", package=package, syntax="proto3")
    service, messages = file.service.add(name=name), dict(_MESSAGES)
    for call, (request, response) in _CALLS.items():
        messages |= {f"{call}Request": request, f"{call}Response": response}
        service.method.add(name=call, input_type=f"{call}Request", output_type=f"{call}Response")
    service.method.add(
        name=STREAM,
        input_type="ModelInferRequest",
        output_type=f"{STREAM}Response",
        client_streaming=True,
        server_streaming=True,
    )
    for name, values in _ENUMS.items():
        file.enum_type.add(name=name, value=[{"name": each, "number": n} for n, each in enumerate(values)])
    for name, fields in messages.items():
        _declare(file.message_type.add(name=name), fields)
    return file


def _declare(message: descriptor_pb2.DescriptorProto, fields: str) -> None:
    for number, name, form, kind in re.findall(r"(\d+) (\w+) ([\[{|]?)(\w+)", fields):
        field = message.field.add(name=name, number=int(number), label="LABEL_OPTIONAL")
        if form == "|":
            field.oneof_index = 0
            if not message.oneof_decl:
                message.oneof_decl.add(name="choice")
        elif form:
            field.label = field.LABEL_REPEATED
        if form == "{":
            entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
            entry.options.map_entry = True
            _declare(entry, f"1 key string, 2 value {kind}")
            kind = entry.name
        if kind.islower():
            field.type = field.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type, field.type_name = field.TYPE_ENUM if kind in _ENUMS else field.TYPE_MESSAGE, kind


POOL = descriptor_pool.DescriptorPool()
POOL.Add(_file())


def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"inference.{name}"))
