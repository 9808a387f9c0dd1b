"""Finds the models in one --models folder, by the layouts that docs/store.md lists. Runs in the server."""

import re
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from opserve.errors import InvalidModel, OpserveError
from opserve.repository.snapshot import Snapshot
from opserve.repository.spec_files import has_spec_name, is_other_json
from opserve.repository.triton import TritonConfig, read_config
from opserve.store.names import check_file_name, check_model_name

CONFIG = "config.pbtxt"
_MODEL_FILES = ("model.onnx", "model.json")
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_DATA_SUFFIXES = ("", ".bin", ".data", ".onnx_data", ".weight", ".weights")
_MLFLOW_MARK = "MLmodel"
_MLFLOW_PLACES = ("artifacts", "model", "artifacts/model")  # where a run, or its download, keeps the model
_MLFLOW_PARTS = ("code", "metadata", "extra_files")
_NO_ONNX_FLAVOR = "The MLflow model has no model.onnx: convert it to ONNX, and save it with mlflow.onnx."
_MAX_CONFIG_BYTES = 1024 * 1024
_MAX_LABEL_BYTES = 16 * 1024 * 1024


@dataclass(frozen=True)
class FolderVersion:
    path: Path
    is_spec: bool  # or an ensemble, which is built like one
    fingerprint: Hashable  # changes when the file or its data files do
    older: int | None = field(default=None, compare=False)  # the version below it, served or not


@dataclass(frozen=True)
class FolderModel:
    name: str
    versions: Mapping[int, FolderVersion] = field(default_factory=dict)  # after the version policy
    settings: Mapping[str, Any] = field(default_factory=dict)  # from config.pbtxt and label files
    triton: TritonConfig | None = None
    error: str | None = None  # why there are no versions


def find_models(
    snapshot: Snapshot, root: Path, lone_name: str | None, known: Container[Path]
) -> Iterator[FolderModel]:
    """`lone_name` is for a folder that is itself one model, as KServe mounts it.

    The files in `known` are models already, and stay so whatever is written over them.
    """
    children = snapshot.children(root)
    files = [path for path in children if snapshot.is_file(path)]
    folders = [path for path in children if snapshot.is_folder(path)]
    model_files = [path for path in files if path.suffix == ".onnx"]
    if _is_mlflow(snapshot, root):
        folders = [path for path in folders if path.name not in _MLFLOW_PARTS]
        if not (model_files or folders):
            name = lone_name or root.resolve().name
            yield _named(FolderModel(name, error=_NO_ONNX_FLAVOR), name)
    else:
        named = [path for path in files if has_spec_name(path)]
        model_files += [path for path in named if path in known or not is_other_json(snapshot, path)]
        if not (model_files or folders):  # with nothing else to serve, they are meant as specs
            model_files = named
    if root / CONFIG in files or (not model_files and _holds_only_versions(snapshot, folders)):
        model = _read_folder(snapshot, root, root.resolve().name)
        if model:
            yield _named(
                model, lone_name or (model.triton and model.triton.document.get("name")) or model.name
            )
        return
    data = _data_by_model(model_files, files)
    for path in model_files:
        name = lone_name if lone_name and len(model_files) == 1 else path.stem
        yield _named(FolderModel(name, {1: _version(snapshot, path, data[path])}), name)
    for path in folders:
        if model := _read_folder(snapshot, path, path.name.removesuffix(".onnx")):
            yield _named(model, model.name)


def _holds_only_versions(snapshot: Snapshot, folders: list[Path]) -> bool:
    return all(_VERSION.fullmatch(folder.name) for folder in folders) and any(
        snapshot.stamp(folder / name) for folder in folders for name in _MODEL_FILES
    )


def _data_by_model(model_files: list[Path], files: list[Path]) -> dict[Path, list[Path]]:
    """Only a model says which files it uses, and this process reads no model, so their names decide."""
    data: dict[Path, list[Path]] = {path: [] for path in model_files}
    graphs = {path.stem: path for path in model_files if path.suffix == ".onnx"}
    for path in files:
        if path in data:
            continue
        stems = [path.name[: mark.start()] for mark in re.finditer(r"[._-]", path.name)]
        owners = [graphs[stem] for stem in stems if stem in graphs][-1:]
        for owner in owners or (graphs.values() if path.suffix in _DATA_SUFFIXES else ()):
            data[owner].append(path)
    return data


def _named(model: FolderModel, name: str) -> FolderModel:
    try:
        check_model_name(name)
    except OpserveError as error:
        return FolderModel(name.encode(errors="replace").decode(), error=error.message)
    return replace(model, name=name)


def _version(snapshot: Snapshot, path: Path, data: Iterable[Path]) -> FolderVersion:
    is_spec = path.suffix == ".json"
    files = {path} if is_spec else {path, *data}
    return FolderVersion(path, is_spec, tuple((str(file), snapshot.stamp(file)) for file in sorted(files)))


