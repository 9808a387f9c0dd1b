"""Turns a ModelInferRequest into a body of REST's binary extension, and outputs into a ModelInferResponse.

One codec then checks the requests of both transports, so they cannot differ in what they accept.
"""

import struct
from typing import Any

import numpy as np
import orjson

from opserve.codecs._compiled import write_binary_tensor
from opserve.codecs.interface import Interface
from opserve.codecs.values import LARGE_BYTES, Allocate, Bytes, Values
from opserve.errors import BadRequest
from opserve.ipc.arena import ALIGNMENT
from opserve_ops.datatypes import BY_NUMPY, DATATYPES

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_NARROW = ("INT8", "INT16", "UINT8", "UINT16")
_LENGTH = struct.Struct("<I")


def as_body(message: Any, allocate: Allocate) -> tuple[Bytes, int]:
    """Also gives the length of its JSON."""
    # A slice is much quicker than an iterator, which ends with an exception.
    tensors, contents = message.inputs[:], message.raw_input_contents[:]
    if not contents:
        contents = list(map(_typed_contents, tensors))
    elif len(contents) != len(tensors) or any(tensor.contents.ListFields() for tensor in tensors):
        raise BadRequest(
            f"The request has {len(tensors)} inputs and {len(contents)} raw_input_contents; "
            "give one for each input and no contents, or only contents.",
            code="invalid_inputs",
        )
    inputs = [
        {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": tensor.shape[:],
            "parameters": parameters_of(tensor) | {"binary_data_size": len(content)},
        }
        for tensor, content in zip(tensors, contents, strict=True)
    ]
    outputs = [{"name": tensor.name, "parameters": parameters_of(tensor)} for tensor in message.outputs[:]]
    head = orjson.dumps({"inputs": inputs, "outputs": outputs, "parameters": parameters_of(message)})
    head += b" " * (-len(head) % ALIGNMENT)
    if (size := len(head) + sum(map(len, contents))) <= LARGE_BYTES:
        return b"".join((head, *contents)), len(head)
    body, at = allocate(size).data, 0  # which the worker reads in place
    for piece in (head, *contents):
        body[at : at + len(piece)] = piece
        at += len(piece)
    return body, len(head)


def parameters_of(owner: Any) -> dict[str, Any]:
    if not (given := owner.parameters):
        return {}
    return {key: getattr(each, kind) for key, each in given.items() if (kind := each.WhichOneof("choice"))}


def _typed_contents(tensor: Any) -> bytes:
    name, datatype, filled = tensor.name[:200], tensor.datatype, tensor.contents.ListFields()
    if not filled or datatype not in DATATYPES:  # the codec says what is wrong with that
        return b""
    if [field.name for field, _ in filled] != [_CONTENTS.get(datatype)]:
        place = _CONTENTS.get(datatype, "raw_input_contents")
        raise BadRequest(
            f"Input {name!r} is {datatype}; give its values only in {place}.", code="invalid_tensor"
        )
    values, dtype = filled[0][1], DATATYPES[datatype].numpy
    if datatype == "BYTES":
        return b"".join(part for text in values for part in (_LENGTH.pack(len(text)), text))
    array = np.asarray(values, np.int64 if datatype in _NARROW else dtype)
    if datatype in _NARROW and (array != array.astype(dtype)).any():
        message = f"Input {name!r} has a value that is out of range for {datatype}; correct it."
        raise BadRequest(message, code="invalid_tensor")
    return array.astype(dtype, copy=False).tobytes()


def add_outputs(reply: Any, interface: Interface, outputs: Values, names: tuple[str, ...], form: Any) -> None:
    """Always as raw contents, as Triton does. `form` is the codec's."""
    wanted = form[1]
    for name in names:
        if (value := outputs[name]) is None:
            continue
        tensor, classes = reply.outputs.add(name=name), wanted[name][1] if wanted else 0
        if classes or type(value) is not np.ndarray or name in interface.output_reshapes:
            value, members = interface.as_tensor(name, value, classes)
            for key, text in orjson.loads(b"{%b}" % members).items():
                tensor.parameters[key].string_param = text
        tensor.datatype = BY_NUMPY[value.dtype].name
        tensor.shape.extend(value.shape)
        reply.raw_output_contents.append(write_binary_tensor(value))
