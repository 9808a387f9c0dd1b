"""config.pbtxt, version policies and label files."""

import pytest
from google.protobuf import json_format, text_format
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import model_config_pb2

from opserve.codecs.signature import Port, Signature
from opserve.errors import InvalidModel
from opserve.repository.folders import ModelFolders
from opserve.repository.triton import read_config
from support.stores import write_tree

FULL = """
# A comment with a "quote, a brace { and a list [
name: "m"
platform: "onnxruntime_onnx"
max_batch_size : 8
input [
  { name: "x [0]#" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [ 3, -1 ] },
  { name: 'text', data_type: TYPE_STRING dims: 1 reshape: { shape: [ ] } optional: true }
]
output { name: "y" data_type: TYPE_BF16 dims: [ 2, 2 ] reshape < shape: 4 > is_shape_tensor: false }
version_policy: { latest { num_versions: 2 } }
dynamic_batching {
  preferred_batch_size: [ 4, 8 ]
  max_queue_delay_microseconds: 1500
  default_queue_policy { timeout_action: REJECT max_queue_size: 16 default_timeout_microseconds: 2500 }
}
instance_group [ { count: 2 kind: KIND_CPU }, { kind: KIND_GPU gpus: [ 0 ] } ]
optimization {
  graph: { level: -1 }
  execution_accelerators { cpu_execution_accelerator : [ { name : "openvino" } ] }
}
parameters { key: "intra_op_thread_count" value: { string_value: "3" } }
parameters [ { key: "enable_mem_arena" value { string_value: "0" } },
  { key: "owner" value { string_value: "x" } } ]
model_warmup # before the first request
[ { name: "zeros" batch_size: 1 inputs [ { key: "x" value: { dims: [ 3, 1 ] zero_data: true } } ] } ]
response_cache { enable: true }
"""


def tritons_own_reading(text):
    message = text_format.Parse(text, model_config_pb2.ModelConfig())
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def is_within(ours, theirs):
    if isinstance(ours, dict):
        return all(key in theirs and is_within(value, theirs[key]) for key, value in ours.items())
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(is_within, ours, theirs))
    return str(ours) == str(theirs)  # protobuf's JSON quotes 64-bit integers


def test_a_full_config():
    config = read_config(FULL)
    # Triton's JSON leaves out a default, and the count of a group is completed.
    spelled_out = FULL.replace("gpus:", "count: 1 gpus:").replace("REJECT", "DELAY")
    assert is_within(read_config(spelled_out).document, tritons_own_reading(spelled_out))
    assert config.document["dynamic_batching"]["max_queue_delay_microseconds"] == 1500
    assert [(t.name, t.datatype, t.shape, t.reshape) for t in (*config.inputs, *config.outputs)] == [
        ("x [0]#", "FP32", (-1, 3, -1), None),
        ("text", "BYTES", (-1, 1), (-1,)),
        ("y", "BF16", (-1, 2, 2), (-1, 4)),
    ]
    assert config.settings == {
        "max_batch_rows": 8,
        "max_delay_ms": 1.5,
        "max_queue": 16,
        "queue_timeout_ms": 2.5,
        "instances": 3,
        "threads": 3,
    }
    assert config.session == {"graph_level": "basic", "memory_arena": False}
    assert set(config.ignored) == {
        "output.is_shape_tensor",
        "dynamic_batching.preferred_batch_size",
        "optimization.execution_accelerators",
        "parameters.owner",
        "model_warmup",
        "response_cache",
    }
    assert config.gpus == (0,)


