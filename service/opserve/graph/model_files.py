"""Reads and copies a model file and its external data. Runs in a worker or the user's process.

The runtime and onnx both follow a tensor's `location` wherever it leads, so nothing here opens a
location before it is known to lie under the model's own folder.
"""

import contextlib
import math
import re
import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError

from opserve.errors import InvalidModel, Problem, TooLarge, Unavailable, invalid_model
from opserve.graph.file_kinds import identify
from opserve.graph.traversal import all_tensors

MODEL_FILE = "model.onnx"

# The runtime takes a location with this in it for an address in its own memory.
_MEMORY_TAG = "_ORT_MEM_ADDR_"
_LONGEST_NAME = 255
_LONGEST_LOCATION = 1024


@dataclass(frozen=True)
class _Extent:
    """The bytes of an external file that hold one tensor."""

    tensor: onnx.TensorProto
    offset: int
    length: int


@dataclass(frozen=True)
class ExternalData:
    """What a model keeps outside its own file. `extents` has only the locations that are safe to open."""

    extents: dict[str, list[_Extent]]
    problems: list[Problem]


def read_model(path: Path) -> onnx.ModelProto:
    """The model without its external data. Raises InvalidModel, saying what the file is instead."""
    size = path.stat().st_size
    if 0 < size <= onnx.checker.MAXIMUM_PROTOBUF:
        with contextlib.suppress(DecodeError):
            model = onnx.ModelProto.FromString(path.read_bytes())
            if model.HasField("graph"):
                return model
    problem = identify(path)
    if problem.code == "truncated_model" and size > onnx.checker.MAXIMUM_PROTOBUF:
        message = (
            "The file is larger than the 2 GiB that one ONNX file can hold: save the model "
            "with external data (onnx.save with save_as_external_data=True) and send both files."
        )
        problem = Problem("error", "model_file_too_large", message)
    raise invalid_model([problem])


def find_external_data(model: onnx.ModelProto, folder: Path) -> ExternalData:
    """Checks every location against the files under `folder`, and reads none of them."""
    extents = defaultdict(list)
    problems = []
    for tensor in all_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            try:
                location, extent = _parse_extent(tensor)
            except InvalidModel as error:
                problems.append(Problem("error", error.code, error.message))
            else:
                extents[location].append(extent)
    for location, parts in extents.items():
        if problem := _check_file(folder, location, max(part.offset + part.length for part in parts)):
            problems.append(problem)
    return ExternalData(dict(extents), list(dict.fromkeys(problems)))


def snapshot(source: Path, folder: Path) -> list[Path]:
    """Copies a model to `folder`/model.onnx, with its external data, and returns the paths that it read.

    Links are followed. What is broken or missing is left for `check_model` to report.
    """
    folder.mkdir(parents=True, exist_ok=True)
    _copy_at_rest(source, folder / MODEL_FILE)
    try:
        model = read_model(folder / MODEL_FILE)
    except InvalidModel:
        return [source]
    copied = [source]
    for location in find_external_data(model, source.parent).extents:
        if (data := source.parent / location).is_file():
            (folder / location).parent.mkdir(parents=True, exist_ok=True)
            _copy_at_rest(data, folder / location)
            copied.append(data)
    return copied


def _copy_at_rest(source: Path, target: Path) -> None:
    """Weights that are half old and half new would load without complaint."""
    before = source.stat()
    shutil.copyfile(source, target)
    after = source.stat()
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise Unavailable(f"The file {source.name!r} was written to while it was read; try again.")


def load_whole(path: Path, limit: int) -> onnx.ModelProto:
    """The model with its external data inside it. Raises TooLarge if that is more than `limit` bytes."""
    _check_size(path.stat().st_size, limit)
    model = read_model(path)
    external = find_external_data(model, path.parent)
    if external.problems:
        raise invalid_model(external.problems)
    outside = sum(part.length for parts in external.extents.values() for part in parts)
    _check_size(path.stat().st_size + outside, limit)
    for location, parts in external.extents.items():
        with (path.parent / location).open("rb") as file:
            for part in parts:
                file.seek(part.offset)
                part.tensor.raw_data = file.read(part.length)
                part.tensor.ClearField("external_data")
                part.tensor.ClearField("data_location")
    return model


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(
            f"The model has {size:,} bytes with its weights, and at most {limit:,} can be put in one graph: "
            "download its files and work on them locally."
        )


def _parse_extent(tensor: onnx.TensorProto) -> tuple[str, _Extent]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = _safe_location(entries.get("location", ""))
    offset, length = entries.get("offset", "0"), entries.get("length", "0")
    if len(entries) < len(tensor.external_data) or not re.fullmatch(
        r"\d{1,19} \d{1,19}", f"{offset} {length}"
    ):
        raise InvalidModel(
            f"The tensor '{tensor.name}' has no single valid offset and length in '{location}': "
            "export the model again.",
            code="external_data_invalid",
        )
    return location, _Extent(tensor, int(offset), int(length) or _byte_size(tensor))


def _safe_location(location: str) -> str:
    """The location as a plain relative path."""
    path = PurePosixPath(str(location))
    if path.is_absolute() or PureWindowsPath(path).drive or ".." in path.parts or _MEMORY_TAG in str(path):
        raise InvalidModel(
            f"The external data location '{location}' is outside the model's folder: "
            "save the model again with its data beside it, under a relative name.",
            code="external_data_outside",
        )
    if (
        not isinstance(location, str)  # protobuf gives bytes for text that is not UTF-8
        or not location.isprintable()
        or len(location.encode()) > _LONGEST_LOCATION
        or not path.parts
        or path.parts[0] == MODEL_FILE
        or any(len(part.encode()) > _LONGEST_NAME for part in path.parts)
    ):
        raise InvalidModel(
            f"The external data location {location[:_LONGEST_NAME]!r} cannot name a data file: "
            "save the model again with a location such as 'model.onnx.data'.",
            code="external_data_invalid",
        )
    return str(path)


def _byte_size(tensor: onnx.TensorProto) -> int:
    """The size of a tensor that states no length. Types narrower than a byte are packed."""
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        return 0  # the runtime refuses the type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    bits = re.search(r"\d+", dtype.name)
    return max(0, (math.prod(tensor.dims) * (int(bits[0]) if bits else 8) + 7) // 8)


def _check_file(folder: Path, location: str, needed: int) -> Problem | None:
    file = folder / location
    if not file.is_file():
        return Problem(
            "error",
            "external_data_missing",
            f"The model keeps weights in '{location}', which is missing: keep that file beside the model.",
        )
    size = file.stat().st_size
    if size >= needed:
        return None
    pointer = identify(file).code == "git_lfs_pointer"
    remedy = "it is a Git LFS pointer, so run `git lfs pull`" if pointer else "copy or download it again"
    message = (
        f"The external data file '{location}' has {size:,} bytes, but the model needs {needed:,}: {remedy}."
    )
    return Problem("error", "external_data_short", message)
