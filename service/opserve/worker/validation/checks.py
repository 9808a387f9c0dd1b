"""Checks a model file in a worker before it has a session, and explains why a session was refused.

The session decides what is valid. So a model that loads pays only for the quick checks, and the
search for every unsupported op starts once the runtime has refused it.
"""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx

from opserve.codecs.signature import Signature
from opserve.errors import Forbidden, InvalidModel, Problem, invalid_model
from opserve.graph.model_files import find_external_data, read_model
from opserve.graph.names import name_nodes
from opserve.graph.operators import domain_label
from opserve.graph.traversal import all_nodes, all_tensors
from opserve.worker.runtime_errors import known_cause, plain_text
from opserve.worker.validation.op_support import read_opsets, support_problems
from opserve.worker.validation.ports import read_signature, type_warnings, without_defaults
from opserve.worker.validation.static_checks import check_statically
from opserve_ops.declarations import OpError
from opserve_ops.kernels import read_kernels

_FIRST_IR_WITH_DEFAULTS = 4

# The runtime's words for what `support_problems` finds.
_SUPPORT_REFUSALS = {
    "unsupported_ir_version": "Unsupported model IR version",
    "unsupported_opset": "is till opset",
    "missing_opset": "Missing opset in the model",
    "unknown_op": "No Op registered|is not a registered function/op|No opset import for domain",
    "wrong_opset": "No Op registered|is not a registered function/op|is deprecated",
    "no_kernel": "Could not find an implementation|Failed to find kernel",
}
# What stands before and after a node's name in the runtime's refusals.
_AROUND_NAME = (
    ('In Node, ("', '", '),
    ("Node (", ")"),
    ("node (", ")"),
    ("node with name '", "'"),
    ("node:'", "' ep:"),
    ("Node:", " "),
    ("Node:", "\n"),
)


@dataclass
class CheckedModel:
    model: onnx.ModelProto  # nodes named, external data not loaded
    renamed: bool  # whether `model` has node names that the file lacks
    problems: list[Problem]  # warnings
    signature: Signature
    opsets: dict[str, int]
    op_counts: dict[str, int]
    size_bytes: int
    files: list[str]  # the model and its external data, relative to the model's folder


def check_model(path: Path, *, allow_kernels: bool) -> CheckedModel:
    """Raises InvalidModel for a file that must not reach the runtime, and Forbidden for its kernels."""
    model = read_model(path)
    _check_text(model)
    renamed = name_nodes(model) > 0
    check_kernels(model, allow_kernels)
    external = find_external_data(model, path.parent)
    inferred, warnings = check_statically(model)
    if external.problems:
        raise invalid_model([*external.problems, *support_problems(model, inferred), *warnings])
    signature = read_signature(model.graph, inferred)
    if model.ir_version < _FIRST_IR_WITH_DEFAULTS:
        signature = without_defaults(signature, model.graph)
    files = [path.name, *external.extents]
    return CheckedModel(
        model=model,
        renamed=renamed,
        problems=warnings + type_warnings(signature),
        signature=signature,
        opsets={domain_label(domain): opset for domain, opset in read_opsets(model.opset_import).items()},
        op_counts=dict(Counter(node.op_type for node in all_nodes(model)).most_common()),
        size_bytes=sum((path.parent / file).stat().st_size for file in files),
        files=files,
    )


def explain_refusal(checked: CheckedModel, error: Exception) -> InvalidModel:
    """Every problem with a model for which registering ops or creating a session raised `error`."""
    inferred, _ = check_statically(checked.model)
    errors = support_problems(checked.model, inferred)
    refusal = _refusal(checked.model, error)
    same_op = (problem for problem in errors if refusal.op in (None, problem.op))
    if not any(re.search(_SUPPORT_REFUSALS[problem.code], str(error)) for problem in same_op):
        errors.insert(0, refusal)
    at_fault = {problem.node for problem in errors}
    warnings = [problem for problem in checked.problems if problem.node not in at_fault]
    return invalid_model(errors + warnings)


def _check_text(model: onnx.ModelProto) -> None:
    """Protobuf gives bytes for text that is not UTF-8, and no reply could hold such a name."""
    ports = [*model.graph.input, *model.graph.output]
    texts: list[object] = [
        *(port.name for port in ports),
        *(size.dim_param for port in ports for size in port.type.tensor_type.shape.dim),
        *(tensor.name for tensor in all_tensors(model)),
        *(opset.domain for opset in model.opset_import),
        *(text for function in model.functions for text in (function.name, function.domain)),
        *(text for node in all_nodes(model) for text in (node.op_type, node.domain)),
    ]
    if garbled := next((text for text in texts if isinstance(text, bytes)), None):
        message = f"The name {garbled[:100]!r} is not UTF-8 text: rename it, or export the model again."
        raise invalid_model([Problem("error", "invalid_name", message)])


def check_kernels(model: onnx.ModelProto, allowed: bool) -> None:
    try:
        kernels = read_kernels(model)
    except OpError as error:
        raise invalid_model([Problem("error", "custom_op_refused", str(error))]) from None
    if kernels and not allowed:
        raise Forbidden(
            f"The model carries OpenCL kernels ({', '.join(kernels)}), which are code that runs "
            "on the server: start it with --allow-kernels if you trust them.",
            code="kernels_not_allowed",
        )


def _refusal(model: onnx.ModelProto, error: Exception) -> Problem:
    if isinstance(error, OpError):
        return Problem("error", "custom_op_refused", str(error))
    code, reason = known_cause(error) or ("session_refused", plain_text(str(error)))
    node = _named_node(model, str(error))
    if node is None:
        return Problem("error", code, f"ONNX Runtime cannot load the model: {reason}")
    message = f"ONNX Runtime cannot load node '{node.name}' ({node.op_type}): {reason}"
    return Problem("error", code, message, node.name, node.op_type)


def _named_node(model: onnx.ModelProto, report: str) -> onnx.NodeProto | None:
    """The first that the report names. Only the model says where a name ends, as it may hold anything."""
    found = [
        (at, node)
        for node in all_nodes(model)
        if node.name in report
        for before, after in _AROUND_NAME
        if (at := f"{report}\n".find(before + node.name + after)) >= 0
    ]
    return min(found, key=lambda entry: (entry[0], -len(entry[1].name)))[1] if found else None
