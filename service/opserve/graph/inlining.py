"""Copies the nodes of one model into another that is being built. Runs in a worker or the user's process.

This serves a spec's `model` nodes, and replaces a compiled op with standard ops in a portable build.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import AttributeProto, ModelProto, TypeProto, helper

from opserve.codecs.signature import Dimension
from opserve.errors import Problem
from opserve.graph.catalogue import Catalogue
from opserve.graph.conversion import converted
from opserve.graph.operators import Operator
from opserve.graph.problems import GraphError, Problems, show, suggest
from opserve.graph.spec.export import describe_model, opsets_of, without_functions
from opserve.graph.spec.ordering import names_written
from opserve.graph.spec.reader import GraphReader
from opserve.graph.value_types import element_type, read_type, reconcile, shape_of, show_type
from opserve.graph.values import Value
from opserve_ops.declarations import OpError


def describe_for(model: ModelProto, catalogue: Catalogue, label: str) -> dict[str, Any]:
    """`model` as a spec in the opset of `catalogue`, whose kernels it adds to."""
    model = without_functions(model)
    described = describe_model(converted(model, catalogue.opsets[""], label), every_domain=True)
    catalogue.adopt(opsets_of(model), described.get("kernels", {}))
    return described


def splice(
    host: GraphReader,
    described: Mapping[str, Any],
    inputs: Mapping[str, Value],
    outputs: Mapping[str, str],
    prefix: str,
    problems: Problems,
    *,
    strict: bool = False,
) -> dict[str, Value]:
    """Adds the nodes that `outputs` need. It maps the model's values to names that the host has taken.

    A served model is not read strictly: it has already run, whatever shape inference makes of it.
    """
    defaults = {
        p["name"]: p["default"] for p in described.get("inputs", ()) if isinstance(p, dict) and "default" in p
    }
    constants = {name: tensor for name, tensor in defaults.items() if name not in inputs}
    body = {"constants": constants | described.get("constants", {}), "nodes": described.get("nodes", [])}
    values = {name: Value(wanted) for name, wanted in outputs.items()} | dict(inputs)
    reader = GraphReader(
        host.scope, problems.pinned(), host.inline, strict=strict, prefix=prefix, values=values
    )
    reader.declare(body)
    roots = [i for i, node in enumerate(body["nodes"]) if not outputs.keys().isdisjoint(names_written(node))]
    reader.read_body(body, roots)
    return {name: host.scope.alias(values[name], wanted, problems) for name, wanted in outputs.items()}


def inline_node(
    host: GraphReader, fields: Mapping[str, Any], described: Mapping[str, Any], problems: Problems
) -> dict[str, Value]:
    """Checks a `model` node against the model's inputs and outputs, and adds it."""
    label, before = f"The model {show(fields['model'])}", len(problems.found)
    takes, gives = (_ports(described.get(side, ())) for side in ("inputs", "outputs"))
    makers = {name: node for node in described.get("nodes", ()) for name in names_written(node)}
    for side, known, inner in (("input", takes, {}), ("output", gives, makers)):
        for name in fields.get(f"{side}s", {}):
            if name not in known and name not in inner:
                message = (
                    f"{label} has no {side} {show(name)}: {suggest(name, known | inner, suggest('', known))}"
                )
                problems.at(f"{side}s", name).error(f"unknown_{side}", message)
    for name, local in fields["outputs"].items():
        if not local or not isinstance(local, str):
            problems.at("outputs", name).error("bad_field", f"{show(local)} is not a name: give a string.")
    inputs = _bind_inputs(host, fields.get("inputs", {}), takes, label, problems)
    if len(problems.found) > before:
        return {}
    prefix = host.scope.draft.node_names.take(fields.get("name") or fields["model"]) + "/"
    wanted = {name: host.values[local].name for name, local in fields["outputs"].items()}
    made = splice(host, described, inputs, wanted, prefix, problems)
    sizes = _bound_sizes(inputs, takes)
    for name, value in made.items():
        if "datatype" in gives.get(name, ()):
            value.type = _completed(value.type, read_type(gives[name]), sizes)
        if before_map := _before_zip_map(name, makers):
            value.remedy = (
                f"take {before_map!r} from the model instead, which is the tensor before its ZipMap"
            )
    return {local: made[name] for name, local in fields["outputs"].items()}


