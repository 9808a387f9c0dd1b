"""Reads an upload's checks in a worker: JSON Lines, or ONNX's test_data_set folders."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from opserve.codecs._compiled import check_arrays
from opserve.codecs.codec import PLAIN
from opserve.codecs.interface import Interface
from opserve.codecs.json_lines import decode_text, read_bodies
from opserve.codecs.signature import Port
from opserve.codecs.values import Values
from opserve.errors import BadRequest
from opserve.worker.answers.tables import TableCase

_KEYS = {"inputs", "outputs", "table"}  # lines that have none of them are the rows of a table
_DATA_FILE = re.compile(r"(input|output)_([0-9]+)\.pb")


class Case(NamedTuple):
    place: str  # for messages
    inputs: Callable[[], Values]  # raises BadRequest if the model does not take them
    outputs: dict[str, Any]
    table: TableCase | None = None  # which finds the expected outputs, once the actual ones are known


def read_cases(folder: Path, interface: Interface) -> Iterator[Case]:
    """Raises BadRequest for a file that would suit no model."""
    data_sets: defaultdict[Path, list[Path]] = defaultdict(list)
    for file in sorted((path for path in folder.rglob("*") if path.is_file()), key=_by_numbers):
        if _DATA_FILE.fullmatch(file.name):
            data_sets[file.parent].append(file)
        else:
            name = str(file.relative_to(folder))
            bodies = list(read_bodies(name, decode_text(name, file.read_bytes())))
            if all(isinstance(body, dict) and body and _KEYS.isdisjoint(body) for _, body in bodies):
                bodies = [(name, {"table": [body for _, body in bodies]})]
            yield from (_from_json(place, body, interface) for place, body in bodies)
    for parent, files in data_sets.items():
        yield _from_data_set(parent.relative_to(folder).name or "The data set", files, interface)


def _by_numbers(path: Path) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), str(path))


def _from_json(place: str, body: Any, interface: Interface) -> Case:
    match body:
        case {"inputs": dict(inputs), "outputs": dict(outputs)} if outputs:
            request = json.dumps({"inputs": inputs}).encode()
            return Case(place, lambda: PLAIN.decode(interface.compiled, request, None, None)[0], outputs)
        case {"table": list(rows)} if rows and all(isinstance(row, dict) for row in rows):
            table = TableCase(place, rows, interface)
            return Case(place, partial(_checked, interface, table.inputs()), {"": [None] * table.rows}, table)
    raise BadRequest(
        f'{place} is not a check; write it as {{"inputs": {{"x": [[1]]}}, "outputs": {{"y": [2]}}}}.'
    )


def _from_data_set(place: str, files: list[Path], interface: Interface) -> Case:
    signature = interface.signature
    # A weight that is listed as an input has no file, and no place in the count.
    needed_first = sorted(signature.inputs, key=lambda port: port.optional)
    inputs, outputs = (
        dict(_read_value(place, file, ports) for file in files if file.name.startswith(side))
        for side, ports in (("input", needed_first), ("output", signature.outputs))
    )
    if not outputs:
        raise BadRequest(f"{place} has no output_0.pb; send the whole folder.")
    return Case(place, partial(_checked, interface, inputs), outputs)


def _checked(interface: Interface, inputs: Values) -> Values:
    return check_arrays(interface.compiled, inputs, ())[0]


def _read_value(place: str, file: Path, ports: Sequence[Port]) -> tuple[str, Any]:
    """By the name inside the file if the model has it, and otherwise by the file's number."""
    position, data = int(file.stem.partition("_")[2]), file.read_bytes()
    port = ports[position] if position < len(ports) else Port(file.stem, "", None)
    try:
        if port.kind == "tensor":
            tensor = _without_files(onnx.TensorProto.FromString(data))
            name = tensor.name if any(tensor.name == each.name for each in ports) else port.name
            return name, onnx.numpy_helper.to_array(tensor)
        if port.kind == "map":
            return port.name, onnx.numpy_helper.to_dict(_without_files(onnx.MapProto.FromString(data)))
        return port.name, onnx.numpy_helper.to_list(_without_files(onnx.SequenceProto.FromString(data)))
    except (DecodeError, KeyError, TypeError, ValueError):
        remedy = "save it with onnx.save_tensor, with its data inside"
        raise BadRequest(f"{file.name} in {place} does not hold a whole {port.kind}; {remedy}.") from None


def _without_files(message: Any) -> Any:
    """ONNX would open any file that a tensor names as its external data."""
    for field, value in message.ListFields():
        if field.name == "external_data":
            raise ValueError
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                _without_files(inner)
    return message
