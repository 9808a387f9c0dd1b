"""KServe's v1 format: `instances` in and `predictions` out, one for each row."""

from typing import Any

import numpy as np

from opserve.codecs.codec import Order, datatype_of, fit_shape
from opserve.codecs.json_reading import Spans, is_object, parse_object, read_tensor, split_json
from opserve.codecs.json_writing import write_value
from opserve.codecs.plain import PlainCodec, write_named
from opserve.errors import BadRequest
from opserve.values import Array, Values

_EXAMPLE = '{"instances": [...]}'


class PredictCodec(PlainCodec):
    def decode(self, body: bytes, json_length: int | None = None) -> tuple[Values, Order]:
        outline, spans = split_json(body)
        instances = parse_object(outline, _EXAMPLE).get("instances")
        order = Order(tuple(self.outputs))
        if instances is None or is_object(instances):
            raise BadRequest(f"The body must list its rows, as in {_EXAMPLE}.", code="invalid_inputs")
        if isinstance(instances, list) and instances and all(map(is_object, instances)):
            instances = list(map(self.present_inputs, instances))
            for instance in instances:
                for name in instance.keys() ^ instances[0].keys():
                    raise BadRequest(
                        f"Input {name!r} must be given in all instances or in none.", code="invalid_inputs"
                    )
            return {name: self._read_column(name, instances, body, spans) for name in instances[0]}, order
        if (name := self.only_input()) is None:
            raise BadRequest(
                f"Each instance must be an object with the model's inputs: {', '.join(self.inputs)}.",
                code="invalid_inputs",
            )
        return self.read_inputs({name: instances}, body, spans), order

    def encode(self, outputs: Values, order: Order, request_id: bytes, extra: bytes) -> tuple[bytes, None]:
        return b'{"predictions":%b%b}' % (_write_predictions(outputs, order), extra), None

    def _read_column(self, name: str, instances: list[Any], body: bytes, spans: Spans) -> Array:
        port = self.inputs[name]
        if port.kind != "tensor":
            raise BadRequest(
                f"Input {name!r} is not a tensor with rows; use /models/{self.interface.name}/infer.",
                code="unsupported_type",
            )
        rows = [read_tensor(name, datatype_of(port), row[name], body, spans) for row in instances]
        if len({row.shape for row in rows}) > 1:
            raise BadRequest(f"Input {name!r} must have one shape in all instances.", code="invalid_shape")
        column = np.stack(rows)
        return column.reshape(fit_shape(port, column.shape))


def _write_predictions(outputs: Values, order: Order) -> bytes:
    """One output as it is; several as an object for each row, or as one if their rows differ."""
    if len(order.outputs) == 1:
        return write_value(outputs[order.outputs[0]])
    counts = {_row_count(outputs[name]) for name in order.outputs}
    if len(counts) > 1 or (count := counts.pop()) is None:
        return write_named(outputs, order)
    rows = ({name: _row(outputs[name], index) for name in order.outputs} for index in range(count))
    return b"[%b]" % b",".join(write_named(row, order) for row in rows)


def _row_count(value: Any) -> int | None:
    return len(value) if isinstance(value, list) or getattr(value, "shape", None) else None


def _row(value: Any, index: int) -> Any:
    return value[index] if isinstance(value, list) else value[index, ...]