def _before_zip_map(name: str, makers: Mapping[str, Any]) -> str | None:
    while (node := makers.get(name)) and node["op"] == "Identity":
        name = node["inputs"][0]
    return str(node["inputs"][0]) if node and node["op"] == "ZipMap" else None


def _ports(ports: Any) -> dict[str, Mapping[str, Any]]:
    return dict((port, {}) if isinstance(port, str) else (port["name"], port) for port in ports)


def _bind_inputs(
    host: GraphReader, given: Mapping[str, Any], takes: Mapping[str, Any], label: str, problems: Problems
) -> dict[str, Value]:
    operands = {name: host.operand(written, problems.at("inputs", name)) for name, written in given.items()}
    bound = {}
    for name, port in takes.items():
        declared, value = read_type(port), operands.get(name)
        if value is None:
            if "default" not in port:
                message = f"{label} needs the input {show(name)} ({show_type(declared)}): add it."
                (problems.at("inputs") if given else problems).error("missing_input", message)
            continue
        with problems.at("inputs", name).catching():
            bound[name] = value = host.scope.draft.settle(value, element_type(declared))
            if reconcile(declared, value.type) is None:
                takes_that = f"{label} takes {show_type(declared)} for {show(name)}"
                raise GraphError("type_mismatch", f"{takes_that}, but is given {value}: make them agree.")
    return bound


def _bound_sizes(inputs: Mapping[str, Value], takes: Mapping[str, Any]) -> dict[Dimension, Dimension]:
    """What the model's names of dimensions stand for in the host."""
    return {
        theirs: ours
        for name, value in inputs.items()
        for theirs, ours in zip(takes[name].get("shape", ()), shape_of(value.type) or (), strict=False)
        if isinstance(theirs, str)
    }


def _completed(inferred: TypeProto, declared: TypeProto, sizes: Mapping[Dimension, Dimension]) -> TypeProto:
    """Fills an inferred type's gaps from the declared one, but for a fixed first size (often false)."""
    if (shape := shape_of(declared)) is not None:
        ours = [
            size if axis and isinstance(size, int) else sizes.get(size) for axis, size in enumerate(shape)
        ]
        declared = helper.make_tensor_type_proto(element_type(declared), ours)
    if not inferred.WhichOneof("value"):
        return declared
    return reconcile(inferred, declared) or inferred


def expand_op(
    host: GraphReader,
    operator: Operator,
    inputs: Sequence[Value | None],
    outputs: Sequence[str],
    attributes: Mapping[str, AttributeProto],
    name: str | None,
) -> list[Value] | None:
    """Adds a compiled op's meaning in standard ops. None for any other op."""
    given = {key: helper.get_attribute_value(attribute) for key, attribute in attributes.items()}
    try:
        function = operator.declaration.portable(given) if operator.declaration else None
    except OpError as error:
        message = f"{str(error).rstrip('.')}, or build without --portable."
        host.problems.found.append(Problem("error", "not_portable", message, name, operator.name))
        return None
    if function is None:
        return None
    bound = {formal: value for formal, value in zip(function.input, inputs, strict=False) if value}
    graph = helper.make_graph(
        function.node,
        function.name,
        [helper.make_value_info(formal, value.type) for formal, value in bound.items()],
        [helper.make_empty_tensor_value_info(formal) for formal in function.output],
    )
    model = helper.make_model(graph, opset_imports=function.opset_import)
    described = describe_for(model, host.scope.draft.catalogue, f"The portable form of {operator.name}")
    wanted = {formal: output for formal, output in zip(function.output, outputs, strict=False) if output}
    found = Problems()
    made = splice(host, described, bound, wanted, f"{name or operator.name}/", found, strict=True)
    for problem in found.found:
        message = f"The portable() of {operator.name} is not valid. {problem.message}"
        host.problems.found.append(Problem("error", "not_portable", message, name, operator.name))
    return [made.get(formal, Value("")) for formal in function.output[: len(outputs)]]
