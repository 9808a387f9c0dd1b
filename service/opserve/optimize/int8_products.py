"""Replaces dense layers with Int8MatMul, whose activations have a scale for each row. Runs in a worker."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from opserve.codecs.values import Array
from opserve.optimize.editor import Editor, attribute_of, other_input
from opserve_ops.declarations import OPSERVE_DOMAIN

OP = "Int8MatMul"

_NARROWEST, _WIDEST = 16, 1 << 15  # a narrower layer would gain nothing; the op takes no wider one
_LEVELS, _ZERO_POINT = 127, 128
_PANEL_COLUMNS, _GROUP = 32, 4
_MOST_GAIN = 32  # against the usual channel, for one whose weights are nearly all zero


class _Dense(NamedTuple):
    matrix: Array
    bias: Array
    last: NodeProto  # which gives the result, with the bias in it


class Products:
    """`layers` names the nodes that it can quantise."""

    def __init__(self, editor: Editor) -> None:
        nodes = [node for node in editor.nodes("Gemm", "MatMul") if _is_candidate(editor, node)]
        self._peaks: dict[str, Array] = {}  # of each channel of each input
        for seen in editor.observe({node.input[0] for node in nodes}) if nodes else ():
            for name, x in seen.items():
                if x.dtype == np.float32 and x.ndim > 1:
                    sizes = np.abs(np.where(np.isfinite(x), x, 0)).reshape(-1, x.shape[-1])
                    self._peaks[name] = np.maximum(sizes.max(axis=0, initial=0), self._peaks.get(name, 0))
        self.layers = [node.name for node in nodes if node.input[0] in self._peaks]

    def rewrite(self, editor: Editor, layers: Collection[str]) -> None:
        for node in editor.nodes("Gemm", "MatMul"):
            if node.name in layers and np.isfinite((dense := _read(editor, node)).matrix).all():
                gains = _gains(self._peaks[node.input[0]], dense.matrix)
                weights, scales = _quantized(dense.matrix / gains[:, None])
                constants = {"gains": gains, "weights": weights, "scales": scales, "bias": dense.bias}
                names = [
                    editor.add_constant(f"{node.name}/{part}", value) for part, value in constants.items()
                ]
                inputs = [node.input[0], *names]
                editor.replace(
                    dense.last,
                    helper.make_node(OP, inputs, dense.last.output, node.name, None, OPSERVE_DOMAIN),
                )


def _is_candidate(editor: Editor, node: NodeProto) -> bool:
    shape = editor.shape_of(node.input[1]) or ()
    if len(shape) != 2 or min(shape) < _NARROWEST or attribute_of(node, "transA", 0):
        return False
    width, columns = shape[::-1] if attribute_of(node, "transB", 0) else shape
    is_static = editor.maker(node.input[0], "DequantizeLinear") is not None
    return (
        width <= _WIDEST
        and not is_static
        and all(_is_bias(editor, name, columns) for name in node.input[2:] if name)
    )


def _is_bias(editor: Editor, name: str, columns: int) -> bool:
    return editor.shape_of(name) in ((), (1,), (columns,), (1, columns))


def _read(editor: Editor, node: NodeProto) -> _Dense:
    matrix = np.asarray(editor.constant(node.input[1])) * np.float32(attribute_of(node, "alpha", 1))
    matrix = matrix.T if attribute_of(node, "transB", 0) else matrix
    bias, last = np.zeros(matrix.shape[1], np.float32), node
    if any(node.input[2:]):
        bias += np.asarray(editor.constant(node.input[2])).ravel() * attribute_of(node, "beta", 1)
    add = editor.only_reader(node.output[0], "Add")
    if add and _is_bias(editor, added := other_input(add, node.output[0]), len(bias)):
        bias, last = bias + np.asarray(editor.constant(added)).ravel(), add
    return _Dense(matrix, bias, last)


def _gains(peaks: Array, matrix: Array) -> Array:
    """Shrinks the few channels that would take up a row's whole range, and grows their weights to match.

    This is SmoothQuant's division (Xiao et al., 2022). No channel counts as quieter than the usual one,
    because the examples may simply not have roused it.
    """
    weights = np.abs(matrix).max(axis=1)
    if not peaks.any() or not weights.any():
        return np.ones(len(weights), np.float32)
    usual_peak, usual_weight = np.median(peaks[peaks > 0]), np.median(weights[weights > 0])
    ratios = (weights / usual_weight) / np.maximum(peaks / usual_peak, 1)
    return np.asarray(np.clip(np.sqrt(ratios), 1 / _MOST_GAIN**2, _MOST_GAIN), np.float32)


def _quantized(matrix: Array) -> tuple[Array, Array]:
    """The weights in Int8MatMul's order, and a scale for each column."""
    scales = np.maximum(np.abs(matrix).max(axis=0) / _LEVELS, np.finfo(np.float32).tiny)
    steps = (np.rint(matrix / scales) + _ZERO_POINT).astype(np.uint8)
    padding = ((0, -steps.shape[0] % _GROUP), (0, -steps.shape[1] % _PANEL_COLUMNS))
    padded = np.pad(steps, padding, constant_values=_ZERO_POINT)
    panels = padded.reshape(len(padded) // _GROUP, _GROUP, -1, _PANEL_COLUMNS).transpose(2, 0, 3, 1)
    return panels, scales