def test_what_is_left_out_is_left_to_the_server():
    for text in (
        "",
        'backend: "onnxruntime" dynamic_batching {}',
        "max_batch_size: 0",
        "instance_group { kind: KIND_CPU }",
        'output { name: "y" dims: 3 }',
    ):
        config = read_config(text)
        assert (config.max_batch_size, config.settings, config.ignored) == (None, {}, ())
    unbatched = read_config('input { name: "x" dims: [-1, 2] } output { name: "y" }')
    assert (unbatched.max_batch_size, unbatched.settings) == (0, {"batching": "off"})
    assert unbatched.inputs[0].shape == (-1, 2)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('platform: "ensemble"', "without ensemble_scheduling"),
        (
            "sequence_batching { control_input [ { control [ { fp32_false_true: [0, 1] } ] } ] }",
            "sequence batching",
        ),
        ('backend: "python"', "backend 'python'"),
        ('platform: "tensorrt_plan"', "platform 'tensorrt_plan'"),
        ('input { name: "x" allow_ragged_batch: true }', "allow_ragged_batch"),
        ('batch_input [ { kind: BATCH_ELEMENT_COUNT target_name: "n" } ]', "batch_input"),
        ("model_transaction_policy { decoupled: True }", "decoupled"),
        ('model_repository_agents { agents [ { name: "checksum" } ] }', "model_repository_agents"),
        ('name: "m"\nmax_batch_size: eight', "line 2"),
        ("max_batch_size: ${triton_max_batch_size}", "line 1"),
        ('input { name: "x" data_type: TYPE_FLOAT }', "TYPE_FLOAT"),
        ('input [ { name: "x" ', "not valid protobuf text"),
        ("max_batch_size: 1 max_batch_size: 2", "max_batch_size"),
        ("a {" * 5000, "nested too deeply"),
        ("max_batch_size: -1", "negative"),
        ("input { dims: [1] }", "without a name"),
        ('input { name: "x" dims: [2, 3] reshape { shape: [5] } }', "same number of elements"),
        ("version_policy { all {} latest { num_versions: 1 } }", "more than one"),
        ("version_policy { latest { num_versions: 0 } }", "at least 1"),
        ('parameters { key: "intra_op_thread_count" value { string_value: "many" } }', "number of threads"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals_name_their_cause(text, named):
    with pytest.raises(InvalidModel, match=named):
        read_config(text)


@given(st.integers(0, len(FULL)), st.integers(0, 30), st.sampled_from(["", *'{}[]<>:,"#\n\\\0é-', "9" * 30]))
def test_a_mangled_config_is_read_or_refused(start, length, insert):
    try:
        read_config(FULL[:start] + insert + FULL[start + length :])
    except InvalidModel as refusal:
        assert refusal.message.startswith("config.pbtxt")  # noqa: PT017


@pytest.mark.parametrize(
    ("policy", "settings"),
    [
        ("default_timeout_microseconds: 1", {"queue_timeout_ms": 0.001}),
        ("default_timeout_microseconds: 1000 timeout_action: DELAY", {}),
        ("default_timeout_microseconds: 90000000", {"queue_timeout_ms": 90_000, "timeout_ms": 150_000}),
        (f"default_timeout_microseconds: {2**64 - 1}", {"queue_timeout_ms": 2**31, "timeout_ms": 2**31}),
    ],
)
def test_the_deadline_leaves_room_for_the_wait_that_a_config_allows(policy, settings):
    assert read_config(f"dynamic_batching {{ default_queue_policy {{ {policy} }} }}").settings == settings


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('max_batch_size: 4 input { name: "x" data_type: TYPE_FP32 dims: [3] }', None),
        ('input { name: "x" dims: [1, 3] } output { name: "y" }', None),
        ('input { name: "x" dims: [3] }', None),
        ('max_batch_size: 4 output { name: "y" dims: [1] reshape {} }', None),
        ('input { name: "input__0" }', "['x']"),
        ('input { name: "x" data_type: TYPE_FP64 }', "FP64, but the model has FP32"),
        ('max_batch_size: 4 input { name: "x" dims: [-1, 3] }', "[-1, -1, 3], but the model has [-1, 3]"),
    ],
)
def test_the_config_is_checked_against_the_model(text, complaint):
    signature = Signature((Port("x", "FP32", ("N", 3)),), (Port("y", "INT64", (None,)),))
    problems = read_config(text).check(signature)
    assert [complaint in problem.message for problem in problems] == ([True] if complaint else [])


def read_model(root, config, files=()):
    versions = {f"m/{number}/model.onnx": "" for number in (1, 2, 10)}
    write_tree(root, {**versions, "m/config.pbtxt": config, **dict(files)})
    return ModelFolders([root]).scan()["m"]


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", [10]),
        ("version_policy { latest { num_versions: 2 } }", [2, 10]),
        ("version_policy { latest { num_versions: 9 } }", [1, 2, 10]),
        ("version_policy: { all: {} }", [1, 2, 10]),
        ("version_policy { specific { versions: [ 2, 1, 5 ] } }", [1, 2]),
    ],
)
def test_version_policies(tmp_path, policy, versions):
    assert list(read_model(tmp_path, policy).versions) == versions


def test_another_file_name(tmp_path):
    model = read_model(tmp_path, 'default_model_filename: "net.bin"', {"m/2/net.bin": ""})
    assert [version.path for version in model.versions.values()] == [tmp_path / "m/2/net.bin"]


LABELLED = 'output { name: "y" label_filename: "labels.txt" }'


@pytest.mark.parametrize(
    "text", ["cat\n\nhot dog, é", "cat \n\nhot dog, é\n  \n", "\ufeffcat\r\n\r\nhot dog, é\r\n"]
)
def test_labels_keep_their_line_numbers(tmp_path, text):
    model = read_model(tmp_path, f"\ufeff{LABELLED}\r\n", {"m/labels.txt": text})
    assert model.settings == {"labels": {"y": ["cat", "", "hot dog, é"]}}


@pytest.mark.parametrize(
    ("config", "files", "reason"),
    [
        (LABELLED, {}, "'labels.txt', which is missing"),
        (LABELLED, {"m/labels.txt": "é".encode("latin-1")}, "save it as UTF-8"),
        (LABELLED.replace("labels", "../labels"), {"labels.txt": "x"}, "relative path"),
        ('default_model_filename: "/etc/hostname"', {}, "relative path"),
        ("version_policy { specific { versions: 5 } }", {}, "[1, 2, 10]"),
        ('name: "m"'.encode("utf-16"), {}, "save it as UTF-8"),
        ("#" * 2_000_000, {}, "larger than"),
    ],
    ids=range(7),
)
def test_a_broken_model_says_why(tmp_path, config, files, reason):
    model = read_model(tmp_path, config, files)
    assert model.versions == {}
    assert reason in model.error
