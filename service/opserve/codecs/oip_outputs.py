"""Turns maps, sequences and classifications into tensors for the Open Inference Protocol, in the server."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import orjson

from opserve.codecs.signature import Port, Signature
from opserve.codecs.values import Array, Shape
from opserve.errors import BadRequest
from opserve_ops.datatypes import DATATYPES


class OipOutputs:
    def __init__(
        self,
        model: str,
        signature: Signature,
        labels: Mapping[str, Sequence[str]],
        reshapes: Mapping[str, Callable[[Shape], Shape | None]],
        classifies_rows: bool,
    ) -> None:
        self._model = model
        self._ports = {port.name: port for port in signature.outputs}
        self._labels = labels
        self._reshapes = reshapes
        self._classifies_rows = classifies_rows

    def as_tensor(self, name: str, value: Any, classes: int) -> tuple[Array, bytes]:
        """The tensor for an output, and its parameters. Maps become rows, and their keys the labels."""
        port = self._ports[name]
        labels: Sequence[Any] = self._labels.get(name, ())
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
            value = self._stack(port, value)
        if name in self._reshapes and (shape := self._reshapes[name](value.shape)) is not None:
            value = value.reshape(shape)
        if not classes:
            return value, parameters
        return _classify(name, value if self._classifies_rows else value.ravel(), classes, labels), b""

    def _stack(self, port: Port, members: list[Array]) -> Array:
        if len({member.shape for member in members}) > 1:
            raise BadRequest(
                f"Output {port.name!r} is a sequence of different shapes, which the protocol cannot carry; "
                f"use /models/{self._model}/infer.",
                code="unsupported_type",
            )
        if members:
            return np.stack(members)
        return np.empty(0, DATATYPES.get(port.datatype, DATATYPES["FP32"]).numpy)


def _classify(name: str, scores: Array, count: int, labels: Sequence[Any]) -> Array:
    """The best classes of each row, as `score:index[:label]`."""
    if scores.dtype.kind in "Ob":
        raise BadRequest(f"Output {name!r} holds no scores, so leave out classification.")
    rows = scores.reshape(len(scores) if scores.ndim > 1 else 1, -1 if scores.size else 0)
    best = np.argsort(-rows.astype(np.float64), axis=1, kind="stable")[:, :count]
    classes = np.empty(best.shape, object)
    for place, index in np.ndenumerate(best):
        score = rows[place[0], index]
        written = str(score) if rows.dtype.kind in "iu" else f"{float(score):f}"
        classes[place] = f"{written}:{index}" + (f":{labels[int(index)]}" if index < len(labels) else "")
    return classes if scores.ndim > 1 else classes[0]