def _read_folder(snapshot: Snapshot, folder: Path, name: str) -> FolderModel | None:
    """None for a folder that is not meant as a model."""
    try:
        triton = None
        if snapshot.is_file(folder / CONFIG):
            # To Triton the format is bytes, so a comment may be in any encoding.
            triton = _parsed_config(_read_text(snapshot, folder, CONFIG, _MAX_CONFIG_BYTES, errors="replace"))
        if triton and triton.steps:
            versions = _ensemble_versions(snapshot, folder, triton)
        else:
            versions = _read_versions(snapshot, folder, triton)
        if triton is None:
            return FolderModel(name, versions) if versions else None
        return FolderModel(
            name, versions, {**triton.settings, **_read_labels(snapshot, folder, triton)}, triton
        )
    except OpserveError as error:
        return FolderModel(name, error=error.message)
    except OSError as error:
        if not isinstance(error, PermissionError):  # mending that changes a stamp
            snapshot.distrust()
        return FolderModel(
            name, error=f"The model's folder cannot be read ({error.strerror}): check its permissions."
        )


def _read_versions(snapshot: Snapshot, folder: Path, triton: TritonConfig | None) -> dict[int, FolderVersion]:
    names = (triton.model_filename,) if triton and triton.model_filename else _MODEL_FILES
    for name in names:
        check_file_name(name)
    numbered = _numbered(snapshot, folder)
    # A version's folder that has no model yet is being copied, and must not displace the one that serves.
    found = {number: file for number, path in numbered.items() if (file := _model_in(snapshot, path, names))}
    if not found and (file := _model_in(snapshot, folder, names)):
        found = {1: file}
    if not triton and _may_have_own_name(snapshot, folder, found) and (file := _only_graph(snapshot, folder)):
        found = {1: file}
    if not found and not triton and _is_mlflow(snapshot, folder):
        raise InvalidModel(_NO_ONNX_FLAVOR)
    if not found and (triton or numbered):
        raise InvalidModel(f"The model's folder has no version: put the model at 1/{names[0]} in it.")
    chosen = triton.choose_versions(found) if triton else sorted(found)
    older = {above: below for below, above in pairwise(sorted(found))}
    return {
        number: replace(
            _version(snapshot, found[number], snapshot.files_under(found[number].parent)),
            older=older.get(number),
        )
        for number in chosen
    }


def _ensemble_versions(snapshot: Snapshot, folder: Path, triton: TritonConfig) -> dict[int, FolderVersion]:
    """Its versions are empty folders, which git and buckets lose."""
    numbers = triton.choose_versions(_numbered(snapshot, folder) or [1])
    return dict.fromkeys(numbers, FolderVersion(folder / CONFIG, is_spec=True, fingerprint=None))


def _numbered(snapshot: Snapshot, folder: Path) -> dict[int, Path]:
    named = (path for path in snapshot.children(folder) if _VERSION.fullmatch(path.name))
    return {int(path.name): path for path in named if snapshot.is_folder(path)}


def _model_in(snapshot: Snapshot, folder: Path, names: Iterable[str]) -> Path | None:
    """Triton's model.onnx may be a folder that holds model.onnx and its weights."""
    for name in names:
        for path in (folder / name, folder / name / "model.onnx"):
            # MLflow saves XGBoost's own format as model.json.
            if snapshot.is_file(path) and not (path.suffix == ".json" and _is_mlflow(snapshot, folder)):
                return path
    places = [*(folder / place for place in _MLFLOW_PLACES), *snapshot.children(folder / "artifacts")]
    inner = (place / "model.onnx" for place in places if _is_mlflow(snapshot, place))
    return next(filter(snapshot.is_file, inner), None)


def _is_mlflow(snapshot: Snapshot, folder: Path) -> bool:
    return snapshot.is_file(folder / _MLFLOW_MARK)


def _may_have_own_name(snapshot: Snapshot, folder: Path, found: Mapping[int, Path]) -> bool:
    """Whether to look further: there is no model yet, or only a model.json that is no spec."""
    return not found or (found == {1: folder / "model.json"} and is_other_json(snapshot, found[1]))


def _only_graph(snapshot: Snapshot, folder: Path) -> Path | None:
    """An export's folder, whose model has a name of its own."""
    graphs = [path for path in snapshot.children(folder) if path.suffix == ".onnx" and snapshot.is_file(path)]
    if len(graphs) > 1:
        names = ", ".join(ascii(path.name)[1:-1] for path in graphs[:5])
        raise InvalidModel(
            f"The folder holds several models ({names}): give it to --models to serve them all."
        )
    return graphs[0] if graphs else None


def _read_labels(snapshot: Snapshot, folder: Path, triton: TritonConfig) -> dict[str, Any]:
    labels = {}
    for output in triton.outputs:
        if output.label_filename:
            text = _read_text(snapshot, folder, output.label_filename, _MAX_LABEL_BYTES)
            # A blank line inside keeps its place, since a label's line number is its class.
            if text.strip():
                labels[output.name] = [line.strip() for line in text.rstrip().split("\n")]
    return {"labels": labels} if labels else {}


def _read_text(snapshot: Snapshot, folder: Path, name: str, limit: int, errors: str = "strict") -> str:
    check_file_name(name)
    stamp = snapshot.stamp(folder / name)
    if stamp is None or not snapshot.is_file(folder / name):
        raise InvalidModel(
            f"config.pbtxt names the file '{name}', which is missing: put it beside the config."
        )
    if stamp.size > limit:
        raise InvalidModel(
            f"The file '{name}' is larger than {limit >> 20} MiB: check that it is the right one."
        )
    try:
        return (folder / name).read_text(encoding="utf-8-sig", errors=errors)
    except UnicodeDecodeError:
        raise InvalidModel(f"The file '{name}' is not UTF-8 text: save it as UTF-8.") from None


_parsed_config = lru_cache(maxsize=4096)(read_config)  # any change in a folder has all its configs read again
