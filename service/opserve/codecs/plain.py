"""opserve's own format: nested lists by name, whose types come from the model."""

from typing import Any

import orjson

from opserve.codecs.codec import Codec, Order, datatype_of, fit_shape
from opserve.codecs.json_reading import (
    Spans,
    check_empty_shape,
    is_object,
    names_as_written,
    parse_object,
    read_items,
    read_tensor,
    split_json,
)
from opserve.codecs.json_writing import write_value
from opserve.errors import BadRequest
from opserve.signature import Port
from opserve.values import Array, Values


class PlainCodec(Codec):
    def decode(self, body: bytes, json_length: int | None = None) -> tuple[Values, Order]:
        outline, spans = split_json(body)
        request = parse_object(outline, self._example())
        given: Any = request.get("inputs")
        if not is_object(given):
            raise BadRequest(
                f'"inputs" must be an object of values by name, as in {self._example()}.',
                code="invalid_inputs",
            )
        if outline.count(b":") > len(request) + len(given) + len(spans):  # a name may be repeated
            self.check_input_names(names_as_written(outline, "inputs"))
        return self.read_inputs(given, body, spans), Order(self.choose_outputs(request.get("outputs")))

    def encode(self, outputs: Values, order: Order, request_id: bytes, extra: bytes) -> tuple[bytes, None]:
        model = orjson.dumps(self.interface.name), self.interface.version
        return b'{"model":%b,"version":%d,"outputs":%b%b}' % (
            *model,
            write_named(outputs, order),
            extra,
        ), None

    def read_inputs(self, given: Any, body: bytes, spans: Spans) -> Values:
        given = self.present_inputs(given)
        return {name: _read_value(self.inputs[name], value, body, spans) for name, value in given.items()}

    def present_inputs(self, given: Any) -> Any:
        # null leaves an optional input out; elsewhere it can only be a scalar NaN.
        given = {k: v for k, v in given.items() if v is not None or k not in self.inputs or self._needs(k)}
        self.check_input_names(given)
        return given

    def _needs(self, name: str) -> bool:
        return not self.inputs[name].optional

    def _example(self) -> str:
        names = ", ".join(f'"{port.name}": [...]' for port in self.inputs.values() if not port.optional)
        return f'{{"inputs": {{{names}}}}}'


def write_named(outputs: Values, order: Order) -> bytes:
    members = (b"%b:%b" % (orjson.dumps(name), write_value(outputs[name])) for name in order.outputs)
    return b"{%b}" % b",".join(members)


def _read_value(port: Port, value: Any, body: bytes, spans: Spans) -> Any:
    if port.kind == "tensor":
        return _read_shaped(port, value, body, spans)
    if port.kind == "map":
        return _read_map(port, value)
    items, body, spans = read_items(port.name, value, body, spans)
    if port.kind == "sequence_of_maps":
        return [_read_map(port, item) for item in items]
    return [_read_shaped(port, item, body, spans) for item in items]


def _read_shaped(port: Port, value: Any, body: bytes, spans: Spans) -> Array:
    array = read_tensor(port.name, datatype_of(port), value, body, spans)
    if not array.size:
        check_empty_shape(f"Input {port.name!r}", array.shape)
    return array.reshape(fit_shape(port, array.shape))


def _read_map(port: Port, value: Any) -> dict[Any, Any]:
    if not is_object(value) or any(isinstance(item, list | dict) for item in value.values()):
        raise BadRequest(
            f"Input {port.name!r} holds maps, so write each as an object of single values.",
            code="invalid_tensor",
        )
    items = read_tensor(port.name, datatype_of(port), list(value.values()), b"", [])
    try:
        keys = list(value) if port.key_datatype == "BYTES" else [int(key) for key in value]
    except ValueError:
        raise BadRequest(
            f"The keys of input {port.name!r} must be whole numbers.", code="invalid_tensor"
        ) from None
    return dict(zip(keys, items.tolist(), strict=True))
