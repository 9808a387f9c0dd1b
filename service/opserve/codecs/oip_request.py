"""The JSON part of an Open Inference Protocol request, checked against the model."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson

from opserve.codecs.codec import Codec, Order, Reshape, datatype_of, fit_shape
from opserve.codecs.json_reading import (
    MAX_RANK,
    check_empty_shape,
    check_member_count,
    is_object,
    parse_object,
)
from opserve.errors import BadRequest
from opserve.signature import Port
from opserve.values import Shape
from opserve_ops.datatypes import Datatype

_EXAMPLE = '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}'
_MLSERVER_DEFAULT_NAME = "input-1"
_MAX_EXTENT = 1 << 40  # of a shape without its zeros: an empty tensor brings no data to bound it


class GivenInput(NamedTuple):
    name: str
    datatype: Datatype
    sent_shape: Shape
    shape: Shape  # as the model takes it
    size: int
    binary_size: int | None
    data: Any  # a part of the outline
    is_sequence: bool


class WantedOutput(NamedTuple):
    name: str
    binary: bool
    classes: int


@dataclass(frozen=True, slots=True)
class OipOrder(Order):
    id: bytes | None = None  # as JSON
    given: tuple[GivenInput, ...] = ()
    wanted: tuple[WantedOutput, ...] = ()


def parse_request(codec: Codec, outline: bytes) -> OipOrder:
    request = parse_object(outline, _EXAMPLE)
    parameters = _parameters(request, "the request")
    if parameters.get("sequence_id"):
        raise BadRequest("Sequence batching is not supported; leave out sequence_id.", code="unsupported")
    inputs = _named_objects(request.get("inputs"), "inputs")
    names = [tensor["name"] for tensor in inputs]
    if names == [_MLSERVER_DEFAULT_NAME] and names[0] not in codec.inputs:
        names = [codec.only_input() or names[0]]
    codec.check_input_names(names)
    given = tuple(_given(codec, codec.inputs[n], tensor) for n, tensor in zip(names, inputs, strict=True))

    outputs = {tensor["name"]: tensor for tensor in _named_objects(request.get("outputs") or [], "outputs")}
    chosen = codec.choose_outputs(list(outputs or codec.interface.listed_outputs))
    binary = parameters.get("binary_data_output") is True
    wanted = tuple(_wanted(name, outputs.get(name, {}), binary) for name in chosen)
    microseconds = _count(parameters, "timeout", "the request")
    identifier = request.get("id")
    if not isinstance(identifier, str | int | None):
        raise BadRequest('"id" must be a string.')
    echoed = None if identifier in (None, "") else orjson.dumps(str(identifier))
    return OipOrder(chosen, microseconds / 1e6 if microseconds else None, echoed, given, wanted)


def describe_bare_tensor(codec: Codec, length: int) -> OipOrder:
    """For a body that is one tensor and no JSON: the shape follows from its length."""
    name = codec.only_input()
    declared = None if name is None else codec.inputs[name].shape
    if name is None or declared is None:
        raise BadRequest("A body without JSON needs a model with one input of known rank; send the JSON too.")
    datatype = datatype_of(codec.inputs[name])
    sizes = [size if type(size) is int else -1 for size in declared]
    if sizes.count(-1) > 1 and sizes[0] == -1:
        sizes[0] = 1
    count = 1 if datatype.name == "BYTES" else length // datatype.numpy.itemsize
    try:
        shape = np.broadcast_to(0, count).reshape(sizes).shape
    except ValueError:
        raise BadRequest(
            f"The shape of input {name!r}, {sizes} of {datatype.name}, does not follow from {length} bytes; "
            "send the JSON too.",
            code="invalid_shape",
        ) from None
    given = GivenInput(name, datatype, shape, shape, count, length, None, False)
    wanted = tuple(WantedOutput(output, True, 0) for output in codec.outputs)
    return OipOrder(tuple(codec.outputs), given=(given,), wanted=wanted)


def _named_objects(value: Any, key: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(is_object(v) and isinstance(v.get("name"), str) for v in value):
        raise BadRequest(
            f'"{key}" must be a list of objects that each have a "name", as in {_EXAMPLE}.',
            code=f"invalid_{key}",
        )
    return value


def _parameters(owner: dict[str, Any], what: str) -> dict[str, Any]:
    parameters = owner.get("parameters")
    if parameters is None:
        return {}
    if not is_object(parameters):
        raise BadRequest(f"The parameters of {what} must be an object.")
    if "shared_memory_region" in parameters:
        raise BadRequest(f"Shared memory is not supported; carry {what} in the body.", code="unsupported")
    return dict(parameters)


def _count(parameters: dict[str, Any], key: str, what: str) -> int | None:
    value = parameters.get(key)
    if value is not None and (type(value) is not int or value < 0):
        raise BadRequest(f"The parameter {key} of {what} must be a whole number, 0 or more.")
    return value


def _given(codec: Codec, port: Port, tensor: dict[str, Any]) -> GivenInput:
    what = f"input {port.name!r}"
    if port.kind not in ("tensor", "sequence"):
        raise BadRequest(
            f"The protocol cannot carry the map that {what} is; use /models/{codec.interface.name}/infer.",
            code="unsupported_type",
        )
    datatype = datatype_of(port)
    if (sent_type := tensor.get("datatype")) != datatype.name:
        raise BadRequest(
            f"Input {port.name!r} must have the datatype {datatype.name}, but {str(sent_type)[:40]} arrived.",
            code="invalid_datatype",
        )
    sent = _sent_shape(port.name, tensor.get("shape"))
    binary_size = _count(_parameters(tensor, what), "binary_data_size", what)
    data, size = tensor.get("data"), math.prod(sent)
    if data is None and binary_size is None and size:
        raise BadRequest(f'Input {port.name!r} needs "data" or binary_data_size.', code="invalid_tensor")
    if data and binary_size:
        raise BadRequest(
            f'Input {port.name!r} has both "data" and binary_data_size; send one.', code="invalid_tensor"
        )
    is_sequence = port.kind == "sequence"
    if is_sequence:  # its members are the tensor's slices along the first axis
        shape = (sent[0] if sent else 1, *fit_shape(port, sent[1:]))
        check_member_count(port.name, shape[0])
    else:
        shape = fit_shape(port, reshaped(sent, codec.interface.input_reshapes.get(port.name)))
    data = [] if data is None else data
    return GivenInput(port.name, datatype, sent, shape, size, binary_size, data, is_sequence)


def _sent_shape(name: str, shape: Any) -> Shape:
    if not isinstance(shape, list) or not all(type(size) is int and size >= 0 for size in shape):
        raise BadRequest(
            f'The "shape" of input {name!r} must be a list of whole numbers, 0 or more.', code="invalid_shape"
        )
    if len(shape) > MAX_RANK or math.prod(size or 1 for size in shape) > _MAX_EXTENT:
        raise BadRequest(
            f"The shape of input {name!r} is too large for any request; give the shape of its data.",
            code="invalid_shape",
        )
    if 0 in shape:
        check_empty_shape(f"Input {name!r}", tuple(shape))
    return tuple(shape)


def _wanted(name: str, tensor: dict[str, Any], binary: bool) -> WantedOutput:
    what = f"output {name!r}"
    parameters = _parameters(tensor, what)
    own = parameters.get("binary_data")
    return WantedOutput(
        name, binary if own is None else own is True, _count(parameters, "classification", what) or 0
    )


def reshaped(shape: Shape, reshape: Reshape | None) -> Shape:
    changed = reshape(shape) if reshape else None
    return shape if changed is None else changed
