"""Lists in a worker everything in a model that the runtime cannot run. The runtime names only the first."""

import difflib
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import onnx
import onnxruntime

from opserve.errors import Problem
from opserve.graph.catalogue import RUNTIME_DOMAINS, STANDARD_DOMAINS, histories, newest_opset
from opserve.graph.operators import UNBOUNDED, canonical_domain, domain_label
from opserve.graph.traversal import nested_nodes, subgraphs
from opserve.graph.value_types import type_string
from opserve.worker.validation.kernel_support import OpId, kernels, operator_at, runs_at, type_fault
from opserve_ops import registry
from opserve_ops.declarations import OpError
from opserve_ops.kernels import read_kernels

_MOST_PROBLEMS = 100
_CONVERT = "or convert it with onnx.version_converter"

Fault = tuple[str, str]  # a code, and how "The op X ..." goes on


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {canonical_domain(entry.domain): entry.version for entry in imports}


def support_problems(model: onnx.ModelProto, inferred: onnx.GraphProto) -> list[Problem]:
    """`inferred` is the model's graph with the types of its values."""
    problems = itertools.chain(_version_problems(model), _op_problems(model, inferred))
    return list(itertools.islice(problems, _MOST_PROBLEMS))


def _version_problems(model: onnx.ModelProto) -> Iterator[Problem]:
    newest = _newest_ir_version()
    if model.ir_version > newest:
        message = (
            f"The model has IR version {model.ir_version}, and this runtime supports up to {newest}: "
            f"set model.ir_version = {newest} and save it again, or export it with an older onnx package."
        )
        yield Problem("error", "unsupported_ir_version", message)
    if not model.opset_import:
        message = "The model names no opset, so the file may be cut short: copy or export it again."
        yield Problem("error", "missing_opset", message)
    for domain, version in read_opsets(model.opset_import).items():
        if domain in RUNTIME_DOMAINS and version > newest_opset(domain):
            message = (
                f"The model uses opset {version} of {domain_label(domain)}, and this runtime supports up to "
                f"{newest_opset(domain)}: export it for an older opset, {_CONVERT}."
            )
            yield Problem("error", "unsupported_opset", message)


@functools.cache
def _newest_ir_version() -> int:
    """The runtime states its limit only when it refuses a model, so this offers it one."""
    model = onnx.helper.make_model(onnx.GraphProto(name="probe"), ir_version=UNBOUNDED)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as refusal:  # the runtime's errors have no common base
        if found := re.search(r"max supported IR version: (\d+)", str(refusal)):
            return int(found[1])
    return UNBOUNDED


def _op_problems(model: onnx.ModelProto, inferred: onnx.GraphProto) -> Iterator[Problem]:
    """One problem for each fault of an op, at the first node that has it."""
    provided = _custom_ops(model) | {(canonical_domain(f.domain), f.name) for f in model.functions}
    opsets = read_opsets(model.opset_import)
    scopes = [(inferred.node, opsets, _value_types(inferred))]
    scopes += [(f.node, opsets | read_opsets(f.opset_import), {}) for f in model.functions]
    users = defaultdict(list)
    for nodes, imports, types in scopes:
        for node in nested_nodes(nodes):
            op = canonical_domain(node.domain), node.op_type
            if op not in provided:
                signature = tuple(map(types.get, node.input)) if op in histories() else ()
                users[op, imports.get(op[0]), signature].append((node, types))
    reported = set()
    for (op, opset, _), uses in users.items():
        node, types = uses[0]
        fault = _runtime_fault(op, opset, node, types) if op in histories() else _unknown_fault(op, provided)
        if fault and (op, fault) not in reported:
            reported.add((op, fault))
            others = f" and {len(uses) - 1} more" if len(uses) > 1 else ""
            message = f"The op {node.op_type} (node '{node.name}'{others}) {fault[1]}."
            yield Problem("error", fault[0], message, node.name, node.op_type)


def _custom_ops(model: onnx.ModelProto) -> set[OpId]:
    try:
        return set(registry.declarations(read_kernels(model)))
    except OpError:  # the model's own kernels are at fault, which registering them reports
        return set(registry.declarations())


def _value_types(graph: onnx.GraphProto) -> dict[str, str]:
    graphs = [graph, *(inner for node in nested_nodes(graph.node) for inner in subgraphs(node))]
    values = (value for each in graphs for value in (*each.input, *each.value_info, *each.output))
    return {value.name: text for value in values if (text := type_string(value.type))}


def _runtime_fault(
    op: OpId, opset: int | None, node: onnx.NodeProto, types: Mapping[str, str]
) -> Fault | None:
    if opset is None:
        return None  # the runtime then chooses an opset
    operator = operator_at(op, opset)
    if operator and runs_at(op, opset):
        reason = type_fault(operator, node, types)
        return ("no_kernel", reason) if reason else None
    working = [version for version in range(1, newest_opset(op[0]) + 1) if runs_at(op, version)]
    if not working:
        return "no_kernel", f"has no kernel in this runtime, at opset {opset} or any other: use other ops"
    nearest = min(working, key=lambda version: abs(version - opset))
    remedy = f"export the model for an opset that has it, such as {nearest}, {_CONVERT}"
    if operator:
        return "no_kernel", f"has no kernel for opset {opset} in this runtime: {remedy}"
    return "wrong_opset", f"is not part of opset {opset} of {domain_label(op[0])}: {remedy}"


def _unknown_fault(op: OpId, provided: set[OpId]) -> Fault | None:
    # The runtime's internal ops and those of someone else's library have no schema here.
    if op in kernels() or (op[0] not in STANDARD_DOMAINS and registry.has_foreign_libraries()):
        return None
    known = defaultdict(list)
    for domain, name in sorted({*histories(), *provided}):
        known[name.lower()].append(name if domain == op[0] else f"{name} (domain {domain_label(domain)})")
    nearest = [name for close in difflib.get_close_matches(op[1].lower(), known) for name in known[close]]
    hint = f"the nearest known names are {', '.join(nearest)}; " if nearest else ""
    return "unknown_op", (
        f"is not known in the domain {domain_label(op[0])}: {hint}use an op that `opserve ops` lists, "
        "or start the server with --ops and the op's code"
    )
