"""Sends the rows of tables to one version of a model, several chunks at once. Runs in the user's process."""

import json
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from opserve.client.values import read_binary_reply, write_binary_request
from opserve.codecs.fields import Fields
from opserve.codecs.signature import Port, Signature
from opserve.codecs.tables import Fault, Table, read_inputs
from opserve.codecs.values import Array, Values
from opserve.errors import BadRequest, OpserveError, Unavailable
from opserve_ops.datatypes import DATATYPES

_IN_FLIGHT = 4
_FIRST_ROWS, _MOST_ROWS, _MOST_BYTES = 256, 16_384, 8 << 20
_CHUNK_SECONDS = 0.5  # that a chunk should take, far from any usual deadline
_BUSY_TRIES = 8
_OF_SOME_ROW = ("run_failed", "unknown_category", "worker_died")
_OF_TOO_MANY_ROWS = ("too_large", "out_of_memory", "deadline_exceeded")

Send = Callable[[list[bytes]], tuple[bytes, int]]  # a binary request, to its reply and that one's JSON length
Block = TypeVar("Block")


class Chunk(NamedTuple, Generic[Block]):
    block: Block
    rows: range  # in the block
    answered: Array  # those of the rows that `outputs` are for
    outputs: Values  # empty if there is none
    faults: dict[int, Fault]


class Scorer:
    def __init__(self, described: Mapping[str, Any], outputs: list[str], send: Send) -> None:
        """`described` is the server's description of the version that `send` calls."""
        settings, self._send = described["settings"], send
        self.version: int = described["version"]
        self.signature = Signature.from_json(dict(described))
        self.fields = Fields(self.signature, settings.get("columns"), settings.get("fill"))
        self.labels: dict[str, list[Any]] = dict(described.get("labels", {}))  # and the keys of maps
        self._outputs = outputs or [port.name for port in self.signature.outputs if _may_have_rows(port)]
        takes_one = any(
            port.shape and port.shape[0] == 1 and not port.optional for port in self.signature.inputs
        )
        self._most_rows = 1 if takes_one else _MOST_ROWS
        self._chunk_rows = min(_FIRST_ROWS, self._most_rows)

    def chunks(
        self, blocks: Iterable[tuple[Block, Table, dict[int, Fault]]], *, keeps_going: bool = False
    ) -> Generator[Chunk[Block], None, None]:
        """In order. Blocks come with their known faults. Unless it `keeps_going`, it seeks only the first."""
        pending: deque[Future[Chunk[Block]]] = deque()
        pool = ThreadPoolExecutor(_IN_FLIGHT)
        try:
            for block, table, known in blocks:
                inputs, faults = read_inputs(table, self.signature, self.fields)
                faults, start = faults | known, 0
                row_bytes = 1 + sum(array.nbytes for array in inputs.values()) // max(1, table.rows)
                while start < table.rows:
                    count = min(self._chunk_rows, 1 + _MOST_BYTES // row_bytes)
                    rows = range(start, start := min(table.rows, start + count))
                    own = {row: faults[row] for row in rows if row in faults} if faults else {}
                    pending.append(pool.submit(self._score, block, inputs, rows, own, keeps_going))
                    if len(pending) >= _IN_FLIGHT:
                        yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def no_outputs(self) -> Values:
        """Those whose width is known without a run, with no rows."""
        return {
            port.name: np.empty((0, *sizes), DATATYPES[port.datatype].numpy)
            for port in self.signature.outputs
            if port.name in self._outputs and port.kind == "tensor" and port.datatype in DATATYPES
            if port.shape
            and len(sizes := [s for s in port.shape[1:] if isinstance(s, int)]) == len(port.shape) - 1
        }

    def _score(
        self, block: Block, inputs: Values, rows: range, faults: dict[int, Fault], keeps_going: bool
    ) -> Chunk[Block]:
        """Halves a request that fails until the row at fault is alone."""
        waiting, answered, answers = (
            [np.setdiff1d(rows, list(faults)) if faults else np.arange(rows.start, rows.stop)],
            [],
            [],
        )
        while waiting:
            part = waiting.pop()
            if not len(part) or (faults and not keeps_going and part[0] > min(faults)):
                continue
            try:
                answers.append(self._ask({name: array[part] for name, array in inputs.items()}, len(part)))
                answered.append(part)
            except OpserveError as error:
                if (half := len(part) // 2) and error.code in _OF_SOME_ROW + _OF_TOO_MANY_ROWS:
                    waiting += part[half:], part[:half]
                elif error.code in _OF_SOME_ROW:
                    faults[int(part[0])] = Fault(None, error.message)
                else:
                    raise
        return Chunk(block, rows, np.concatenate([np.zeros(0, int), *answered]), joined(answers), faults)

    def _ask(self, inputs: Values, rows: int) -> Values:
        request, began = write_binary_request(self.signature, inputs, self._outputs), time.monotonic()
        content, json_length = self._send_patiently(request)
        if rows == self._chunk_rows:
            growth = min(4, _CHUNK_SECONDS / (time.monotonic() - began))
            self._chunk_rows = max(1, min(self._most_rows, int(rows * growth)))
        for tensor in json.loads(content[:json_length])["outputs"]:
            if keys := tensor["parameters"].get("labels"):
                self.labels[tensor["name"]] = json.loads(keys)
        _, outputs = read_binary_reply(content, json_length)
        for name in (name for name, array in outputs.items() if array.shape[:1] != (rows,)):
            message = f"Output {name!r} does not have a row for each of the table's; ask only for the others."
            raise BadRequest(message, code="invalid_outputs")
        return outputs

    def _send_patiently(self, request: list[bytes]) -> tuple[bytes, int]:
        for attempt in range(_BUSY_TRIES):
            try:
                return self._send(request)
            except Unavailable as error:
                if error.code not in ("overloaded", "queue_full"):
                    raise
                time.sleep(0.1 * 2**attempt)
        return self._send(request)


def joined(answers: list[Values]) -> Values:
    """The outputs of several chunks."""
    for answer in answers[1:]:
        check_alike(answers[0], answer)
    return {
        name: np.concatenate([each[name] for each in answers]) for name in (answers[0] if answers else ())
    }


def check_alike(first: Values, other: Values) -> None:
    for name in (name for name, array in first.items() if array.shape[1:] != other[name].shape[1:]):
        message = f"Output {name!r} differs in size from row to row; ask only for the others."
        raise BadRequest(message, code="invalid_outputs")


def _may_have_rows(port: Port) -> bool:
    """LightGBM's exporter declares one label, and gives one for each row."""
    if port.kind != "tensor":
        return port.kind == "sequence_of_maps"
    return port.shape is None or (bool(port.shape) and (port.shape[0] == 1 or type(port.shape[0]) is not int))
