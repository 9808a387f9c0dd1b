"""Loads the ops of a file, module or library that `--ops` or an entry point names.

Runs in the fork server, and in the user's process for `opserve_ops.load`.
"""

import ctypes
import hashlib
import importlib
import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from opserve_ops import compiled
from opserve_ops.declarations import Declaration, OpError
from opserve_ops.library_trial import try_library
from opserve_ops.private_copies import private_copy
from opserve_ops.python_ops import PythonOp, declared_ops


class CodeFile(NamedTuple):
    path: Path  # with its links unresolved, since a deployment may point one at new code
    sha256: str  # of what was loaded


class Source(NamedTuple):
    ops: Sequence[Declaration] = ()
    foreign_library: str | None = None  # the path of a library whose ops cannot be listed
    file: CodeFile | None = None  # that was named, unless that was a module

    def file_of(self, op: Declaration) -> CodeFile | None:
        """A Python op's is the module that defines it. One that was typed at a prompt has none."""
        if not isinstance(op, PythonOp):
            return self.file
        name = getattr(sys.modules.get(op.implementation.__module__), "__file__", None)
        if not (name and (path := Path(name)).is_file()):
            return None
        return self.file if self.file and path.samefile(self.file.path) else CodeFile(path, _sha256(path))


class _SourceLoader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Python's cached bytecode would miss an edit that keeps the file's size, within one second."""
        return self.source_to_code(self.get_data(self.path), self.path)


def read_source(name: str, copies: Path | None = None) -> Source:
    """`name` is a Python file, a module or a shared library. A library is loaded from a copy in `copies`."""
    path = Path(name).expanduser()
    is_python = path.suffix.lower() == ".py"
    if is_python or ".so" in path.suffixes or "/" in name:
        if not path.is_file():
            raise OpError(
                f"There is no file {name}; --ops takes a Python file, a module or a shared library."
            )
        if not is_python:
            return _read_library(path.absolute(), copies)
        source = read_python(name, lambda: _import_file(path.resolve()))
        return source._replace(file=CodeFile(path.absolute(), _sha256(path)))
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
        loader = _SourceLoader(name, str(path))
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


def _read_library(path: Path, copies: Path | None) -> Source:
    loaded = path.resolve()
    try:
        loaded = private_copy(loaded, copies) if copies else loaded
        library = ctypes.CDLL(str(loaded))
    except OSError as error:
        reason = error.strerror or str(error).removeprefix(f"{loaded}: ")
        raise OpError(f"The library {path} cannot be loaded: {reason}") from error
    file = CodeFile(path, _sha256(loaded))
    if compiled.declares_its_ops(library):
        return Source(compiled.read_library(library), file=file)
    if not hasattr(library, "RegisterCustomOps"):
        raise OpError(
            f"{path} does not export RegisterCustomOps, so it is not a library of ONNX Runtime ops."
        )
    try_library(str(loaded), str(path))
    return Source(foreign_library=str(loaded), file=file)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
