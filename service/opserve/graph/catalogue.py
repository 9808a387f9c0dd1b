"""Lists and looks up operators, from the schemas of ONNX, the runtime and the custom ops.

Runs in a worker or the user's process.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import onnx.defs
from onnxruntime.capi import _pybind_state as runtime

from opserve.graph.operators import (
    ML_DOMAIN,
    Operator,
    canonical_domain,
    describe,
    domain_label,
    from_schema,
    undeclared,
)
from opserve.graph.problems import GraphError, show, suggest
from opserve.graph.spec.schema import DEFAULT_OPSETS
from opserve_ops import registry
from opserve_ops.declarations import OPSERVE_DOMAIN, USER_DOMAIN, OpError
from opserve_ops.kernels import KERNEL_DOMAIN, declare_kernel
from opserve_ops.python_ops import declared_ops
from opserve_ops.schemas import make_schema

STANDARD_DOMAINS = ("", ML_DOMAIN)
RUNTIME_DOMAINS = (*STANDARD_DOMAINS, "com.microsoft")  # the runtime's other domains are internal
SEARCH_ORDER = (KERNEL_DOMAIN, *STANDARD_DOMAINS, USER_DOMAIN, OPSERVE_DOMAIN, "com.microsoft")
NO_SUCH_OP = "see `opserve ops` or GET /ops, and load your own with --ops, or opserve_ops.load for a Graph."


@functools.cache
def histories() -> dict[tuple[str, str], list[Any]]:
    """The runtime's schemas by domain and name, oldest first."""
    found = defaultdict(list)
    for schema in sorted(runtime.get_all_operator_schema(), key=lambda schema: schema.since_version):
        if schema.domain in RUNTIME_DOMAINS:
            found[schema.domain, schema.name].append(schema)
    return dict(found)


@functools.cache
def newest_opset(domain: str) -> int:
    return max(versions[-1].since_version for key, versions in histories().items() if key[0] == domain)  # type: ignore[no-any-return]


@functools.cache
def runtime_operator(domain: str, name: str, since: int) -> Operator:
    """From ONNX's schema where it has this one, because only that can infer shapes."""
    if onnx.defs.has(name, since, domain):
        schema = onnx.defs.get_schema(name, since, domain)
        if schema.since_version == since:
            return from_schema(schema)
    return from_schema(next(schema for schema in histories()[domain, name] if schema.since_version == since))


def version_at(domain: str, name: str, opset: int) -> Any:
    """The runtime's schema that `opset` selects, or None."""
    versions = [schema for schema in histories().get((domain, name), ()) if schema.since_version <= opset]
    if domain == ML_DOMAIN:  # scikit-learn's tree models use ops that version 5 dropped: see `imports`
        versions = [schema for schema in versions if not schema.deprecated]
    return versions[-1] if versions and not versions[-1].deprecated else None


def describe_ops() -> list[dict[str, Any]]:
    """For GET /ops, in the order in which a bare name is looked up."""
    providers = defaultdict(set)
    for kernel in runtime.get_all_opkernel_def():
        providers[kernel.domain, kernel.op_name].add(kernel.provider)
    described = [
        {**describe(from_schema(make_schema(op), op)), "backends": [op.backend], "rowwise": op.rowwise}
        for op in registry.declarations().values()
    ]
    for (domain, name), versions in histories().items():
        usable = [schema for schema in versions if not schema.deprecated]
        shown = version_at(domain, name, DEFAULT_OPSETS.get(domain, 1)) or usable[-1]
        operator = runtime_operator(domain, name, shown.since_version)
        if providers[domain, name] or _needs_no_kernel(operator):
            last = versions[-1].since_version - 1 if versions[-1].deprecated else newest_opset(domain)
            opsets = {"first": usable[0].since_version, "last": last}
            backends = {"backends": ["onnxruntime"], "providers": sorted(providers[domain, name])}
            described.append({**describe(operator), "opsets": opsets, **backends})
    rank = {domain_label(domain): position for position, domain in enumerate(SEARCH_ORDER)}
    return sorted(described, key=lambda op: (rank.get(op["domain"], len(rank)), op["domain"], op["name"]))


def _needs_no_kernel(operator: Operator) -> bool:
    """The runtime expands a function into its body, and turns a Constant into an initializer."""
    schema: Any = operator.schema
    is_function = schema is not None and (schema.has_function or schema.has_context_dependent_function)
    return is_function or operator.name == "Constant"


def check_opset(domain: str, version: Any) -> int:
    newest = newest_opset(domain) if domain in RUNTIME_DOMAINS else 2**31 - 1
    if type(version) is not int or not 1 <= version <= newest:
        has = f"The runtime has versions 1 to {newest} of {domain_label(domain)}"
        raise GraphError("unsupported_opset", f"{has}, not {show(version)}: use one of those.")
    return version


