"""Describes any ONNX model as a spec. Runs in a worker or the user's process.

Tensors stay protos until the spec is written as JSON.
"""

from collections.abc import Iterator
from typing import Any

import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from opserve.graph.attributes import write_attribute
from opserve.graph.catalogue import Catalogue
from opserve.graph.operators import KIND_NAMES, canonical_domain, domain_label
from opserve.graph.problems import GraphError
from opserve.graph.spec.schema import FORMAT
from opserve.graph.value_types import write_type
from opserve_ops.kernels import METADATA_KEY, read_kernels


def opsets_of(model: ModelProto) -> dict[str, int]:
    return {canonical_domain(opset.domain): opset.version for opset in model.opset_import}


def without_functions(model: ModelProto) -> ModelProto:
    """A spec has no functions, so each call becomes the function's nodes."""
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def describe_model(model: ModelProto, *, every_domain: bool = False) -> dict[str, Any]:
    """With `every_domain`, standard nodes state theirs too, so that no other spec's kernel can hide them."""
    model, kernels = without_functions(model), read_kernels(model)
    catalogue = Catalogue(opsets_of(model))
    catalogue.adopt({}, kernels)
    graph = _Describer(catalogue, every_domain, model.producer_name == "opserve").graph(model.graph)
    return _without_empty(
        format=FORMAT,
        opset={domain_label(domain): number for domain, number in sorted(opsets_of(model).items())},
        doc=model.doc_string,
        metadata={entry.key: entry.value for entry in model.metadata_props if entry.key != METADATA_KEY},
        kernels=kernels,
        **graph,
    )


def _without_empty(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}


class _Describer:
    def __init__(self, catalogue: Catalogue, every_domain: bool, keeps_docs: bool) -> None:
        self._keeps_docs = keeps_docs  # exporters fill them with stack traces
        self._catalogue = catalogue
        self._every_domain = every_domain

    def graph(self, graph: GraphProto, *, is_subgraph: bool = False) -> dict[str, Any]:
        constants = {tensor.name: tensor for tensor in graph.initializer}
        inputs = []
        for port in graph.input:
            if port.name not in constants:
                inputs.append(_port(port))
            elif not is_subgraph:
                tensor = constants.pop(port.name)
                declared = write_type(port.type) or write_type(
                    helper.make_tensor_type_proto(tensor.data_type, None)
                )
                inputs.append({"name": port.name, **declared, "default": tensor})
        ports = graph.output if is_subgraph else {port.name: port for port in graph.output}.values()
        node_names: set[str] = set()
        nodes = [self._node(node, node_names) for node in (*_sparse_constants(graph), *graph.node)]
        return _without_empty(
            name=graph.name, inputs=inputs, constants=constants, nodes=nodes, outputs=list(map(_port, ports))
        )

    def _node(self, node: NodeProto, names_seen: set[str]) -> dict[str, Any]:
        domain = canonical_domain(node.domain)
        stated = domain or self._every_domain or node.op_type in self._catalogue.kernels
        name = "" if node.name in names_seen else node.name
        names_seen.add(name)
        return _without_empty(
            op=node.op_type,
            domain=domain_label(domain) if stated else None,
            name=name,
            doc=self._keeps_docs and node.doc_string,
            inputs=[reference or None for reference in node.input],
            outputs=[output or None for output in node.output],
            attributes=self._attributes(node, domain),
        )

    def _attributes(self, node: NodeProto, domain: str) -> dict[str, Any]:
        try:
            declared = self._catalogue.find(node.op_type, domain).attributes or {}
        except GraphError:
            declared = {}
        written = {}
        for attribute in node.attribute:
            if attribute.name.startswith("__"):  # a tool's private note, which the runtime ignores
                continue
            value = write_attribute(attribute, lambda graph: self.graph(graph, is_subgraph=True))
            # With no schema to say so, JSON alone cannot tell 1.0 from 1, nor what an empty list holds.
            typed = {"type": KIND_NAMES[attribute.type], "value": value}
            written[attribute.name] = value if attribute.name in declared else typed
        return written


def _port(port: ValueInfoProto) -> Any:
    declared = write_type(port.type)
    return {"name": port.name, **declared} if declared else port.name


def _sparse_constants(graph: GraphProto) -> Iterator[NodeProto]:
    for sparse in graph.sparse_initializer:
        yield helper.make_node("Constant", [], [sparse.values.name], sparse_value=sparse)
