"""Loads the ops of a file, module or library that `--ops` or an entry point names.

Runs in the fork server, and in the user's process for `opserve_ops.load`.
"""

import ctypes
import importlib
import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from opserve_ops import compiled
from opserve_ops.declarations import Declaration, OpError
from opserve_ops.library_trial import try_library
from opserve_ops.python_ops import declared_ops


class Source(NamedTuple):
    ops: Sequence[Declaration] = ()
    foreign_library: str | None = None  # the path of a library whose ops cannot be listed


def read_source(name: str) -> Source:
    """`name` is a Python file, a module or a shared library."""
    path = Path(name).expanduser()
    is_python = path.suffix.lower() == ".py"
    if is_python or ".so" in path.suffixes or "/" in name:
        if not path.is_file():
            raise OpError(
                f"There is no file {name}; --ops takes a Python file, a module or a shared library."
            )
        if not is_python:
            return _read_library(path.resolve())
        return read_python(name, lambda: _import_file(path.resolve()))
    return read_python(name, lambda: importlib.import_module(name))


def read_python(name: str, load: Callable[[], object]) -> Source:
    """The ops that `load` declares, and those of the module it returns if that was imported before."""
    before = len(declared_ops)
    try:
        loaded = load()
    except (Exception, SystemExit) as error:
        raise OpError(f"The ops in {name} cannot be loaded: {_explain(error)}") from error
    module = getattr(loaded, "__module__", None) or getattr(loaded, "__name__", None)
    earlier = [op for op in declared_ops[:before] if op.implementation.__module__ == module]
    return Source([*earlier, *declared_ops[before:]])


def _import_file(path: Path) -> object:
    # The file may import its neighbours, but they must not hide installed packages.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    name = path.stem
    found = importlib.util.find_spec(name) if name.isidentifier() else None
    if found is None or found.origin != str(path):
        name = f"{name} ({path})"  # the plain name means some other module
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _explain(error: BaseException) -> str:
    if isinstance(error, OpError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _read_library(path: Path) -> Source:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise OpError(
            f"The library {path} cannot be loaded: {str(error).removeprefix(f'{path}: ')}"
        ) from error
    if compiled.declares_its_ops(library):
        return Source(compiled.read_library(library))
    if not hasattr(library, "RegisterCustomOps"):
        raise OpError(
            f"{path} does not export RegisterCustomOps, so it is not a library of ONNX Runtime ops."
        )
    try_library(str(path))
    return Source(foreign_library=str(path))
