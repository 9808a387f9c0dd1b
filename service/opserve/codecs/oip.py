"""The Open Inference Protocol's inference format, with Triton's binary and classification extensions."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from opserve.codecs.binary import read_binary, write_binary
from opserve.codecs.codec import Codec, Interface
from opserve.codecs.json_reading import read_tensor, split_json
from opserve.codecs.json_writing import write_tensor
from opserve.codecs.oip_request import (
    GivenInput,
    OipOrder,
    WantedOutput,
    describe_bare_tensor,
    parse_request,
    reshaped,
)
from opserve.errors import BadRequest
from opserve.values import Array, Shape, Values
from opserve_ops.datatypes import BY_NUMPY, DATATYPES

_SHORT_OUTLINE = 2048
_FP32 = DATATYPES["FP32"]


class OipCodec(Codec):
    def __init__(self, interface: Interface) -> None:
        super().__init__(interface)
        self._parse = functools.partial(parse_request, self)
        # A client's requests mostly differ only in their data, which the outline does not hold.
        self._parse_short = functools.lru_cache(64)(self._parse)
        self._opening = b'{"model_name":%b,"model_version":"%d","id":' % (
            orjson.dumps(interface.name),
            interface.version,
        )

    def decode(self, body: bytes, json_length: int | None) -> tuple[Values, OipOrder]:
        if json_length == 0:
            return self._decode_bare(body)
        if json_length is None:
            text, at = body, len(body)
        elif json_length <= len(body):
            text, at = body[:json_length], json_length
        else:
            raise BadRequest(
                f"Inference-Header-Content-Length is {json_length}, but the body has {len(body)} bytes."
            )
        outline, spans = split_json(text)
        order = self._parse_short(outline) if len(outline) < _SHORT_OUTLINE else self._parse(outline)
        inputs: Values = {}
        for given in order.given:
            name, datatype, sent_shape, shape, size, binary_size, data, is_sequence = given
            if binary_size is None:
                array = read_tensor(name, datatype, data, text, spans)
                if array.size != size or (array.ndim > 1 and size and array.shape != sent_shape):
                    raise _data_differs(given, array)
            else:
                array = read_binary(name, datatype, sent_shape, _take(body, at, binary_size, name))
                at += binary_size
            array = array.reshape(shape)
            inputs[name] = _members(array) if is_sequence else array
        if at != len(body):
            raise BadRequest(
                f"The body has {len(body) - at} bytes that no input's binary_data_size accounts for."
            )
        return inputs, order

    def encode(
        self, outputs: Values, order: OipOrder, request_id: bytes, extra: bytes
    ) -> tuple[bytes, int | None]:
        described, blobs = [], []
        for wanted in order.wanted:
            array, parameters = outputs[wanted.name], b""
            if array is None:
                continue
            if type(array) is not np.ndarray or wanted.classes or self.interface.output_reshapes:
                array, parameters = self._as_tensor(wanted, array)
            opening = _describe(wanted.name, array.dtype, array.shape)
            if wanted.binary:
                blobs.append(write_binary(array))
                size = b'"binary_data_size":%d' % len(blobs[-1])
                described.append(
                    b'%b"parameters":{%b}}' % (opening, b",".join(filter(None, (parameters, size))))
                )
            else:
                more = parameters and b',"parameters":{%b}' % parameters
                described.append(b'%b"data":%b%b}' % (opening, write_tensor(array.ravel()), more))
        identifier = order.id or b'"%b"' % request_id
        text = b'%b%b,"outputs":[%b]%b}' % (self._opening, identifier, b",".join(described), extra)
        return (b"".join([text, *blobs]), len(text)) if blobs else (text, None)

    def _decode_bare(self, body: bytes) -> tuple[Values, OipOrder]:
        order = describe_bare_tensor(self, len(body))
        (given,) = order.given
        if given.datatype.name == "BYTES":  # one string, without its length
            body = len(body).to_bytes(4, "little") + body
        return {given.name: read_binary(given.name, given.datatype, given.shape, memoryview(body))}, order

    def _as_tensor(self, wanted: WantedOutput, value: Any) -> tuple[Array, bytes]:
        """The tensor for an output, and its parameters. Maps become rows, and their keys the labels."""
        port = self.outputs[wanted.name]
        labels: Sequence[Any] = self.interface.labels.get(wanted.name, ())
        parameters = b""
        if port.kind in ("map", "sequence_of_maps"):
            maps = [value] if port.kind == "map" else value
            keys = list(maps[0]) if maps else []
            dtype = DATATYPES[port.datatype].numpy
            rows = np.array([[row[key] for key in keys] for row in maps], dtype).reshape(len(maps), len(keys))
            value, labels = rows[0] if port.kind == "map" else rows, labels or keys
            # The protocol allows no list as a parameter, so this one is JSON in a string.
            parameters = b'"labels":%b' % orjson.dumps(orjson.dumps(keys).decode())
        elif port.kind == "sequence":
            value = self._stack(wanted.name, value)
        value = value.reshape(reshaped(value.shape, self.interface.output_reshapes.get(wanted.name)))
        return (_classify(wanted, value, labels), b"") if wanted.classes else (value, parameters)

    def _stack(self, name: str, members: list[Array]) -> Array:
        if len({member.shape for member in members}) > 1:
            raise BadRequest(
                f"Output {name!r} is a sequence of different shapes, which the protocol cannot carry; "
                f"use /models/{self.interface.name}/infer.",
                code="unsupported_type",
            )
        return (
            np.stack(members)
            if members
            else np.empty(0, DATATYPES.get(self.outputs[name].datatype, _FP32).numpy)
        )


@functools.lru_cache(1024)
def _describe(name: str, dtype: np.dtype[Any], shape: Shape) -> bytes:
    return orjson.dumps({"name": name, "datatype": BY_NUMPY[dtype].name, "shape": shape})[:-1] + b","


def _members(stacked: Array) -> list[Array]:
    return [stacked[index, ...] for index in range(len(stacked))]


def _take(body: bytes, start: int, size: int, name: str) -> memoryview:
    if start + size > len(body):
        raise BadRequest(
            f"Input {name!r} announces {size} bytes, but {len(body) - start} are left after the JSON; "
            "check the Inference-Header-Content-Length header.",
            code="invalid_tensor",
        )
    return memoryview(body)[start : start + size]


def _data_differs(given: GivenInput, array: Array) -> BadRequest:
    arrived = (
        f"{array.size} arrived" if array.size != given.size else f"they are nested as {list(array.shape)}"
    )
    return BadRequest(
        f"Input {given.name!r} of shape {list(given.sent_shape)} takes {given.size} values, but {arrived}.",
        code="invalid_tensor",
    )


def _classify(wanted: WantedOutput, scores: Array, labels: Sequence[Any]) -> Array:
    """The best classes of each row, as `score:index[:label]`."""
    if scores.dtype.kind in "Ob":
        raise BadRequest(f"Output {wanted.name!r} holds no scores, so leave out classification.")
    rows = scores.reshape(len(scores) if scores.ndim > 1 else 1, -1 if scores.size else 0)
    best = np.argsort(-rows.astype(np.float64), axis=1, kind="stable")[:, : wanted.classes]
    classes = np.empty(best.shape, object)
    for place, index in np.ndenumerate(best):
        score = rows[place[0], index]
        written = str(score) if rows.dtype.kind in "iu" else f"{float(score):f}"
        classes[place] = f"{written}:{index}" + (f":{labels[int(index)]}" if index < len(labels) else "")
    return classes if scores.ndim > 1 else classes[0]
