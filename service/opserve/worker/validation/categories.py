"""Reads from a graph, in a worker, the values that each column of an input may hold.

An encoder either refuses a value that it does not know, or gives all such values one answer. Made-up input
therefore has to come from its list. DecodeImage likewise takes only images.
"""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from opserve.codecs.signature import Signature
from opserve.codecs.values import Values
from opserve.worker.validation.samples import DEFAULT_LENGTH, Categories
from opserve_ops.declarations import OPSERVE_DOMAIN
from opserve_ops.extras import import_extra

Column = tuple[str, int]  # an input, and a position in its flattened row

_IMAGES = 4
_MOST_COLUMNS = 1 << 16
_KEEP_COLUMNS = {"Cast", "Flatten", "Identity", "Imputer", "Reshape", "Squeeze", "Unsqueeze"}
_LISTS = {
    "OneHotEncoder": ("cats_strings", "cats_int64s"),
    "LabelEncoder": ("keys_strings", "keys_int64s", "keys_floats"),
    "CategoryMapper": ("cats_strings",),
}


def read_categories(
    graph: onnx.GraphProto, signature: Signature, *, only_required: bool = False
) -> Categories:
    """With `only_required`, those outside which a run fails."""
    found: defaultdict[str, dict[int, list[Any]]] = defaultdict(dict)
    for node in graph.node:
        if (node.domain, node.op_type) == (OPSERVE_DOMAIN, "DecodeImage") and not only_required:
            found[node.input[0]][0] = [_image(seed) for seed in range(_IMAGES)]
    if not any(node.op_type in _LISTS for node in graph.node):
        return found
    columns, indices = _input_columns(signature), _indices(graph)
    for node in graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type not in _LISTS:
            columns.update(zip(node.output, _moved(node, columns, indices), strict=False))
            continue
        if only_required and not ("zeros" in attributes and attributes["zeros"].i == 0):
            continue
        lists = (attributes[name] for name in _LISTS[node.op_type] if name in attributes)
        values = [value for attribute in lists for value in onnx.helper.get_attribute_value(attribute)]
        for name, position in columns.get(node.input[0], ()) if values else ():
            # The longest list wins, since a short one may only be an imputer's test for a missing value.
            if len(values) > len(found[name].get(position, ())) or node.op_type == "OneHotEncoder":
                found[name][position] = values
    return found


def unknown_value(required: Categories, inputs: Values) -> str:
    """A sentence about the first, since the runtime names none. An imputer may have replaced an empty one."""
    unknown = []
    for name, columns in required.items():
        rows = np.atleast_1d(inputs.get(name, ()))
        for position, values in columns.items() if rows.size else ():
            known = {
                value.decode(errors="replace") if isinstance(value, bytes) else value for value in values
            }
            column = rows.reshape(len(rows), -1)[:, position : position + 1].ravel().tolist()
            place = f"Column {position} of input" if rows.size > len(rows) else "Input"
            unknown += [(place, name, value) for value in dict.fromkeys(column) if value not in known]
    if not unknown:
        return ""
    place, name, value = min(unknown, key=lambda found: found[2] == "" or found[2] != found[2])
    return f" {place} {name!r} holds {value!r:.100}."


def _image(seed: int) -> str:
    """A small PNG file of noise, in base64."""
    file = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    import_extra("PIL.Image", "image", "DecodeImage").fromarray(pixels).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _input_columns(signature: Signature) -> dict[str, Sequence[Column]]:
    shapes = {port.name: port.shape or () for port in signature.inputs}
    widths = {
        name: math.prod(size if isinstance(size, int) else DEFAULT_LENGTH for size in shape[1:])
        for name, shape in shapes.items()
    }
    return {
        name: [(name, n) for n in range(width)] for name, width in widths.items() if width <= _MOST_COLUMNS
    }


def _indices(graph: onnx.GraphProto) -> dict[str, list[int]]:
    """The small integer constants."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    return {
        name: onnx.numpy_helper.to_array(tensor).ravel().tolist()
        for name, tensor in tensors.items()
        if tensor.data_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
        and not tensor.external_data
        and math.prod(tensor.dims) <= _MOST_COLUMNS
    }


def _moved(
    node: onnx.NodeProto, columns: Mapping[str, Sequence[Column]], indices: Mapping[str, list[int]]
) -> list[Sequence[Column]]:
    """The columns of each output. A wrong guess only makes a trial run fail, so axes are taken on trust."""
    if node.op_type == "Where":  # an imputer's choice between its filling and the data
        return [columns[name] for name in node.input[1:] if name in columns]
    if not node.input or node.input[0] not in columns:
        return []
    first, given = columns[node.input[0]], [indices.get(name, []) for name in node.input[1:]]
    if node.op_type in _KEEP_COLUMNS:
        return [first]
    if node.op_type == "Concat" and all(name in columns for name in node.input):
        return [[column for name in node.input for column in columns[name]][:_MOST_COLUMNS]]
    if node.op_type in ("ArrayFeatureExtractor", "Gather"):
        return [[first[index] for index in given[0] if -len(first) <= index < len(first)]]
    if node.op_type == "Slice" and given and all(given[:2]):
        return [first[given[0][-1] : given[1][-1]]]
    if node.op_type == "Split":
        sizes = given[0] if given and given[0] else [-(-len(first) // len(node.output))] * len(node.output)
        return [first[stop - size : stop] for size, stop in zip(sizes, np.cumsum(sizes), strict=True)]
    return []
