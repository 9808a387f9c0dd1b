"""Runs ONNX's checker and shape inference in a worker. Both refuse sound models, so they only warn."""

import re

import onnx

from opserve.errors import Problem
from opserve.graph.outline import outline
from opserve.graph.traversal import all_tensors
from opserve.worker.runtime_errors import plain_text

_NO_FILE = "#"  # the checker looks for any other location in the working directory
_MOST_WARNINGS = 20
_REFUSALS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError)
_INFERENCE_FAILURE = re.compile(r"\(op_type:(?P<op>[^,()]*), node name: (?P<node>.*?)\): ", re.DOTALL)
_INFERENCE_LINE = re.compile(rf"(?:{_INFERENCE_FAILURE.pattern}|[^\n])+", re.DOTALL)  # a name may span lines
# Inference lacked a value or a type: it is external data, or comes from a later or a failed node.
_UNINFORMED = re.compile(r"from external tensors|expected to have .*type|but instead is null|type was null")
_NO_SHAPE = "an input or output has no shape, so declare one."


def check_statically(model: onnx.ModelProto) -> tuple[onnx.GraphProto, list[Problem]]:
    """The graph, without weights and with what types could be inferred, and the warnings."""
    serialized = _without_files(model)
    warnings = _checker_warnings(serialized)
    try:
        return onnx.shape_inference.infer_shapes(
            serialized, check_type=True, strict_mode=True
        ).graph, warnings
    except _REFUSALS as error:
        warnings += _inference_warnings(str(error))
    try:
        return onnx.shape_inference.infer_shapes(serialized).graph, warnings
    except _REFUSALS:
        return onnx.ModelProto.FromString(serialized).graph, warnings


def _without_files(model: onnx.ModelProto) -> bytes:
    """Copying the weights would take most of the checks' time."""
    copy = outline(model, _NO_FILE)
    for tensor in all_tensors(copy):
        if tensor.external_data:
            del tensor.external_data[:]
            tensor.external_data.add(key="location", value=_NO_FILE)
    return copy.SerializeToString()


def _checker_warnings(serialized: bytes) -> list[Problem]:
    try:
        onnx.checker.check_model(serialized)
    except _REFUSALS as error:
        text, _, context = str(error).partition("==> Context:")
        where = re.findall(r"(?is)name: (.*?) OpType: (\w+)", context or text)
        node, op = where[0] if where else (None, None)
        reason = _NO_SHAPE if "Field 'shape' of 'type'" in text else plain_text(text)
        message = f"The ONNX checker objects, so other tools may refuse the model: {reason}"
        return [Problem("warning", "checker", message, node, op)]
    return []


def _inference_warnings(report: str) -> list[Problem]:
    warnings = []
    for line in (entry[0] for entry in _INFERENCE_LINE.finditer(report)):
        found = list(_INFERENCE_FAILURE.finditer(line))
        text = line[found[-1].end() :] if found else line
        if not text.strip() or _UNINFORMED.search(text):
            continue
        node, op = (found[-1]["node"], found[-1]["op"]) if found else (None, None)
        place = f" at node '{node}' ({op})" if node else ""
        message = f"Shape inference disagrees with the model{place}: {plain_text(text)}"
        warnings.append(Problem("warning", "shape_inference", message, node, op))
    return warnings[:_MOST_WARNINGS]
