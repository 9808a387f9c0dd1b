"""Everything in a model that this runtime cannot run. The runtime itself names only the first."""

import difflib
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import onnx
import onnxruntime
from onnxruntime.capi import _pybind_state as runtime

from opserve.errors import Problem
from opserve.graph.traversal import nested_nodes
from opserve_ops import registry
from opserve_ops.declarations import OpError
from opserve_ops.kernels import read_kernels

DEFAULT_DOMAIN = "ai.onnx"
_STANDARD_DOMAINS = (DEFAULT_DOMAIN, "ai.onnx.ml")
_INTERNAL_DOMAINS = ("com.ms.internal.nhwc", "com.microsoft.nchwc")
_FAR_FUTURE = 1_000_000
_MOST_PROBLEMS = 100

OpId = tuple[str, str]  # domain, name


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {entry.domain or DEFAULT_DOMAIN: entry.version for entry in imports}


def support_problems(model: onnx.ModelProto) -> list[Problem]:
    return [*_version_problems(model), *_op_problems(model)][:_MOST_PROBLEMS]


def _version_problems(model: onnx.ModelProto) -> Iterator[Problem]:
    newest = _newest(r"max supported IR version: (\d+)", _FAR_FUTURE, DEFAULT_DOMAIN, 1)
    if newest and model.ir_version > newest:
        yield Problem(
            "error",
            "unsupported_ir_version",
            f"The model has IR version {model.ir_version}, and this runtime supports up to {newest}: "
            f"set model.ir_version = {newest} and save it again, or export it with an older onnx package.",
        )
    if not model.opset_import:
        message = "The model names no opset, so the file may be cut short: copy or export it again."
        yield Problem("error", "missing_opset", message)
    for domain, version in read_opsets(model.opset_import).items():
        if domain not in {known for known, _ in _schema_versions()}:
            continue
        newest = _newest(r"is till opset (\d+)", 3, domain, _FAR_FUTURE)
        if newest and version > newest:
            yield Problem(
                "error",
                "unsupported_opset",
                f"The model uses opset {version} of {domain}, and this runtime supports up to {newest}: "
                "export it for an older opset, or convert it with onnx.version_converter.",
            )


@functools.cache
def _newest(pattern: str, ir_version: int, domain: str, opset: int) -> int | None:
    """The runtime states its limits only when it refuses a model, so this offers it one."""
    imports = [onnx.helper.make_opsetid("" if domain == DEFAULT_DOMAIN else domain, opset)]
    model = onnx.ModelProto(ir_version=ir_version, opset_import=imports, graph=onnx.GraphProto(name="probe"))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as refusal:  # the runtime's errors have no common base
        if found := re.search(pattern, str(refusal)):
            return int(found[1])
    return None


def _op_problems(model: onnx.ModelProto) -> Iterator[Problem]:
    """One problem for each op, at the first node that uses it."""
    provided = _custom_ops(model) | {
        (function.domain or DEFAULT_DOMAIN, function.name) for function in model.functions
    }
    opsets = read_opsets(model.opset_import)
    scopes = [(model.graph.node, opsets)]
    scopes += [(function.node, opsets | read_opsets(function.opset_import)) for function in model.functions]
    users = defaultdict(list)
    for nodes, imports in scopes:
        for node in nested_nodes(nodes):
            domain = node.domain or DEFAULT_DOMAIN
            users[(domain, node.op_type), imports.get(domain)].append(node.name)
    listed = 0
    for (op, opset), names in users.items():
        if op not in provided and (fault := _fault(op, opset, provided)):
            code, reason = fault
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            yield Problem(
                "error", code, f"The op {op[1]} (node '{names[0]}'{others}) {reason}.", names[0], op[1]
            )
            if (listed := listed + 1) == _MOST_PROBLEMS:
                return


def _custom_ops(model: onnx.ModelProto) -> set[OpId]:
    try:
        return set(registry.declarations(read_kernels(model)))
    except OpError:  # the model's own kernels are at fault, which registering them reports
        return set(registry.declarations())


def _fault(op: OpId, opset: int | None, provided: set[OpId]) -> tuple[str, str] | None:
    """A code, and how "The op X ..." goes on."""
    domain = op[0]
    versions = _schema_versions().get(op)
    if versions is None:
        if domain not in _STANDARD_DOMAINS and registry.has_foreign_libraries():
            return None  # a library's ops cannot be listed, so only the runtime knows
        return "unknown_op", f"is not known in the domain {domain}: {_suggest(op, provided)}"
    if opset is None:
        return None
    if opset < versions[0]:
        return (
            "op_needs_opset",
            f"needs opset {versions[0]} of {domain}, and the model has {opset}: export it for that or later",
        )
    if _runs_at(op, opset):
        return None
    working = [version for version in range(1, max(opset, versions[-1]) + 1) if _runs_at(op, version)]
    if not working:
        return (
            "no_kernel",
            f"has no kernel in this runtime, at opset {opset} or any other: replace it with other ops",
        )
    nearest = min(working, key=lambda version: abs(version - opset))
    return "no_kernel", (
        f"has no kernel for opset {opset} in this runtime: export the model for an opset where it has one, "
        f"such as {nearest}, or convert it with onnx.version_converter"
    )


def _runs_at(op: OpId, opset: int) -> bool:
    domain, name = op
    since = max((version for version in _schema_versions()[op] if version <= opset), default=None)
    if since is None:
        return False
    if name == "Constant" or any(_covers(span, since) for span in _kernel_versions().get(op, ())):
        return True
    if domain not in _STANDARD_DOMAINS:
        return True  # it may be a function, which onnx cannot tell us
    onnx_domain = "" if domain == DEFAULT_DOMAIN else domain
    if not onnx.defs.has(name, opset, onnx_domain):
        return False
    schema = onnx.defs.get_schema(name, opset, onnx_domain)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def _covers(span: tuple[int, int], since: int) -> bool:
    """The runtime's rule: a kernel with no last version serves only the version that it starts at."""
    first, last = span
    return first == since or first < since <= last < _FAR_FUTURE


def _suggest(op: OpId, provided: set[OpId]) -> str:
    known = defaultdict(list)
    for domain, name in sorted({*_schema_versions(), *provided}):
        if domain not in _INTERNAL_DOMAINS:
            known[name.lower()].append(name if domain == op[0] else f"{name} (domain {domain})")
    nearest = [name for close in difflib.get_close_matches(op[1].lower(), known) for name in known[close]]
    hint = f"the nearest known names are {', '.join(nearest)}; " if nearest else ""
    return (
        f"{hint}replace it with an op that `opserve ops` lists, or start the server with --ops and its code"
    )


@functools.cache
def _schema_versions() -> Mapping[OpId, list[int]]:
    """The opsets in which each op was added or changed."""
    versions = defaultdict(list)
    for schema in runtime.get_all_operator_schema():
        versions[schema.domain or DEFAULT_DOMAIN, schema.name].append(schema.since_version)
    return {op: sorted(since) for op, since in versions.items()}


@functools.cache
def _kernel_versions() -> Mapping[OpId, list[tuple[int, int]]]:
    spans = defaultdict(list)
    for kernel in runtime.get_all_opkernel_def():
        spans[kernel.domain or DEFAULT_DOMAIN, kernel.op_name].append(kernel.version_range)
    return dict(spans)
