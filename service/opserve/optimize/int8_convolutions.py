"""Quantises convolutions with the runtime's own tool, at fixed scales from the examples. Runs in a worker."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
from onnx import NodeProto, TensorProto, helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from opserve.codecs.values import Array
from opserve.optimize.editor import Editor

# Between two convolutions these stay in 8 bits, which saves converting there and back.
_FOLLOWERS = ("Add", "Clip", "Concat", "MaxPool", "Relu")
_USUAL_PEAK = 0.95  # the quantile of the examples' extremes that a range covers


class Convolutions:
    """`layers` names the nodes that it can quantise."""

    def __init__(self, editor: Editor) -> None:
        nodes = [node for node in editor.nodes("Conv") if _has_constant_weights(editor, node)]
        tensors = {
            name for node in _region(editor, {node.name for node in nodes}) for name in _data(editor, node)
        }
        extremes = defaultdict(list)
        for seen in editor.observe(tensors) if nodes else ():
            for name, x in seen.items():
                if x.dtype == np.float32 and np.isfinite(pair := (x.min(initial=0), x.max(initial=0))).all():
                    extremes[name].append(pair)
        self._ranges = {name: _range_of(np.array(pairs)) for name, pairs in extremes.items()}
        self.layers = [node.name for node in nodes if self._ranges.keys() >= set(_data(editor, node))]

    def rewrite(self, editor: Editor, layers: Collection[str]) -> None:
        region = _region(editor, set(self.layers) & set(layers))
        if not (nodes := [node for node in region if self._ranges.keys() >= set(_data(editor, node))]):
            return
        editor.load({name for node in nodes for name in node.input})
        model = type(editor.model)()
        model.CopyFrom(editor.model)
        # The tool would infer these from a saved copy, and stop at the first custom op.
        model.graph.value_info.extend(
            helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in self._ranges
        )
        add_infer_metadata(model)
        quantizer = QDQQuantizer(
            model,
            per_channel=True,
            reduce_range=True,  # with all 8 bits, the runtime's kernel saturates on a processor without VNNI
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, self._ranges),
            nodes_to_quantize=[node.name for node in nodes],
            nodes_to_exclude=[],
            op_types_to_quantize=["Conv", *_FOLLOWERS],
            extra_options={},
        )
        quantizer.quantize_model()
        quantizer.model.topological_sort()
        editor.adopt(quantizer.model.model)


def _has_constant_weights(editor: Editor, node: NodeProto) -> bool:
    return all(editor.shape_of(name) is not None for name in node.input[1:] if name)


def _data(editor: Editor, node: NodeProto) -> list[str]:
    return [name for name in (*node.input, *node.output) if name and editor.shape_of(name) is None]


def _region(editor: Editor, convolutions: Collection[str]) -> list[NodeProto]:
    """The convolutions, and the nodes that take only what the region gives."""
    region, given = [], set[str]()
    for node in editor.nodes("Conv", *_FOLLOWERS):
        inputs = (
            node.input[:1] if node.op_type == "Clip" and _has_constant_weights(editor, node) else node.input
        )
        if node.name in convolutions or (
            node.op_type != "Conv" and given.issuperset(inputs) and not node.output[1:]
        ):
            region.append(node)
            given.update(_data(editor, node))
    return region


def _range_of(extremes: Array) -> tuple[Array, Array]:
    """One odd example must not coarsen the steps for all others."""
    low, high = np.quantile(extremes[:, 0], 1 - _USUAL_PEAK), np.quantile(extremes[:, 1], _USUAL_PEAK)
    return np.array(low, np.float32), np.array(high, np.float32)
