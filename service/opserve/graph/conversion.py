"""Converts a model to another opset, or refuses if that would change its answers.

Runs in a worker or the user's process.
"""

from onnx import ModelProto, NodeProto, helper, numpy_helper, shape_inference, version_converter

from opserve.graph.catalogue import runtime_operator, version_at
from opserve.graph.operators import canonical_domain
from opserve.graph.problems import GraphError
from opserve.graph.spec.export import opsets_of
from opserve.graph.traversal import all_nodes

_SET_ASIDE = "ai.opserve.set_aside"  # ONNX's converter leaves nodes of other domains alone


def converted(model: ModelProto, target: int, label: str) -> ModelProto:
    """`model` itself, if `target` selects the same version of each of its ops. Raises GraphError."""
    source = opsets_of(model).get("", target)
    ops = sorted({node.op_type for node in _standard_nodes(model)})
    if all(version_at("", op, source) is version_at("", op, target) for op in ops):
        return model
    if source == 10 and any(_may_shrink_by_nearest(node, model) for node in _standard_nodes(model)):
        reason = "its Resize rounds in a way that later versions lack"
    else:
        try:
            return _convert(model, {op for op in ops if _only_runtime_knows(op, source, target)}, target)
        except (RuntimeError, version_converter.ConvertError, shape_inference.InferenceError) as error:
            missing = [op for op in ops if version_at("", op, target) is None]
            reason = (
                f"that has no {missing[0]}" if missing else str(error).rpartition("failed: ")[2].strip(" .\n")
            )
    failure = f"{label} uses opset {source} and cannot be converted to {target} ({reason})"
    raise GraphError("opset_mismatch", f'{failure}: set "opset": {source}.')


def _standard_nodes(model: ModelProto) -> list[NodeProto]:
    return [node for node in all_nodes(model) if not canonical_domain(node.domain)]


def _may_shrink_by_nearest(node: NodeProto, model: ModelProto) -> bool:
    """Version 10 of Resize rounds up when it shrinks, and the converter would silently make it round down."""
    if node.op_type != "Resize" or any(attribute.s == b"linear" for attribute in node.attribute):
        return False
    scales = [tensor for tensor in model.graph.initializer if tensor.name == node.input[1]]
    scales += [a.t for other in model.graph.node if node.input[1] in other.output for a in other.attribute]
    return not (scales and scales[0].data_type and (numpy_helper.to_array(scales[0]) >= 1).all())


def _only_runtime_knows(op: str, source: int, target: int) -> bool:
    """The runtime adds ops to the default domain. Its LayerNormalization later became ONNX's, unchanged."""
    schema = version_at("", op, source)
    if schema is None or runtime_operator("", op, schema.since_version).schema is not None:
        return False
    return op == "LayerNormalization" or schema is version_at("", op, target)


def _convert(original: ModelProto, set_aside: set[str], target: int) -> ModelProto:
    model = ModelProto()
    model.CopyFrom(original)
    model.opset_import.add(domain=_SET_ASIDE, version=1)
    for node in _standard_nodes(model):
        node.domain = _SET_ASIDE if node.op_type in set_aside else ""
    model = version_converter.convert_version(model, target)
    for node in all_nodes(model):
        node.domain = "" if node.domain == _SET_ASIDE else node.domain
    helper.set_model_props(model, {entry.key: entry.value for entry in original.metadata_props})
    return model
