"""Parses a config.pbtxt into a dict. Runs in the server.

It uses protobuf's text format, with a schema of only the fields that opserve reads.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, cast

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

# Text is matched by name, so the numbers of Triton's own schema do not matter. A list is a repeated field,
# a dict a message and a tuple an enumeration. Of an empty message only the presence is read.
_DATATYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
_TENSOR = {
    "name": "string",
    "data_type": tuple(f"TYPE_{name}" for name in _DATATYPES.split()),
    "dims": ["int64"],
    "reshape": {"shape": ["int64"]},
}
_MAP = [{"key": "string", "value": "string"}]
_CONFIG = {
    "name": "string",
    "platform": "string",
    "backend": "string",
    "default_model_filename": "string",
    "version_policy": {"latest": {"num_versions": "uint32"}, "all": {}, "specific": {"versions": ["int64"]}},
    "max_batch_size": "int32",
    "input": [
        {
            **_TENSOR,
            "optional": "bool",
            "format": ("FORMAT_NONE", "FORMAT_NHWC", "FORMAT_NCHW"),
            "allow_ragged_batch": "bool",
        }
    ],
    "output": [{**_TENSOR, "label_filename": "string"}],
    "dynamic_batching": {
        "max_queue_delay_microseconds": "uint64",
        "preferred_batch_size": ["int32"],
        "priority_levels": "uint64",
        "default_priority_level": "uint64",
        "default_queue_policy": {
            "timeout_action": ("REJECT", "DELAY"),
            "max_queue_size": "uint32",
            "default_timeout_microseconds": "uint64",
            "allow_timeout_override": "bool",
        },
    },
    "instance_group": [
        {
            "name": "string",
            "count": "int32",
            "kind": ("KIND_AUTO", "KIND_GPU", "KIND_CPU", "KIND_MODEL"),
            "gpus": ["int32"],
        }
    ],
    "optimization": {"graph": {"level": "int32"}},
    "parameters": [{"key": "string", "value": {"string_value": "string"}}],
    "model_transaction_policy": {"decoupled": "bool"},
    "model_operations": {"op_library_filename": ["string"]},
    "model_repository_agents": {"agents": [{"name": "string"}]},
    "sequence_batching": {},
    "ensemble_scheduling": {
        "step": [{"model_name": "string", "model_version": "int64", "input_map": _MAP, "output_map": _MAP}]
    },
    "batch_input": [{}],
    "batch_output": [{}],
}
_STRING_OR_COMMENT = r"""("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|#.*)"""
_LIST_WITHOUT_COLON = re.compile(_STRING_OR_COMMENT + r"|(?<=\w)(?=(?:\s|#.*\n)*\[)")


def parse(text: str) -> tuple[dict[str, Any], list[str]]:
    """The fields that were given, and the paths of those that the schema lacks. Raises ValueError."""
    # Python's parser cannot skip an unknown `field [...]`, which is how Triton's examples write lists.
    text = _LIST_WITHOUT_COLON.sub(lambda found: found[1] or ":", text)
    message = _config_class()()
    try:
        text_format.Parse(text, message, allow_unknown_field=True)
    except text_format.ParseError as error:
        # Some messages quote the whole line before they name the fault.
        fault = re.sub(r"^[\d:]+ : ('.*': )?", "", str(error))[:200]
        raise ValueError(f"line {error.GetLine()}: {fault}" if error.GetLine() else fault) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    unknown = _unknown_fields(text, cast(Descriptor, message.DESCRIPTOR))
    return _to_dict(message), list(dict.fromkeys(unknown))


@cache
def _config_class() -> type[Message]:
    file = descriptor_pb2.FileDescriptorProto(name="config.proto")
    _declare(file.message_type.add(name="ModelConfig"), _CONFIG)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("ModelConfig"))


def _declare(message: descriptor_pb2.DescriptorProto, fields: dict[str, Any]) -> None:
    for number, (name, kind) in enumerate(fields.items(), 1):
        field = message.field.add(name=name, number=number, label="LABEL_OPTIONAL")
        if isinstance(kind, list):
            field.label, kind = field.LABEL_REPEATED, kind[0]
        if isinstance(kind, str):
            # To Triton a string is bytes, and its escapes need not be UTF-8.
            field.type = field.Type.Value(f"TYPE_{kind.replace('string', 'bytes').upper()}")
            continue
        field.type_name = name.title().replace("_", "")
        if isinstance(kind, dict):
            field.type = field.TYPE_MESSAGE
            _declare(message.nested_type.add(name=field.type_name), kind)
        else:
            field.type = field.TYPE_ENUM
            values = [{"name": value, "number": index} for index, value in enumerate(kind)]
            message.enum_type.add(name=field.type_name, value=values)


def _to_dict(message: Message) -> dict[str, Any]:
    """Unlike protobuf's JSON, and like Triton's, this keeps 64-bit integers as numbers."""

    def convert(field: FieldDescriptor, value: Any) -> Any:
        if field.message_type:
            return _to_dict(value)
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return field.enum_type.values_by_number[value].name if field.enum_type else value

    return {
        field.name: [convert(field, item) for item in value] if field.is_repeated else convert(field, value)
        for field, value in message.ListFields()
    }


def _unknown_fields(text: str, root: Descriptor) -> Iterator[str]:
    """The parser skips them in silence, so its tokens are read once more, for the names alone."""
    tokens = text_format.Tokenizer(text.split("\n"))
    outer: list[tuple[str, Descriptor | None]] = []
    schema: Descriptor | None = root
    name = previous = ""
    while not tokens.AtEnd():
        token = tokens.token
        if token in (":", "{", "<") and previous.isidentifier():
            name = previous
            if schema and name not in schema.fields_by_name:
                yield ".".join([*(field for field, _ in outer), name])
        if token in ("{", "<"):
            outer.append((name, schema))
            field = schema.fields_by_name.get(name) if schema else None
            schema = field.message_type if field else None
        elif token in ("}", ">"):
            name, schema = outer.pop()
        previous = token
        tokens.NextToken()
