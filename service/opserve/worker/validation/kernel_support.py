"""Finds out in a worker whether the runtime has a kernel for an op, at an opset and for given types."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import onnx
from onnxruntime.capi import _pybind_state as runtime

from opserve.graph.catalogue import STANDARD_DOMAINS, histories, runtime_operator
from opserve.graph.operators import UNBOUNDED, Operator, canonical_domain
from opserve.graph.value_types import name_type

OpId = tuple[str, str]  # domain, name


@functools.cache
def kernels() -> Mapping[OpId, list[Any]]:
    found = defaultdict(list)
    for kernel in runtime.get_all_opkernel_def():
        found[kernel.domain, kernel.op_name].append(kernel)
    return dict(found)


def operator_at(op: OpId, opset: int) -> Operator | None:
    """None before the op was added and after it was removed."""
    schemas = [schema for schema in histories()[op] if schema.since_version <= opset]
    return (
        runtime_operator(*op, schemas[-1].since_version) if schemas and not schemas[-1].deprecated else None
    )


def runs_at(op: OpId, opset: int) -> bool:
    operator = operator_at(op, opset)
    return operator is not None and (_may_expand(operator) or bool(_kernels_for(operator)))


def type_fault(operator: Operator, node: onnx.NodeProto, types: Mapping[str, str]) -> str | None:
    """How "The op X ..." goes on, if the op allows the node's types but no kernel takes them."""
    candidates = [kernel.type_constraints for kernel in _kernels_for(operator)]
    if _may_expand(operator) or not operator.inputs:
        return None
    for position, name in enumerate(node.input):
        parameter, actual = operator.input_at(position), types.get(name)
        if actual not in parameter.types:
            continue
        # The runtime computes in FP32 where it has no FP16 kernel.
        usable = {actual, "tensor(float)"} if actual == "tensor(float16)" else {actual}
        offered = [set(kernel.get(parameter.type_name, usable)) for kernel in candidates]
        if offered and not usable & set().union(*offered):
            others = ", ".join(sorted(map(name_type, set().union(*offered))))
            return f"has no kernel for {name_type(actual)} in this runtime: cast '{name}' to one of {others}"
    return None


def with_runnable_types(op: dict[str, Any]) -> dict[str, Any]:
    """Leaves the types that no kernel takes out of an op's description."""
    if "opsets" not in op:
        return op
    operator = runtime_operator(canonical_domain(op["domain"]), op["name"], op["since"])
    constraints = [kernel.type_constraints for kernel in _kernels_for(operator)]
    for variable, allowed in op["types"].items():
        if constraints and all(variable in each for each in constraints):
            offered = {name_type(kind) for each in constraints for kind in each[variable]}
            offered |= {"FP16"} if "FP32" in offered else set()
            op["types"][variable] = [kind for kind in allowed if kind in offered] or allowed
    return op


def _may_expand(operator: Operator) -> bool:
    """A function needs no kernel, and only ONNX's own schemas say which ops are functions."""
    schema: Any = operator.schema
    if schema is None:
        return operator.domain not in STANDARD_DOMAINS
    return operator.name == "Constant" or bool(schema.has_function or schema.has_context_dependent_function)


def _kernels_for(operator: Operator) -> list[Any]:
    """By the runtime's rule, a kernel with no last version serves only the version that it starts at."""
    return [
        kernel
        for kernel in kernels().get((operator.domain, operator.name), ())
        for first, last in [kernel.version_range]
        if first == operator.since or first < operator.since <= last < UNBOUNDED
    ]