class Catalogue:
    """The operators that one model can name: those of its opsets, and its own kernels."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self.opsets = {**DEFAULT_OPSETS, **opsets}
        self.kernels: dict[str, Any] = {}
        # A builder program's Python ops need no loading. A server has loaded all of its own.
        self._declared = {(op.domain, op.name): op for op in declared_ops} | registry.declarations()
        self._found: dict[tuple[str, str], Operator | None] = {}

    def add_kernel(self, name: str, fields: Any) -> None:
        """Raises KernelError, or GraphError for a name that is taken by another kernel."""
        if name in self.kernels and self.kernels[name] != fields:
            raise GraphError("duplicate_name", f"Two different kernels are called {show(name)}: rename one.")
        self._declared[KERNEL_DOMAIN, name] = declare_kernel(name, fields)
        self._found.pop((KERNEL_DOMAIN, name), None)
        self.kernels[name] = fields

    def refuse_kernel(self, name: str) -> None:
        """Lets nodes name a kernel whose problems have been reported, without a second problem for each."""
        self._found[KERNEL_DOMAIN, name] = undeclared(name, KERNEL_DOMAIN)

    def adopt(self, opsets: Mapping[str, int], kernels: Mapping[str, Any]) -> None:
        """Takes on the other domains and the kernels of a model that is being inlined."""
        self.opsets = {**opsets, **self.opsets}
        for name, fields in kernels.items():
            try:
                self.add_kernel(name, fields)
            except OpError as error:
                raise GraphError("bad_kernel", f"In the inlined model, {error}.") from None

    def find(self, name: str, domain: str | None = None, *, strict: bool = True) -> Operator:
        """Unless `strict`, an operator of a named domain is taken on trust. Raises GraphError."""
        domains = self._domains() if domain is None else [canonical_domain(domain)]
        for candidate in domains:
            if (candidate, name) not in self._found:
                self._found[candidate, name] = self._load(candidate, name)
            if operator := self._found[candidate, name]:
                return operator
        trusted = not strict or (registry.has_foreign_libraries() and domains[0] not in SEARCH_ORDER)
        if domain is not None and domains[0] not in STANDARD_DOMAINS and trusted:
            return undeclared(name, domain)
        raise self._missing(name, domains)

    def _domains(self) -> list[str]:
        return [*SEARCH_ORDER, *sorted({domain for domain, _ in self._declared} - {*SEARCH_ORDER})]

    def _load(self, domain: str, name: str) -> Operator | None:
        if declaration := self._declared.get((domain, name)):
            return from_schema(make_schema(declaration), declaration)
        schema = version_at(domain, name, self.opsets.get(domain, 1))
        return runtime_operator(domain, name, schema.since_version) if schema else None

    def _missing(self, name: str, domains: list[str]) -> GraphError:
        for domain in domains:
            if versions := histories().get((domain, name)):
                return _wrong_opset(versions, self.opsets.get(domain, 1))
        known = [*self._declared, *histories()]
        if homes := [domain_label(domain) for domain, other in known if other == name]:
            asked = show(domain_label(domains[0]))
            return GraphError(
                "unknown_op", f"The domain {asked} has no {name}: did you mean the domain {homes[0]!r}?"
            )
        hint = suggest(name, [other for _, other in known], NO_SUCH_OP)
        return GraphError("unknown_op", f"There is no op {show(name)}: {hint}")

    def names(self) -> set[str]:
        return {name for _, name in (*self._declared, *histories())}

    def imports(self, used: Iterable[Operator]) -> dict[str, int]:
        """The opsets that a model with these operators imports. Raises GraphError."""
        used = list(used)
        opsets = {domain: self.opsets.get(domain, 1) for domain in ("", *(op.domain for op in used))}
        classical = [op for op in used if op.domain == ML_DOMAIN]
        for operator in classical:
            # The same schemas under a lower version, in which the runtime still accepts this operator.
            last = histories()[ML_DOMAIN, operator.name][-1]
            if last.deprecated and opsets[ML_DOMAIN] >= last.since_version:
                opsets[ML_DOMAIN] = last.since_version - 1
                if newer := [op.name for op in classical if op.since > opsets[ML_DOMAIN]]:
                    both = f"No version of {ML_DOMAIN} has both {operator.name} and {newer[0]}"
                    raise GraphError("opset_mismatch", f"{both}: use only one of them.")
        return opsets


def _wrong_opset(versions: list[Any], opset: int) -> GraphError:
    name, domain = versions[0].name, versions[0].domain
    usable = [schema.since_version for schema in versions if not schema.deprecated]
    if later := [since for since in usable if since > opset]:
        wanted, reason = later[0], f"needs opset {later[0]} or later"
    else:
        wanted, reason = versions[-1].since_version - 1, f"was removed in opset {versions[-1].since_version}"
    setting = f'{{"{domain}": {wanted}}}' if domain else wanted
    return GraphError("wrong_opset", f'{name} {reason}, but the opset is {opset}: set "opset": {setting}.')
