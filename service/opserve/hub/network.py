"""Finds the network of a repository: its ONNX file with any external data, or an export of its weights."""

import shutil
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import onnx
from onnx import external_data_helper

from opserve.errors import invalid_model
from opserve.graph.model_files import find_external_data, read_model
from opserve.hub.choices import Task
from opserve.hub.repository import Repository, unfit

_USUAL_FILES = ("onnx/model.onnx", "model.onnx")
_LARGEST_INSIDE = 64 << 10  # bytes of an external tensor that shape inference may need to read
_LISTED = 8


class Network(NamedTuple):
    model: onnx.ModelProto  # its external data is in the folder that it was fetched into
    file: str  # in the repository


def choose_file(repository: Repository, given: str | None) -> str | None:
    """None if it has no ONNX file. Those with unusual names are mostly quantised, or parts of a model."""
    found = [file for file in repository.files if file.lower().endswith(".onnx")]
    listed = ", ".join(found[:_LISTED]) + ", ..." * (len(found) > _LISTED)
    if given:
        if (file := str(PurePosixPath(given))) not in found:
            raise unfit(f"{repository.name} has no ONNX file {given!r}; it has {listed or 'none'}.")
        return file
    usual = [file for file in _USUAL_FILES if file in found] or found
    if len(usual) > 1 and usual[0] not in _USUAL_FILES:
        raise unfit(
            f"{repository.name} has several ONNX files; give `opserve pull` --file with one of {listed}."
        )
    return usual[0] if usual else None


def fetch(repository: Repository, file: str | None, task: Task, root: str, folder: Path) -> Network:
    """`root` is the path in the repository at which the weights lie, if they must be exported."""
    if file is None:
        from opserve.hub.exporting import export

        model, file = export(repository, root, task, folder)
    else:
        model = read_model(repository.path(file))
        for location in find_external_data(model, folder).extents:
            (folder / location).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(repository.path(str(PurePosixPath(file).parent / location)), folder / location)
    external = find_external_data(model, folder)
    if external.problems:
        raise invalid_model(external.problems)
    for tensor in (
        p.tensor for parts in external.extents.values() for p in parts if p.length <= _LARGEST_INSIDE
    ):
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return Network(model, file)
