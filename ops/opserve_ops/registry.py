"""Keeps the list of custom ops, and registers them with a session of the runtime.

The fork server fills the list, and workers inherit it. The user's process has its own, for the builder.
"""

import functools
import importlib.metadata
import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from opserve_ops import _bridge, builtin
from opserve_ops.compiled import CompiledOp, library_path
from opserve_ops.datatypes import BY_ONNX, DATATYPES
from opserve_ops.declarations import Declaration, OpError, Parameter
from opserve_ops.graphs import all_nodes
from opserve_ops.kernels import KERNEL_DOMAIN, KernelOp, declare_kernel, read_kernels
from opserve_ops.opencl.nodes import CompiledKernel
from opserve_ops.python_ops import PythonOp
from opserve_ops.sources import CodeFile, Source, read_python, read_source

ENTRY_POINT_GROUP = "opserve.ops"

_STANDARD_DOMAINS = ("", "ai.onnx.ml")
_MOST_OVERLOADS = 256
_ANY_TYPE = 0


@dataclass
class _Registry:
    ops: dict[tuple[str, str], Declaration] = field(default_factory=dict)
    origins: dict[tuple[str, str], str] = field(default_factory=dict)
    foreign_libraries: list[str] = field(default_factory=list)
    user_files: dict[tuple[tuple[str, str], CodeFile], None] = field(default_factory=dict)  # an ordered set

    def add_users(self, origin: str, source: Source) -> list[str]:
        """As `add`, and notes where the code is. An op that is there already keeps the file that it has."""
        new = [op for op in source.ops if (op.domain, op.name) not in self.ops]
        files = [((op.domain, op.name), source.file_of(op)) for op in new]
        files += [(("", ""), source.file)] if source.foreign_library else []
        warnings = self.add(origin, source)
        self.user_files |= {(key, file): None for key, file in files if file}
        return warnings

    def add(self, origin: str, source: Source) -> list[str]:
        """Returns warnings."""
        if source.foreign_library:
            if source.foreign_library not in self.foreign_libraries:
                self.foreign_libraries.append(source.foreign_library)
            return []
        if not source.ops:
            return [f"{origin} declares no ops; decorate a function with @opserve_ops.op."]
        return [warning for op in source.ops for warning in self._add_op(origin, op)]

    def _add_op(self, origin: str, op: Declaration) -> Iterator[str]:
        key = (op.domain, op.name)
        if op.domain in (*_STANDARD_DOMAINS, "ai.onnx", KERNEL_DOMAIN) or op.domain.startswith(
            "com.microsoft"
        ):
            raise OpError(
                f"{op.name} in {origin} cannot join the domain '{op.domain}'; use 'user' or your own."
            )
        if self.ops.setdefault(key, op) != op:
            raise OpError(f"{op.domain}.{op.name} is in both {self.origins[key]} and {origin}; rename one.")
        self.origins.setdefault(key, origin)
        for domain in _STANDARD_DOMAINS:
            if onnx.defs.has(op.name, domain):
                yield (
                    f"{op.name} in {origin} is also a standard ONNX op (see `opserve ops {op.name}`), and "
                    f'the bare name means that one. Use it, rename yours, or give "domain": "{op.domain}".'
                )


@functools.cache
def _registry() -> _Registry:
    registry = _Registry()
    modules = [module.name for module in pkgutil.iter_modules(builtin.__path__, f"{builtin.__name__}.")]
    for name in (library_path(), *modules):
        registry.add("opserve", read_source(name))
    return registry


def load_sources(sources: Sequence[str], copies: Path | None = None) -> list[str]:
    """Adds the ops of installed entry points and of `sources`, and returns warnings.

    Libraries are loaded from copies in the folder `copies`, if one is given.
    It starts no thread and touches no OpenCL, so the process may fork afterwards.
    """
    registry, warnings = _registry(), []
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        origin = f"the entry point '{entry.name}'"
        warnings += registry.add_users(origin, read_python(origin, entry.load))
    for name in sources:
        warnings += registry.add_users(name, read_source(name, copies))
    return warnings


def declarations(kernels: Mapping[str, Any] = {}) -> dict[tuple[str, str], Declaration]:
    """By domain and name: the ops of this process, and the given entries of a spec's `kernels`."""
    declared = {(KERNEL_DOMAIN, name): declare_kernel(name, fields) for name, fields in kernels.items()}
    return {**_registry().ops, **declared}


def user_files() -> list[tuple[tuple[str, str], CodeFile]]:
    """The domain, name and file of each op that the user has added. A foreign library's names are empty."""
    return list(_registry().user_files)


def has_foreign_libraries() -> bool:
    """Whether sessions also get ops that `declarations` cannot list."""
    return bool(_registry().foreign_libraries)


def register(options: onnxruntime.SessionOptions, model: onnx.ModelProto) -> None:
    """Makes every op usable in a session for `model`, and compiles the model's kernels.

    Kernels are native code: the caller decides beforehand whether they are allowed.
    """
    ops = declarations(read_kernels(model))
    domain = functools.cache(lambda name: _bridge.Domain(options, name))
    for name, address in {
        (op.domain, op.add_ops_address) for op in ops.values() if isinstance(op, CompiledOp)
    }:
        domain(name).add_library(address)
    for op in _used_ops(model, ops):
        if isinstance(op, PythonOp):
            _add_op(domain(op.domain), op, op.create_node)
        elif isinstance(op, KernelOp):
            _add_op(domain(op.domain), op, CompiledKernel(op).create_node)
    for path in _registry().foreign_libraries:
        options.register_custom_ops_library(path)


def _used_ops(model: onnx.ModelProto, ops: Mapping[tuple[str, str], Declaration]) -> list[Declaration]:
    """Checks each node's attributes on the way, because the runtime ignores misspelt ones."""
    used = {}
    for node in all_nodes(model):
        if op := ops.get((node.domain, node.op_type)):
            used[op.domain, op.name] = op
            try:
                op.check_attribute_names(attribute.name for attribute in node.attribute)
            except OpError as error:
                raise OpError(f"Node '{node.name}': {error}") from None
    return list(used.values())


def _add_op(domain: _bridge.Domain, op: Declaration, create_node: Callable[..., Any]) -> None:
    """The runtime needs an overload for each choice of input types.

    Where there would be too many, it is told only of the choices that outputs follow, and the rest are
    checked as each node is made.
    """
    exact = math.prod(len(p.datatypes) or 1 for p in op.inputs) <= _MOST_OVERLOADS
    followed = {output.type_like for output in op.outputs}

    def fields(parameter: Parameter, listed: bool = True) -> tuple[list[int], int | None, bool]:
        codes = [DATATYPES[name].onnx for name in parameter.datatypes] if listed else [_ANY_TYPE]
        return codes, parameter.type_like, parameter.optional

    def create_checked(attributes: dict[str, Any], input_types: list[int]) -> Any:
        datatypes = [BY_ONNX[code].name if code in BY_ONNX else None for code in input_types]
        op.check_datatypes(datatypes)
        return create_node(attributes, datatypes)

    domain.add_op(
        op.name,
        [fields(parameter, exact or index in followed) for index, parameter in enumerate(op.inputs)],
        [fields(parameter) for parameter in op.outputs],
        [(attribute.name, attribute.kind, attribute.default) for attribute in op.attributes],
        create_checked,
    )
